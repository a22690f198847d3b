"""Gives the observed documents their targets, from layers or from their peers."""
