"""The analysts' side. It reads the report, and knows nothing of the engine."""
