"""Simulated attacks, for studies of robust aggregation."""
