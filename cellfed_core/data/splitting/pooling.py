"""Concatenates all subnodes' training rows, for the `pooled` baseline."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.features import align_shard_columns, merge_column_names
from cellfed_core.data.sample_weights import concatenate_weights
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.errors import CellfedError


def pool_training_rows(shard: Shard, all_shards: Sequence[Shard], settings: Data) -> Shard:
    """Return `shard`, the first of `all_shards`, with the training rows of all of them."""
    names = merge_column_names([member.feature_names for member in all_shards])
    aligned = [align_shard_columns(member, names, settings) for member in all_shards]
    shapes = {(member.training.features.shape[1:], member.training.targets.shape[1:]) for member in aligned}
    if len(shapes) > 1 or any(member.feature_names != names for member in aligned):
        raise CellfedError("`pooled` needs all subnodes to have the same columns")
    features, targets = (
        [getattr(member.training, field_name) for member in aligned] for field_name in ("features", "targets")
    )
    if settings.scaling == "subnode":
        features = _rescale_to_first(features, by_column=bool(names) or features[0].ndim == 2)
        targets = targets if targets[0].dtype.kind == "U" else _rescale_to_first(targets, by_column=True)
    units = {
        name: unit
        for member in all_shards
        for name, unit in zip(member.feature_names, member.feature_units, strict=False)
    }
    weights = concatenate_weights([subnode.training for subnode in aligned])
    training = Rows(np.concatenate(features), np.concatenate(targets), degrees=shard.training.degrees, weights=weights)
    feature_units = tuple(units[name] for name in names) if units else shard.feature_units
    return replace(aligned[0], training=training, relative_weight=1.0, feature_units=feature_units)


def _rescale_to_first(arrays: Sequence[NDArray[Any]], by_column: bool) -> list[NDArray[Any]]:
    """Give all `arrays` the mean and standard deviation of the first, so that its scaling applies to all."""
    axes = tuple(range(arrays[0].ndim - by_column))
    means, deviations = (
        np.array([moment(array, axes, float) for array in arrays]) for moment in (np.nanmean, np.nanstd)
    )
    gains = np.divide(deviations[0], deviations, out=np.ones_like(deviations), where=deviations * deviations[0] > 0)
    varies = deviations.any(axis=0)
    return [
        np.where(varies, (array - mean) * gain + means[0], array)
        for array, mean, gain in zip(arrays, means, gains, strict=True)
    ]
