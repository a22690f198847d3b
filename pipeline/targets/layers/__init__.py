"""Makes a target by merging files onto a base file, chosen by the device's labels and id."""
