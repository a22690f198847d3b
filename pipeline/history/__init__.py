"""Follows drift from date to date in a report. This package knows nothing of the engine."""
