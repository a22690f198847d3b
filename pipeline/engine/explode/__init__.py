"""Documents to the long table: one row for each path of a document, with its type and value."""
