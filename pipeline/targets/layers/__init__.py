"""A target as a base file with others laid over it, chosen by the device's labels and id."""
