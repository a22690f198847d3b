"""One self-contained HTML page about one date."""
