"""Takes one record apart: its id, sides, labels and options."""
