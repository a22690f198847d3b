"""Decides which records count and which meet, and hands them on as batches of pairs."""
