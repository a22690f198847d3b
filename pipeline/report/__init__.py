"""The report's format, and how a run is written and published."""
