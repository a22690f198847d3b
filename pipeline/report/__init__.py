"""The report's format, what old dates lack of it, and how a run is published."""
