"""Partitions rows among subnodes, and splits them without leakage."""
