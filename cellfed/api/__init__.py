"""The Python API: `simulate`, `run`, their inputs and their result."""
