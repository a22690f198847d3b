"""Compares a batch of pairs: explode, join, judge. It reads and writes no file."""
