"""Reads the input files into batches of pairs and rejects. No later stage knows the formats."""
