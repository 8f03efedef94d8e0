"""Two-sample tests of new rows against the rows that a subnode held when its model was trained."""

from statistics import NormalDist

import numpy as np

from cellfed_core.protocol.layout import Vector

MIN_ROWS = 8
LOSS_Z_THRESHOLD = 3.6
INPUT_FALSE_ALARM_RATE = 1e-4
# In standard deviations of the feature. With many rows, even a negligible shift is significant.
MIN_FEATURE_SHIFT = 0.5


def compute_rank_z_score(losses: Vector, reference_losses: Vector) -> float:
    """Return the standardized Savage (log-rank) statistic, which is positive if `losses` tend to be the larger.

    Ranks make it insensitive to the scale and the heavy tail of a loss.
    """
    pooled = np.nan_to_num(np.r_[losses, reference_losses], nan=np.inf)
    _, codes, tie_counts = np.unique(pooled, return_inverse=True, return_counts=True)
    exponential_scores = np.cumsum(1 / np.arange(len(pooled), 0, -1))
    scores = (np.bincount(np.sort(codes), exponential_scores) / tie_counts)[codes]
    return float(_compute_permutation_z_scores(scores, len(losses)))


def compute_loss_ratio(losses: Vector, reference_losses: Vector) -> float:
    """Return the factor by which the mean of `losses` exceeds that of `reference_losses`, which may be negative."""
    loss, reference_loss = np.nan_to_num(losses.mean(), nan=np.inf), reference_losses.mean()
    with np.errstate(over="ignore"):
        return float(1 + (loss - reference_loss) / max(abs(reference_loss), 1e-12))


def find_feature_shift(features: Vector, reference_features: Vector) -> tuple[float, float, float] | None:
    """Return the z-score, threshold and size of the largest significant change of a feature's mean or spread."""
    pooled = np.concatenate([features, reference_features]).astype(float).reshape(-1, features[0].size)
    is_known = np.isfinite(pooled)
    centred = np.where(is_known, pooled - pooled.sum(axis=0, where=is_known) / np.maximum(is_known.sum(axis=0), 1), 0)
    values = np.c_[centred, np.abs(centred)]
    # Rank the values, since the normal approximation fails for a rare category or a heavy tail.
    sorted_values = np.sort(values, axis=0)
    ranks = np.column_stack(
        [
            np.searchsorted(column, unsorted) + np.searchsorted(column, unsorted, "right")
            for column, unsorted in zip(sorted_values.T, values.T, strict=True)
        ]
    ).astype(float)
    row_count = len(features)
    z_scores = np.abs(_compute_permutation_z_scores(ranks, row_count))
    varying_fractions = (values != sorted_values[len(values) // 2]).mean(axis=0)
    difference = np.abs(values[:row_count].mean(axis=0) - values[row_count:].mean(axis=0))
    shifts = difference / np.maximum(np.tile(centred.std(axis=0), 2), 1e-300)
    z_scores[(shifts < MIN_FEATURE_SHIFT) | (varying_fractions * min(row_count, len(reference_features)) < 1)] = 0
    threshold, index = -NormalDist().inv_cdf(INPUT_FALSE_ALARM_RATE / 2 / values.shape[1]), z_scores.argmax()
    return (float(z_scores[index]), threshold, float(shifts[index])) if z_scores[index] > threshold else None


def _compute_permutation_z_scores(scores: Vector, sample_size: int) -> Vector:
    """Standardize the sum of the first `sample_size` rows of `scores` by its distribution over all permutations."""
    row_count = len(scores)
    variance = scores.var(axis=0) * sample_size * (row_count - sample_size) / (row_count - 1)
    return np.asarray((scores[:sample_size] - scores.mean(axis=0)).sum(axis=0) / np.sqrt(np.maximum(variance, 1e-12)))
