"""Names of the trivial baselines, separate from their computation so that printing a result does not import NumPy."""

TRIVIAL_BASELINES = {
    "trivial_last_value": "repeating the last value",
    "trivial_commonest_class": "always predicting the most frequent class",
    "trivial_mean": "always predicting the mean",
}
"""Maps each baseline's metric key to its description."""
