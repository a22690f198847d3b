"""Writes the report's tables and manifest, and makes a run visible all at once."""
