"""A central node that the management node coordinates, as one of several."""
