"""What every stage shares: errors, words, storage and the report's format."""
