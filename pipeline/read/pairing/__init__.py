"""Decides which record of an id counts and which target it meets, and makes batches of pairs."""
