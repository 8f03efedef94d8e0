"""Private aggregation primitives shared by subnodes and the central node: fixed-point words, masks, shares, terms."""
