"""Runs a method's server-side hooks and checkpoints their state."""
