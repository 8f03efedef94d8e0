"""Converts the data and the custom code that a Python program passes to `simulate` and `run`."""
