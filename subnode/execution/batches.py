"""Batch sizes and the row indices of each training step."""

import math

import numpy as np

from cellfed_core.data.sample_weights import resample_indices
from cellfed_core.protocol.layout import Vector


def compute_batch_size(row_count: int, max_batch_size: int, by_epochs: bool) -> int:
    """Return the batch size for `row_count` rows, at most `max_batch_size`.

    With `by_epochs`, equal batches cover the rows: 100 rows with a maximum of 32 give 4 batches of 25.
    """
    return math.ceil(row_count / math.ceil(row_count / max_batch_size)) if by_epochs else min(row_count, max_batch_size)


def sample_batch_indices(
    row_count: int, batch_size: int, steps: int, seed: int, weights: Vector | None = None
) -> Vector:
    """Return indices of shape (`steps`, `batch_size`) from successive passes over `row_count` rows, shuffled by `seed`.

    With `weights`, a pass samples each row in proportion to its weight. A batch's unweighted mean loss is then an
    unbiased estimate of the weighted one, for any loss and training loop.
    """
    if weights is not None and steps and np.ptp(weights):
        return _draw_weighted_passes(weights, steps * batch_size, np.random.default_rng(seed)).reshape(
            steps, batch_size
        )
    if batch_size == row_count:  # every batch contains all rows, so shuffling has no effect
        return np.tile(np.arange(row_count), (steps, 1))
    rng, index_count = np.random.default_rng(seed), steps * batch_size
    pass_count = math.ceil(index_count / row_count)
    passes = [rng.choice(row_count, min(row_count, index_count), replace=False) for _ in range(pass_count)]
    indices = passes[0] if len(passes) == 1 else np.concatenate(passes or [np.empty(0, int)])
    return indices[:index_count].reshape(steps, batch_size)


def _draw_weighted_passes(weights: Vector, count: int, rng: np.random.Generator) -> Vector:
    passes = []
    for start in range(0, count, len(weights)):
        order = rng.permutation(len(weights))  # a fixed order would correlate the rounding of neighbouring rows
        indices = resample_indices(weights[order], min(len(weights), count - start), rng.random())
        passes.append(rng.permutation(order[indices]))
    return np.concatenate(passes)
