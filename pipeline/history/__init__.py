"""Takes a report's dates in order, and keeps what each adds. It knows nothing of the engine."""
