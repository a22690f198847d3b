"""Puts a report's answers into words, Markdown and a page."""
