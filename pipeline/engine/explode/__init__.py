"""Turns documents into the long table: one row for each path, with its type and value."""
