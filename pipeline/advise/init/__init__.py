"""`twindiff init`: the one place that guesses how an export is meant."""
