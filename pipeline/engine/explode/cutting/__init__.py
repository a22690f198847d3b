"""Cuts documents into shapes and values."""
