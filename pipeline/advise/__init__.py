"""The commands that propose or explain, and change nothing: init, suggest, accept, explain."""
