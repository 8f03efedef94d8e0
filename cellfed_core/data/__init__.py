"""Loads data, partitions it among subnodes, and splits it into training, validation and test rows."""
