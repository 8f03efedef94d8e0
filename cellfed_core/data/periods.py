"""The period in which each row arrives, and the selection of the rows that a subnode holds in one period."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.data.partition import DataPartition, index_rows
from cellfed_core.data.shard import Rows, Shard


def rank_periods(partitions: Mapping[str, DataPartition]) -> Mapping[str, DataPartition]:
    """Replace the `data.replay_by` values in `partitions` with their ranks among all values, starting from 0."""
    values = [partition.rows.periods for partition in partitions.values() if partition.rows.periods is not None]
    if not values:
        return partitions
    distinct_values = np.unique(np.concatenate(values))
    return {
        name: replace(partition, rows=replace(partition.rows, periods=np.searchsorted(distinct_values, periods)))
        for (name, partition), periods in zip(partitions.items(), values, strict=True)
    }


def map_splits(shard: Shard, function: Callable[[Rows], Rows]) -> Shard:
    """Return `shard` with `function` applied to its training, validation and test rows."""
    training, validation, test = map(function, shard.splits)
    return replace(shard, training=training, validation=validation, test=test)


def get_last_period(shard: Shard) -> int:
    """Return the period of the newest labelled row in `shard`."""
    return max(0 if rows.periods is None else int(rows.periods.max(initial=0)) for rows in shard.splits)


def select_periods(rows: Rows, first: int, last: int) -> Rows:
    """Return those of `rows` that arrived in the periods from `first` to `last`, inclusive, in order of arrival."""
    periods = rows.get_periods()
    if not periods.any() and first <= 0 <= last:
        return rows
    indices = np.flatnonzero((first <= periods) & (periods <= last))
    return index_rows(rows, indices[np.argsort(periods[indices], kind="stable")])


def select_current_rows(shard: Shard, first: int, last: int, retention_rows: int | None) -> Shard:
    """Return the newest `retention_rows` rows of `shard` in the periods from `first` to `last`.

    The range is widened to include a training row. Each split retains the same fraction of its rows.
    """
    if retention_rows is None and all(rows.periods is None for rows in shard.splits):
        return shard
    training_periods = shard.training.get_periods()
    if len(training_periods):
        last = max(last, training_periods.min())
        first = min(first, training_periods[training_periods <= last].max())
    shard = map_splits(shard, lambda rows: select_periods(rows, first, last))
    if retention_rows is None or (row_count := sum(map(len, shard.splits))) <= retention_rows:
        return shard
    validation, test = (
        select_newest_rows(rows, max(retention_rows * len(rows) // row_count, 1)) for rows in shard.splits[1:]
    )
    training = select_newest_rows(shard.training, max(retention_rows - len(validation) - len(test), 1))
    return replace(shard, training=training, validation=validation, test=test)


def sort_by_arrival(rows: Rows) -> NDArray[Any]:
    """Return the indices of `rows` from the oldest to the newest."""
    return np.lexsort([np.arange(len(rows)) if rows.positions is None else rows.positions, rows.get_periods()])


def select_newest_rows(rows: Rows, row_count: int) -> Rows:
    """Return the newest `row_count` of `rows`, in their current order."""
    return index_rows(rows, np.sort(sort_by_arrival(rows)[max(len(rows) - row_count, 0) :]))
