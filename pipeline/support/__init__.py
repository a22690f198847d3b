"""What every stage stands on: errors, storage, workers, and text for people and for SQL."""
