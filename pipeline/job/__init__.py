"""Calls the stages in order: for a whole fleet, for one pair, or for a frame."""
