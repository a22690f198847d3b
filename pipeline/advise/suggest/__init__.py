"""`twindiff suggest`: drafts rules. Hiding a real fault is far worse than leaving noise."""
