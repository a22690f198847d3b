"""Changes the documents to which a rule gives another shape, before they are exploded."""
