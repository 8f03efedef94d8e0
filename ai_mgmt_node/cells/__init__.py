"""Coordinates several central nodes over the backhaul."""
