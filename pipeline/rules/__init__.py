"""The validated options, and which of them a path gets."""
