# CSV has only strings. Firmware is left out, as its 2.10 is not 2.1.
numeric_strings: ["/pump/*"]
