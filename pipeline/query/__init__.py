"""Opens a report in DuckDB, and asks it questions. It knows nothing of the engine."""
