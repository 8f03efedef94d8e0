"""Loads saved models, and predicts, evaluates and exports with them."""
