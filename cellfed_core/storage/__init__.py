"""Stored files: the run directory, snapshots and model files."""
