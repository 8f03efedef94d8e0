"""Decodes, validates and aggregates uploads."""
