"""Divides each subnode's rows into training, validation and test."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.seeds import derive_seed
from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.features import is_category
from cellfed_core.data.partition import (
    TEST,
    TRAINING,
    UNASSIGNED,
    VALIDATION,
    DataPartition,
    compute_part_sizes,
    index_rows,
)
from cellfed_core.data.shard import Shard


def split_partition(
    partition: DataPartition, settings: Data, rng: np.random.Generator, group_parts: Mapping[int, int]
) -> Shard:
    """Split `partition` into a shard. An unassigned row takes its part from `group_parts`, or else from `rng`."""
    predefined_parts = partition.get_parts()
    # Exclude predefined held-out rows from the shuffle, so that their count does not affect training.
    shuffled = np.flatnonzero((predefined_parts == UNASSIGNED) | (predefined_parts == TRAINING))
    held_out_indices = np.flatnonzero((predefined_parts == VALIDATION) | (predefined_parts == TEST))
    order = np.r_[shuffled[rng.permutation(len(shuffled))], held_out_indices]
    ordered_parts = predefined_parts[order]
    is_unassigned = ordered_parts == UNASSIGNED
    if partition.groups is not None:
        ordered_parts[is_unassigned] = [group_parts[group] for group in partition.groups[order[is_unassigned]].tolist()]
    elif is_unassigned.any():
        # Test rows come first, so that they do not depend on `validation_share`.
        part_sizes = compute_part_sizes(is_unassigned.sum(), settings)
        ordered_parts[is_unassigned] = np.repeat((TEST, VALIDATION, TRAINING), part_sizes[::-1])
    training, validation, test = (order[ordered_parts == part] for part in (TRAINING, VALIDATION, TEST))
    training = training[: max(1, round(len(training) * settings.training_fraction))]
    partition = _drop_unseen_categories(partition, training)
    float_features = partition.rows.features.astype(np.result_type(partition.rows.features, "f4"), copy=False)
    positions = np.arange(len(float_features)) if partition.times is None else partition.times
    rows = replace(partition.rows, features=float_features, positions=positions)
    training_rows, validation_rows, test_rows = (index_rows(rows, indices) for indices in (training, validation, test))
    return Shard(
        training_rows,
        validation_rows,
        test_rows,
        partition.feature_names,
        partition.feature_units,
        partition.target_names,
        is_chronological=partition.parts is not None and partition.series is None and not settings.split_by,
    )


def _drop_unseen_categories(partition: DataPartition, training: NDArray[Any]) -> DataPartition:
    """Drop the one-hot columns that are 0 in all `training` rows, so that held-out rows add no model input."""
    features, names = partition.rows.features, partition.feature_names
    retained = [
        index for index, name in enumerate(names) if not is_category(name) or features[training, ..., index].any()
    ]
    if len(retained) == len(names):
        return partition
    return replace(
        partition,
        rows=replace(partition.rows, features=np.ascontiguousarray(features[..., retained])),
        feature_names=tuple(names[index] for index in retained),
        feature_units=tuple(partition.feature_units[index] for index in retained),
    )


def assign_group_parts(partitions: Mapping[str, DataPartition], settings: Data, seed: int) -> dict[int, int]:
    """Assign each unassigned group in `partitions` one part for all subnodes, so that none trains on a test group.

    The part follows from the group's hash and `seed`, so separate files agree. Groups are then reassigned, on all their
    subnodes at once, where a subnode has too few in some part.
    """
    unassigned_groups = (
        partition.groups[partition.get_parts() == UNASSIGNED]
        for partition in partitions.values()
        if partition.groups is not None
    )
    groups_by_subnode = [np.unique(groups).tolist() for groups in unassigned_groups if len(groups)]
    subnodes_by_group = defaultdict(list)
    for subnode, groups in enumerate(groups_by_subnode):
        for group in groups:
            subnodes_by_group[group].append(subnode)
    draws = {group: derive_seed(seed, "group", group) / 2**63 for group in subnodes_by_group}
    held_out_fraction = settings.test_share + settings.validation_share
    parts = {
        group: TEST if draw < settings.test_share else VALIDATION if draw < held_out_fraction else TRAINING
        for group, draw in draws.items()
    }
    counts = [np.bincount([parts[group] for group in groups], minlength=3) for groups in groups_by_subnode]
    # The minimum counts: half the expected training groups, and one group for each other non-empty part.
    sizes = (compute_part_sizes(len(groups), settings) for groups in groups_by_subnode)
    min_counts = [((training + 1) // 2, min(validation, 1), min(test, 1)) for training, validation, test in sizes]

    for target_part in (TRAINING, TEST, VALIDATION):
        for count, min_count, groups in zip(counts, min_counts, groups_by_subnode, strict=True):
            for group in sorted(groups, key=draws.__getitem__, reverse=target_part == TRAINING):
                if count[target_part] >= min_count[target_part]:
                    break
                part = parts[group]
                if target_part == TRAINING or all(
                    counts[member][part] > min_counts[member][part] for member in subnodes_by_group[group]
                ):
                    parts[group] = target_part
                    for member in subnodes_by_group[group]:
                        counts[member][part] -= 1
                        counts[member][target_part] += 1
    return parts
