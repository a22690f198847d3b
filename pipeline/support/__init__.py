"""What every stage uses: errors, storage, workers, and the formatting of text and SQL."""
