"""Compares a batch of pairs in memory: reshape, explode, join, judge."""
