"""Formats the results of queries as text, Markdown and an HTML page."""
