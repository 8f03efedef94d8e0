"""Hints about settings that are valid, but probably wrong for the data."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cellfed_core.config.schema.data import Data
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.data.validation.target_leakage import is_affine_in_target
from cellfed_core.data.validation.units import find_scale_mismatch
from cellfed_core.models.tasks import tasks

MIN_ROWS_PER_CLASS = 2


def iter_setting_hints(settings: Data, first_shard: Shard, training: Sequence[Rows]) -> Iterator[str]:
    """Yield hints about `settings`. `training` has the rows of each subnode with the features of `first_shard`."""
    yield from _iter_scale_hints(settings, first_shard, training)
    if not tasks[settings.task].labels:
        yield from _iter_leakage_hints(first_shard, training)
    else:
        labels = np.concatenate([rows.targets for rows in training])
        if len(labels) < MIN_ROWS_PER_CLASS * (class_count := len(np.unique(labels))):
            yield (
                f"There are {class_count} classes in {len(labels)} training rows, too few rows to learn each. "
                'If the target is a quantity, set data.task = "regression".'
            )


def _iter_leakage_hints(first_shard: Shard, training: Sequence[Rows]) -> Iterator[str]:
    """Yield a hint for each feature that determines a target. Windows are skipped: past targets are valid there."""
    if first_shard.training.features.shape[1:] != (len(first_shard.feature_names),) or not first_shard.target_names:
        return
    if any(rows.targets.size != len(rows) * len(first_shard.target_names) for rows in training):
        return
    features = np.concatenate([rows.features for rows in training])
    targets = np.concatenate([rows.targets.reshape(-1, len(first_shard.target_names)) for rows in training])
    subnode_indices = np.repeat(np.arange(len(training)), [len(rows) for rows in training])
    for target, values in zip(first_shard.target_names, targets.T, strict=True):
        for name, column in zip(first_shard.feature_names, features.T, strict=True):
            if is_affine_in_target(column, values, subnode_indices):
                yield f"{name} gives {target} exactly. If it was computed from that, remove it from the features."


def _iter_scale_hints(settings: Data, first_shard: Shard, training: Sequence[Rows]) -> Iterator[str]:
    if not (settings.features and first_shard.feature_names):
        return
    features = np.concatenate([rows.features.reshape(-1, len(first_shard.feature_names)) for rows in training])
    columns_by_unit = defaultdict[int, dict[str, np.ndarray]](dict)
    for name, unit, column in zip(first_shard.feature_names, first_shard.feature_units, features.T, strict=True):
        columns_by_unit[unit][name] = column
    for unit, columns in columns_by_unit.items():
        if unit < len(settings.features) and (pair := find_scale_mismatch(columns)):
            wide, narrow = (f"{name} (spread {np.nanstd(columns[name]):.2g})" for name in pair)
            yield (
                f"The columns of {settings.features[unit]!r} share a scale, under which {wide} dominates {narrow}. "
                "If their units differ, name them one by one in data.features."
            )
