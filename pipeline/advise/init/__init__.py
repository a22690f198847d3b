"""`twindiff init`: the only code that guesses how an export is laid out."""
