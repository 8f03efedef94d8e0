"""Prepares the partitions that were read, and serves them as shards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.seeds import create_generator
from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.degrees import find_degree_columns
from cellfed_core.data.columns.features import CATEGORY_SEPARATOR, is_category, select_columns
from cellfed_core.data.partition import TEST, TRAINING, UNASSIGNED, VALIDATION, DataPartition, index_rows
from cellfed_core.data.periods import rank_periods
from cellfed_core.data.sample_weights import compute_relative_weights
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.data.splitting.leaks import add_last_targets, prevent_split_leakage, reject_train_test_overlap
from cellfed_core.data.splitting.partitioning import partition_proportionally, partition_rows
from cellfed_core.data.splitting.splits import assign_group_parts, split_partition
from cellfed_core.data.splitting.time_series import prepare_time_series, require_windows_fit
from cellfed_core.data.validation.duplicate_labels import reject_near_duplicates
from cellfed_core.errors import CellfedError, suggest_choice
from cellfed_core.models import NO_LABEL

UNPARTITIONED_ID = ""
"""The placeholder subnode id of rows that `data.partition` has yet to distribute."""
MAX_SUBNODE_NOTES = 5


@dataclass(frozen=True)
class PreparedData:
    """Partitions after all preprocessing that does not depend on the seed."""

    partitions: Mapping[str, DataPartition]
    settings: Data
    """The data settings, with a share of 0 for each part that the data predefines."""
    notes: Sequence[str] = ()
    subnode_settings: Mapping[str, Data] = field(default_factory=dict)
    """Overrides `settings` by key of `partitions`, if the partitions were prepared separately."""
    unlabelled: Mapping[str, Rows] = field(default_factory=dict)
    """Under `data.growing`, the rows without a target, by key of `partitions`."""


def prepare_partitions(partitions: Mapping[str, DataPartition], settings: Data) -> PreparedData:
    """Validate, window and filter `partitions` under `settings`, and choose a split that avoids leakage."""
    _validate_name_spellings(partitions, settings)
    require_windows_fit(partitions.values(), settings)
    prepared = (_prepare_separately if settings.is_isolated else _prepare_jointly)(rank_periods(partitions), settings)
    return replace(prepared, partitions=_mark_degree_columns(prepared.partitions, settings))


def _prepare_separately(partitions: Mapping[str, DataPartition], settings: Data) -> PreparedData:
    """Choose each subnode's split from its rows alone, as for a private file."""
    if settings.test_path:
        settings = settings.model_copy(update={"test_share": 0})
    results = {}
    for name, partition in partitions.items():
        try:
            has_training_rows = _has_training_rows(partition)
            results[name] = _prepare_jointly({name: partition}, settings, needs_training_rows=has_training_rows)
        except CellfedError as error:
            raise CellfedError(f"subnode {name!r}: {error}" if name else str(error)) from None
    notes = [f"{name}: {note}".removeprefix(": ") for name, result in results.items() for note in result.notes]
    if len(notes) > MAX_SUBNODE_NOTES:
        notes[MAX_SUBNODE_NOTES:] = [f"{len(notes) - MAX_SUBNODE_NOTES} notes on other subnodes are omitted."]
    merged_partitions = {
        name: partition for result in results.values() for name, partition in result.partitions.items()
    }
    settings_by_name = {name: result.settings for name, result in results.items()}
    return PreparedData(merged_partitions, settings, notes, settings_by_name)


def _prepare_jointly(
    partitions: Mapping[str, DataPartition], settings: Data, needs_training_rows: bool = True
) -> PreparedData:
    predefined_parts = {
        part
        for partition in partitions.values()
        if partition.parts is not None
        for part in np.unique(partition.parts).tolist()
    }
    share_settings = {"test_share": TEST, "validation_share": VALIDATION}
    settings = settings.model_copy(
        update={setting: 0 for setting, part in share_settings.items() if part in predefined_parts}
    )
    if TEST in predefined_parts and settings.split == "auto":
        reject_train_test_overlap(partitions)
    if any(partition.times is not None for partition in partitions.values()):
        ordered = {name: prepare_time_series(partition, settings) for name, partition in partitions.items()}
        partitions = _drop_later_group_rows(ordered, keep_tests=TEST in predefined_parts)
    row_count = sum(len(partition.rows) for partition in partitions.values())
    has_weights = any(partition.rows.weights is not None for partition in partitions.values())
    has_labels = settings.ignore_labels and any(
        partition.rows.targets.dtype.kind == "U" for partition in partitions.values()
    )
    reason = "no target" + f" (or the label {NO_LABEL})" * has_labels + " or a sample weight of 0" * has_weights
    masks = {
        name: _find_labelled_rows(partition, settings) for name, partition in partitions.items() if settings.growing
    }
    unlabelled = {name: index_rows(partitions[name].rows, ~mask) for name, mask in masks.items() if not mask.all()}
    partitions = {name: drop_unlabelled_rows(partition, settings) for name, partition in partitions.items()}
    notes = []
    if skipped_count := row_count - sum(len(partition.rows) for partition in partitions.values()):
        notes.append(f"{skipped_count} of {row_count} rows have {reason}, and are excluded.")
    if empty_ids := [name for name, partition in partitions.items() if not len(partition.rows)]:
        unit = "whole window" if settings.window else "row"
        notes.append(f"Excluded, as they have no {unit}: {', '.join(empty_ids[:20])}.")
        partitions = {name: partition for name, partition in partitions.items() if len(partition.rows)}
    if needs_training_rows and not any(map(_has_training_rows, partitions.values())):
        window_span = (settings.window or 0) + settings.horizon
        cause = (
            f": a window takes {window_span} rows with no long gap (data.max_gap) among them" if settings.window else ""
        )
        cause = cause or (
            f": all {row_count} rows have {reason}" if skipped_count and skipped_count == row_count else ""
        )
        raise CellfedError(f"the data has no rows to train on{cause}")
    if settings.order_by and not settings.window:
        partitions = add_last_targets(partitions)
    if settings.split == "auto" and settings.is_split_random and not predefined_parts:
        partitions, split_notes = prevent_split_leakage(partitions, settings)
        notes += split_notes
    return PreparedData(partitions, settings, notes, unlabelled=unlabelled)


class InMemorySource:
    """Serves shards from rows in memory."""

    def __init__(self, prepared: PreparedData, seed: int) -> None:
        partitions, self._settings, self._seed = dict(prepared.partitions), prepared.settings, seed
        self._subnode_settings, self._unlabelled = prepared.subnode_settings, prepared.unlabelled
        if UNPARTITIONED_ID in partitions:
            self._settings = self._get_settings(UNPARTITIONED_ID)
            partitions = _partition_among_subnodes(partitions[UNPARTITIONED_ID], self._settings, seed)
        self.notes = prepared.notes
        """Descriptions of the automatic changes to the rows."""
        self.test_only_partitions = {
            name: partition for name, partition in partitions.items() if not _has_training_rows(partition)
        }
        """The rows of subnodes that appear only in the test data. The global model is scored on them."""
        self._partitions = {
            name: partition for name, partition in partitions.items() if name not in self.test_only_partitions
        }
        self._part_of_group = (
            {} if self._settings.is_isolated else assign_group_parts(self._partitions, self._settings, seed)
        )
        # Under privacy.epsilon, no subnode's weights may affect another's shard.
        comparable = {} if self._settings.is_isolated else self._partitions
        training_weights = {name: _get_training_weights(partition) for name, partition in comparable.items()}
        self._relative_weights = compute_relative_weights(training_weights)

    def list_shard_ids(self) -> Sequence[str]:
        return list(self._partitions)

    def get_default_subnode_count(self) -> int:
        return len(self._partitions)

    def load(self, shard_id: str, environment: str = "") -> Shard:
        source_id = environment or shard_id
        if source_id not in self._partitions:
            raise CellfedError(f"the data has no subnode {source_id!r}; {suggest_choice(source_id, self._partitions)}")
        partition = self._partitions[source_id]
        settings = self._get_settings(source_id)
        part_of_group = self._part_of_group
        if settings.is_isolated:
            if source_id != shard_id:
                raise CellfedError(
                    f"a move would give {shard_id!r} the rows of {source_id!r}, "
                    "but privacy.epsilon accounts for each row on one subnode only"
                )
            part_of_group = assign_group_parts({source_id: partition}, settings, self._seed)
        shard = split_partition(partition, settings, create_generator(self._seed, "split", source_id), part_of_group)
        if unlabelled := self._unlabelled.get(source_id):
            features = select_columns(unlabelled.features, partition.feature_names, shard.feature_names, settings)
            unlabelled = replace(unlabelled, features=features)
        return replace(shard, relative_weight=self._relative_weights.get(source_id, 1.0), unlabelled=unlabelled)

    def _get_settings(self, source_id: str) -> Data:
        return self._subnode_settings.get(source_id, self._settings)


def drop_unlabelled_rows(partition: DataPartition, settings: Data) -> DataPartition:
    """Return `partition` without the rows that have no target, an ignored label or a sample weight of 0."""
    is_labelled = _find_labelled_rows(partition, settings)
    return partition if is_labelled.all() else partition.select_rows(is_labelled)


def _find_labelled_rows(partition: DataPartition, settings: Data) -> NDArray[np.bool_]:
    unlabelled = ("", str(NO_LABEL)) if settings.ignore_labels else ("",)
    is_labelled = np.ones(len(partition.rows), bool) if partition.rows.weights is None else partition.rows.weights > 0
    for values in (partition.rows.targets, partition.rows.last):
        if values is not None and values.dtype.kind in "fU":
            is_missing = np.isin(values, unlabelled) if values.dtype.kind == "U" else np.isnan(values)
            is_labelled &= ~is_missing.any(axis=tuple(range(1, values.ndim)))
    return is_labelled


def _get_training_weights(partition: DataPartition) -> NDArray[Any] | None:
    if partition.rows.weights is None:
        return None
    return partition.rows.weights[np.isin(partition.get_parts(), (TRAINING, UNASSIGNED))]


def _has_training_rows(partition: DataPartition) -> bool:
    return bool(np.isin(partition.get_parts(), (TRAINING, UNASSIGNED)).any())


def _validate_name_spellings(partitions: Mapping[str, DataPartition], settings: Data) -> None:
    reject_near_duplicates(partitions, "ids", settings)
    labels = (
        np.unique(partition.rows.targets)
        for partition in partitions.values()
        if partition.rows.targets.dtype.kind == "U"
    )
    reject_near_duplicates((label for unique_values in labels for label in unique_values.tolist()), "labels", settings)
    names = (name for partition in partitions.values() for name in partition.feature_names)
    categories = (name.split(CATEGORY_SEPARATOR, 1) for name in names if is_category(name))
    spellings = {column.casefold() + CATEGORY_SEPARATOR + value for column, value in categories}
    reject_near_duplicates(sorted(spellings), "categories", settings)


def _drop_later_group_rows(partitions: Mapping[str, DataPartition], keep_tests: bool) -> Mapping[str, DataPartition]:
    """For a split by time, keep each group in the part where it first occurs, and drop its rows in later parts.

    With `keep_tests`, predefined test rows are never dropped.
    """
    if not (groups := [partition.groups for partition in partitions.values() if partition.groups is not None]):
        return partitions
    parts = np.concatenate([partition.get_parts() for partition in partitions.values()])
    unique_values, codes = np.unique(np.concatenate(groups), return_inverse=True)
    earliest_parts = np.full(len(unique_values), TEST)
    np.minimum.at(earliest_parts, codes, parts)
    is_retained = (parts == earliest_parts[codes]) | (keep_tests & (parts == TEST))
    masks = np.split(is_retained, np.cumsum(list(map(len, groups)))[:-1])
    return {
        name: partition.select_rows(mask) for (name, partition), mask in zip(partitions.items(), masks, strict=True)
    }


def _mark_degree_columns(partitions: Mapping[str, DataPartition], settings: Data) -> Mapping[str, DataPartition]:
    if settings.task != "position" or not partitions:
        return partitions
    first = next(iter(partitions.values()))
    matching_targets = [
        partition.rows.targets for partition in partitions.values() if partition.target_names == first.target_names
    ]
    if len({targets.shape[1:] for targets in matching_targets}) > 1:
        return partitions
    degrees = find_degree_columns(first.target_names, np.concatenate(matching_targets), settings)
    return {
        name: replace(partition, rows=replace(partition.rows, degrees=degrees))
        for name, partition in partitions.items()
    }


def _partition_among_subnodes(partition: DataPartition, settings: Data, seed: int) -> dict[str, DataPartition]:
    """Distribute `partition` among subnodes: training rows first, so that held-out rows do not affect them."""
    assert settings.partition
    is_held_out = np.isin(partition.get_parts(), (VALIDATION, TEST))
    training_indices = np.flatnonzero(~is_held_out)
    rows_by_subnode = partition_rows(partition.rows.targets[training_indices], settings.partition, seed)
    indices_by_subnode = {name: training_indices[rows] for name, rows in rows_by_subnode.items()}
    targets_by_subnode = [partition.rows.targets[rows] for rows in indices_by_subnode.values()]
    for part in (VALIDATION, TEST) if is_held_out.any() else ():
        held_out_indices = np.flatnonzero(partition.parts == part)
        held_out_assignment = partition_proportionally(
            partition.rows.targets[held_out_indices], targets_by_subnode, create_generator(seed, "partition", part)
        )
        indices_by_subnode = {
            name: np.r_[rows, held_out_indices[extra_indices]]
            for (name, rows), extra_indices in zip(indices_by_subnode.items(), held_out_assignment, strict=True)
        }
    return {name: partition.select_rows(rows) for name, rows in indices_by_subnode.items()}
