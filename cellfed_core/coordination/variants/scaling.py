"""Computes feature and target scaling from the initial subnodes' column statistics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.coordinates import find_coordinate_pairs
from cellfed_core.data.columns.degrees import compute_metres_per_unit
from cellfed_core.data.columns.features import (
    find_column_indices,
    get_absent_column_value,
    is_target,
    merge_column_names,
    parse_log_column,
)
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector

# A column is separated if its total deviation exceeds MIN_SEPARATION_RATIO times its within-subnode deviation, and the
# subnodes' ranges cover less than MAX_COVERED_FRACTION of the total range. From UNCONDITIONAL_SEPARATION_RATIO on, the
# second condition is dropped.
MIN_SEPARATION_RATIO, UNCONDITIONAL_SEPARATION_RATIO, MAX_COVERED_FRACTION = 15, 200, 0.35
# Above this between-subnode fraction of the target variance, a single separated column (such as a distance) is assumed
# to explain the targets.
HIGH_BETWEEN_VARIANCE_FRACTION = 0.9
MIN_BETWEEN_VARIANCE_FRACTION = 0.2


@dataclass(frozen=True)
class Moments:
    """Column statistics. `means`, `variances` and `weights` have shape (reporting subnodes, columns)."""

    names: tuple[str, ...]
    units: Vector
    degrees: Sequence[int]
    means: Vector
    variances: Vector
    weights: Vector
    """The subnode's row count, or 0 where it has no statistics for the column."""

    @property
    def centre(self) -> Vector:
        return self._compute_weighted_mean(self.means)

    @property
    def within_variance(self) -> Vector:
        return self._compute_weighted_mean(self.variances)

    @property
    def total_variance(self) -> Vector:
        return self._compute_weighted_mean(self.variances + (self.means - self.centre) ** 2)

    def _compute_weighted_mean(self, values: Vector) -> Vector:
        return np.asarray((values * self.weights).sum(axis=0) / np.maximum(self.weights.sum(axis=0), 1))


def compute_scalings(profiles: Sequence[pb.DataProfile], outputs: int, settings: Data) -> tuple[pb.Scaling, pb.Scaling]:
    """Return the feature scaling and the scaling of the `outputs` targets, from `profiles` and the data `settings`."""
    row_counts = [profile.training_rows for profile in profiles]
    features = collect_moments(
        [profile.features for profile in profiles], row_counts, get_feature_width(profiles[0]), settings
    )
    targets = collect_moments([profile.targets for profile in profiles], row_counts, outputs, settings)
    if settings.task == "reinforcement" or settings.scaling == "pooled":
        return compute_scaling(features), compute_scaling(targets)
    if settings.scaling == "none":
        return _build_identity_scaling(features), _build_identity_scaling(targets)
    if settings.scaling == "subnode":
        return compute_scaling(features, features.within_variance > 0, True), compute_scaling(
            targets, targets.within_variance > 0, True
        )

    local_feature_mask, local_target_mask = _find_separated_columns(features), np.zeros(outputs, bool)
    if profiles[0].classes:
        local_feature_mask &= np.median([len(profile.classes) for profile in profiles]) > 1
    elif settings.task == "position" or settings.is_forecasting:
        local_target_mask = _find_separated_columns(targets) | (
            settings.task == "position" and _find_separated_columns(targets).any()
        )
    elif targets.total_variance.any():
        between_fraction = 1 - targets.within_variance / np.maximum(targets.total_variance, 1e-300)
        coordinate_pairs = find_coordinate_pairs(features.names)
        is_location = local_feature_mask.sum() > 1 or any(
            local_feature_mask[features.names.index(name)] for pair in coordinate_pairs for name in pair
        )
        local_feature_mask &= is_location or between_fraction.mean() <= HIGH_BETWEEN_VARIANCE_FRACTION
        local_target_mask = (between_fraction > MIN_BETWEEN_VARIANCE_FRACTION) & local_feature_mask.any()
    scaling = compute_scaling(features, local_feature_mask)
    if settings.is_forecasting:
        scaling.scale = (np.frombuffer(scaling.scale) / _compute_forecast_weights(features.names, settings)).tobytes()
    return scaling, compute_scaling(targets, local_target_mask)


def get_feature_width(profile: pb.DataProfile) -> int:
    """Return the number of scaled feature columns in `profile`: 1 for an image or a sequence without column names."""
    return profile.input_shape[-1] if len(profile.input_shape) == 1 or profile.features.names else 1


def collect_moments(
    summaries: Sequence[pb.ColumnSummary], row_counts: Sequence[int], width: int, settings: Data
) -> Moments:
    """Align `summaries` by column name, weighted by `row_counts`. `width` applies if the columns have no names."""
    names = merge_column_names([summary.names for summary in summaries])
    width = len(names) or width
    fill_values = np.array([get_absent_column_value(name, settings) for name in names])
    units = np.arange(width)
    reported_summaries = [
        (summary, row_count) for summary, row_count in zip(summaries, row_counts, strict=True) if summary.mean
    ]
    means, variances, weights = np.zeros((3, len(reported_summaries), width))
    is_coarse = np.zeros(means.shape, bool)
    for subnode_index, (summary, row_count) in reversed(list(enumerate(reported_summaries))):
        order = (
            np.arange(width) if tuple(summary.names) == names else np.array(find_column_indices(names, summary.names))
        )
        is_present = order >= 0
        if is_present.all():
            means[subnode_index] = np.frombuffer(summary.mean)[order]
        else:
            means[subnode_index] = np.where(is_present, np.frombuffer(summary.mean)[order], fill_values)
        variances[subnode_index] = np.where(is_present, np.frombuffer(summary.variance)[order], 0)
        weights[subnode_index] = row_count
        is_coarse[subnode_index] = is_present & summary.coarse & (variances[subnode_index] == 0)
        units = np.where(is_present, np.array(summary.units)[order], units) if summary.units else units
    weights[np.isnan(means) | np.isnan(variances)] = 0
    means, variances = np.nan_to_num(means), np.nan_to_num(variances)
    # A coarse value (a power of two) is used only if no subnode has an exact one. It is modelled as uniform within its
    # octave.
    weights[is_coarse & (weights * ~is_coarse).any(axis=0)] = 0
    variances = np.where(is_coarse, (means / 1.5) ** 2 / 12, variances)
    return Moments(names, units, list(summaries[0].degrees), means, variances, weights)


def compute_scaling(moments: Moments, local_mask: Vector | None = None, uses_local_scales: bool = False) -> pb.Scaling:
    """Return each column's mean and one standard deviation per unit, from `moments`.

    Columns in `local_mask` are centred by each subnode and use the within-subnode deviation. With `uses_local_scales`,
    subnodes also scale them.
    """
    centre = moments.centre
    local_mask = np.zeros(len(centre), bool) if local_mask is None else local_mask
    # A common scale in metres for latitude and longitude projects them onto a plane.
    metres = compute_metres_per_unit(centre, moments.degrees) if moments.degrees else 1.0
    variance = np.where(local_mask, moments.within_variance, moments.total_variance) * metres**2
    units = np.unique(moments.units, return_inverse=True)[1]
    deviation = np.sqrt(np.maximum(np.bincount(units, variance) / np.bincount(units), 0))[units] / metres
    scale = np.where(deviation <= 1e-9 * np.abs(centre), np.maximum(np.abs(centre), 1), deviation)
    return pb.Scaling(
        names=moments.names,
        centre=centre.tobytes(),
        scale=scale.tobytes(),
        own_centres=np.flatnonzero(local_mask).tolist(),
        own_scales=uses_local_scales and bool(local_mask.any()),
    )


def _compute_forecast_weights(names: Sequence[str], settings: Data) -> Vector:
    """Return a weight per column in `names`: 2 for a target's raw history, and a combined 1 for non-target columns.

    With equal weights, a model overfits a window of many weakly related columns before it learns from the history.
    """
    is_target_history = np.array([is_target(name, settings) for name in names], bool)
    if not is_target_history.any():
        return np.ones(1)
    is_raw = np.array([not parse_log_column(name) for name in names], bool)
    return np.asarray(np.where(is_target_history, 1.0 + is_raw, max(int((~is_target_history).sum()), 1) ** -0.5))


def _build_identity_scaling(moments: Moments) -> pb.Scaling:
    width = len(moments.units)
    return pb.Scaling(names=moments.names, centre=np.zeros(width).tobytes(), scale=np.ones(width).tobytes())


def _find_separated_columns(moments: Moments) -> Vector:
    """Return a mask of the columns for which a pooled scale would suppress the within-subnode variation."""
    if not len(moments.means):
        return np.zeros(len(moments.units), bool)
    deviation = np.sqrt(moments.within_variance)
    is_separated = np.sqrt(moments.total_variance) > MIN_SEPARATION_RATIO * deviation
    # The column must vary on most subnodes, and every subnode must have reported its mean.
    is_separated &= (np.mean(moments.variances > 0, axis=0) > 0.5) & (moments.weights > 0).all(axis=0)
    is_separated &= deviation > 1e-9 * np.abs(moments.centre)
    for column in np.flatnonzero(
        is_separated & (np.sqrt(moments.total_variance) < UNCONDITIONAL_SEPARATION_RATIO * deviation)
    ):
        mean_gaps = np.diff(np.sort(moments.means[:, column]))
        is_separated[column] = (
            np.minimum(mean_gaps, 4 * deviation[column]).sum() < MAX_COVERED_FRACTION * mean_gaps.sum()
        )
    return np.asarray(is_separated)
