"""The management node's request handler, and its in-process link for the direct topology."""
