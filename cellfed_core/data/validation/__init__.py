"""Detects outliers, duplicate labels and target leakage in loaded rows."""
