"""Finds the input files, and reads each format as chunks of records."""
