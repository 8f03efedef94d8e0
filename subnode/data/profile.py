"""Builds the data profile that a subnode reports to the central node."""

import warnings
from collections.abc import Sequence

import numpy as np

from cellfed_core.data.shard import Shard
from cellfed_core.models.tasks import Task
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector

# The exact mean of fewer rows than this would leak too much about individual rows.
MIN_ROWS_FOR_STATISTICS = 10


def build_data_profile(shard: Shard, task: Task, include_statistics: bool = True) -> pb.DataProfile:
    """Return `shard`'s profile for `task`. Without `include_statistics` it has no moments, so rows are unscaled."""
    features, targets = shard.training.features, shard.training.targets
    profile = pb.DataProfile(
        training_rows=len(shard.training),
        validation_rows=len(shard.validation),
        test_rows=len(shard.test),
        input_shape=features.shape[1:],
        features=_summarize_columns(features, shard.feature_names, shard.feature_units, include_statistics),
    )
    if shard.relative_weight < 1:
        profile.weighted_training_rows = compute_weighted_rows(len(shard.training), shard.relative_weight)
    if task.labels:
        profile.classes[:] = sorted({*np.union1d(targets, shard.validation.targets).tolist(), *shard.later_classes})
        profile.test_classes[:] = np.setdiff1d(shard.test.targets, list(profile.classes)).tolist()
    else:
        profile.outputs = targets.shape[1]
        units = (0,) * targets.shape[1] if task.targets_share_unit else ()
        profile.targets.CopyFrom(_summarize_columns(targets, shard.target_names, units, include_statistics))
        profile.targets.degrees[:] = shard.training.degrees or ()
    return profile


def compute_weighted_rows(row_count: int, relative_weight: float) -> int:
    """Return `row_count` scaled by `relative_weight` and rounded, with a minimum of 1."""
    return max(1, round(row_count * relative_weight))


def _summarize_columns(
    values: Vector, names: Sequence[str], units: Sequence[int], include_statistics: bool
) -> pb.ColumnSummary:
    """Summarize the columns of `values`. An image or a sequence without `names` is one column, scaled uniformly."""
    has_columns = values.ndim == 2 or bool(names)
    summary = pb.ColumnSummary(names=names, units=units) if has_columns else pb.ColumnSummary()
    if not include_statistics or not len(values):
        return summary
    mean, variance = _compute_moments(values.reshape(-1, values.shape[-1]) if has_columns else values, has_columns)
    if len(values) < MIN_ROWS_FOR_STATISTICS:
        summary.coarse = True
        mean, variance = _quantize_moments(mean, variance)
    summary.mean, summary.variance = mean.tobytes(), variance.tobytes()
    return summary


def _compute_moments(values: Vector, by_column: bool) -> tuple[Vector, Vector]:
    """Return the mean and variance of `values`, ignoring NaN. Both are NaN for an all-NaN column."""
    axis = 0 if by_column else None
    mean, variance = (moment(values, axis=axis, dtype=np.float64) for moment in (np.mean, np.var))
    if np.isnan(mean).any():
        with warnings.catch_warnings(action="ignore"):
            mean, variance = (moment(values.astype(float), axis=axis) for moment in (np.nanmean, np.nanvar))
    return np.atleast_1d(mean), np.atleast_1d(variance)


def _quantize_moments(mean: Vector, variance: Vector) -> tuple[Vector, Vector]:
    """Quantize `mean` and `variance` so that they suffice for scaling but not for reconstructing a row.

    The standard deviation is rounded up to a power of two, and the mean to a multiple of that. A constant column
    reveals only its sign and binary exponent, and constants of 0 and 1 are indistinguishable.
    """
    is_varying = variance > 1e-24 * mean**2
    with np.errstate(all="ignore"):
        step = 2 ** np.ceil(np.log2(variance) / 2)
        magnitude = np.where(np.isin(mean, (-1, 0, 1)), 0, np.sign(mean) * 1.5 * 2 ** np.floor(np.log2(np.abs(mean))))
        rounded_mean = np.where(is_varying, np.round(mean / step) * step, magnitude)
        return rounded_mean, np.where(is_varying, step**2 / 2, 0 * variance)
