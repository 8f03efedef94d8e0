"""Utilities without domain logic: plugin registries, seeds, vector arithmetic and platform differences."""
