"""Stacking: several subnodes train in one batched computation, as rows of the same matrices, to reduce run time."""
