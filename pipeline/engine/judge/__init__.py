"""Verdicts: Polars expressions for every row, exact arithmetic for the few too close to call."""
