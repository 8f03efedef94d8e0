"""Sample weights: a row of weight 2 counts as two rows of weight 1."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.data.readers.table import ColumnFinder, Table
from cellfed_core.data.readers.values import build_cell_error
from cellfed_core.data.shard import Rows
from cellfed_core.errors import CellfedError

DEFAULT_WEIGHT_COLUMN = "sample_weight"
"""The column beside arrays that is read if `data.weight_column` is not set."""
# Sums of weights below this bound cannot overflow float64.
MAX_WEIGHT = 1e100


def read_sample_weights(table: Table, column: str | None, is_required: bool) -> NDArray[np.float64] | None:
    """Read `column` of `table` as sample weights. Return None if it is unset, or absent and not `is_required`."""
    finder = ColumnFinder(table)
    if not column or not (is_required or finder.find_matches(column)):
        return None
    (values,) = table.read_numbers([name := finder.find_column(column)])
    if values.size != len(values):
        raise CellfedError(f"{table.path}: {name!r} must have one sample weight per row, not the shape {values.shape}")
    weights = values.astype(np.float64).ravel()
    if len(invalid := np.flatnonzero(~((weights >= 0) & (weights <= MAX_WEIGHT)))):
        problem = f"a sample weight must be a finite number from 0 to {MAX_WEIGHT:g}, not {weights[invalid[0]]:g}"
        raise build_cell_error(table, int(invalid[0]), name, problem)
    return weights


def concatenate_weights(row_sets: Sequence[Rows]) -> NDArray[Any] | None:
    """Concatenate the weights of `row_sets`, with 1 for unweighted rows. Return None if none has weights."""
    if all(rows.weights is None for rows in row_sets):
        return None
    return np.concatenate([np.ones(len(rows)) if rows.weights is None else rows.weights for rows in row_sets])


def compute_relative_weights(training_weights: Mapping[str, NDArray[Any] | None]) -> dict[str, float]:
    """Divide each subnode's mean weight by the largest, so that a weighted row count never exceeds the row count."""
    means = {name: 1.0 if weights is None else float(weights.mean()) for name, weights in training_weights.items()}
    max_mean = max(means.values(), default=1.0)
    return {name: mean / max_mean for name, mean in means.items()}


def resample_indices(weights: NDArray[Any], count: int, offset: float) -> NDArray[np.intp]:
    """Systematic resampling: return `count` sorted indices, with each row's expected number rounded up or down.

    The result is unbiased if `offset` is uniform in [0, 1).
    """
    bounds = np.cumsum(weights)
    return np.asarray(np.searchsorted(bounds[:-1], (np.arange(count) + offset) * (bounds[-1] / count), side="right"))
