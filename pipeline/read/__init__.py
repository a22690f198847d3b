"""Files and formats in, batches of pairs and rejects out. No later stage knows of either."""
