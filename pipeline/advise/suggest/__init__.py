"""Drafts rules from one date of a report. Hiding a real fault is far worse than leaving noise."""
