"""Opens a report in DuckDB and queries it. Nothing here imports the engine."""
