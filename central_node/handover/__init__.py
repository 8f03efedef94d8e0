"""Moves subnodes between cells."""
