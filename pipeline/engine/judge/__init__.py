"""Gives the joined rows their rules, their values and their verdicts."""
