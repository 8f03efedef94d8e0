"""Validates a scenario and its data before any node starts."""
