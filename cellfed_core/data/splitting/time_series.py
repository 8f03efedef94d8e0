"""Time-ordered rows: the chronological split, forward filling, and windows for forecasting."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.memory_limit import estimate_data_bytes, require_memory
from cellfed_core.config.schema.data import Data
from cellfed_core.data.partition import TEST, TRAINING, UNASSIGNED, VALIDATION, DataPartition, compute_part_sizes
from cellfed_core.errors import CellfedError

MAX_WINDOW_VALUES = 2**29
LONG_GAP_STEPS = 5
"""A gap of more than this many median time steps ends a segment, unless `data.max_gap` is set."""


def prepare_time_series(partition: DataPartition, settings: Data) -> DataPartition:
    """Split `partition` chronologically, and build windows if `settings.window` is set."""
    return build_examples(_assign_parts(partition, settings), settings)


def require_windows_fit(partitions: Iterable[DataPartition], settings: Data) -> None:
    """Raise CellfedError if the windows of all `partitions` exceed the available memory, before allocating any."""
    if not settings.window:
        return
    window_count = byte_count = 0
    for partition in (partition for partition in partitions if partition.times is not None):
        _, starts = _sort_into_segments(_assign_parts(partition, settings), settings)
        count, features = len(_find_window_starts(starts, settings.window, settings.horizon)), partition.rows.features
        value_count = _count_window_values(count, settings.window, features)
        window_count += count
        byte_count += estimate_data_bytes(count, value_count, features.itemsize)
    require_memory(byte_count, f"{window_count:,} windows of {settings.window:,} rows", "shorten data.window")


def _find_window_starts(starts: NDArray[np.intp], window: int, horizon: int) -> NDArray[Any]:
    """Return the index of each window's first row, where the whole window and its target are in one segment."""
    indices = np.arange(max(len(starts) - window - horizon + 1, 0))
    return indices[starts[indices + window - 1 + horizon] <= indices]


def _count_window_values(window_count: int, window: int, features: NDArray[Any]) -> int:
    """Return the number of values in `window_count` windows. Raise CellfedError above MAX_WINDOW_VALUES."""
    if (values := window_count * window * math.prod(features.shape[1:])) > MAX_WINDOW_VALUES:
        raise CellfedError(
            f"a subnode's windows would hold {values:,} values, and may hold {MAX_WINDOW_VALUES:,}; shorten data.window"
        )
    return values


def _assign_parts(partition: DataPartition, settings: Data) -> DataPartition:
    assert partition.times is not None
    order = np.argsort(partition.times, kind="stable")
    parts, times = partition.get_parts()[order], partition.times[order]
    is_unassigned, periods = parts == UNASSIGNED, partition.rows.get_periods()[order]
    parts[is_unassigned] = assign_parts_by_period(times[is_unassigned], periods[is_unassigned], settings)
    return replace(partition.select_rows(order), parts=parts)


def assign_parts_by_period(times: NDArray[Any], periods: NDArray[Any], settings: Data) -> NDArray[Any]:
    """Split the sorted `times` chronologically within each of `periods`. A period with one time follows row order."""
    if not settings.replay_by:
        return assign_parts_by_time(times, settings)
    parts = np.empty(len(times), int)
    for period in np.unique(periods):
        period_times = times[is_in_period := periods == period]
        period_times = period_times if np.ptp(period_times) else np.arange(len(period_times))
        parts[is_in_period] = assign_parts_by_time(period_times, settings)
    return parts


def assign_parts_by_time(times: NDArray[Any], settings: Data) -> NDArray[Any]:
    """Assign sorted `times` to training, validation and test, in that order. Equal times share a part."""
    if not len(times):
        return np.empty(0, int)
    training, validation, _ = compute_part_sizes(len(times), settings)
    boundaries = np.r_[np.flatnonzero(np.diff(times)) + 1, len(times)]
    # Use the nearest boundary that leaves the following part non-empty.
    candidates = boundaries[:-1] if len(boundaries) > 1 else boundaries
    ends = [
        end if end == len(times) else candidates[np.abs(candidates - end).argmin()]
        for end in (training, training + validation)
    ]
    return np.repeat((TRAINING, VALIDATION, TEST), np.diff([0, *ends, len(times)]))


def build_examples(partition: DataPartition, settings: Data) -> DataPartition:
    """Forward-fill `partition` and build its windows. No value crosses a segment boundary."""
    partition, starts = _sort_into_segments(partition, settings)
    rows = replace(partition.rows, features=_forward_fill(partition.rows.features, starts))
    partition = replace(partition, rows=rows)
    if not settings.window:
        return partition
    _reject_interleaved_series(partition)
    window, horizon = settings.window, settings.horizon
    first_indices = _find_window_starts(starts, window, horizon)
    last_indices = first_indices + window - 1
    _count_window_values(len(first_indices), window, rows.features)
    windows = rows.features[first_indices[:, None] + np.arange(window)]
    examples = partition.select_rows(last_indices + horizon)
    last = _forward_fill(rows.targets, starts)[last_indices] if horizon else None
    return replace(examples, rows=replace(examples.rows, features=np.ascontiguousarray(windows), last=last))


def _reject_interleaved_series(partition: DataPartition) -> None:
    """Raise CellfedError if each time has several rows that correlate across times more than with adjacent rows."""
    assert partition.times is not None
    targets = partition.rows.targets
    period = round(len(targets) / (np.count_nonzero(np.diff(partition.times)) + 1))
    if period < 2 or len(targets) < 10 * period or targets.dtype.kind != "f" or np.isnan(targets).all():
        return
    row_difference, period_difference = (np.nansum(np.abs(targets[lag:] - targets[:-lag])) for lag in (1, period))
    if period_difference < 0.7 * row_difference:
        raise CellfedError(
            f"each moment has {period} rows, which seem to be {period} series that a window would mix; "
            "name the column that distinguishes them in data.subnode_by or data.keep_together"
        )


def _sort_into_segments(partition: DataPartition, settings: Data) -> tuple[DataPartition, NDArray[np.intp]]:
    """Sort `partition` into segments of one part, series and group without long gaps.

    Also return, for each row, the index at which its segment starts.
    """
    assert partition.times is not None
    keys = [key for key in (partition.groups, partition.series) if key is not None]
    order = np.lexsort([partition.times, *keys])
    times, parts = partition.times[order], partition.get_parts()[order]
    steps = np.diff(times, prepend=times[:1])
    breaks = np.diff(parts, prepend=parts[:1]) != 0
    for key in keys:
        breaks[1:] |= np.diff(key[order]) != 0
    for part in np.unique(parts):
        # Compute the median step per part, so that later rows cannot affect the windows of previous parts.
        positive_steps = steps[(parts == part) & ~breaks & (steps > 0)]
        max_gap = settings.max_gap or (LONG_GAP_STEPS * np.median(positive_steps) if len(positive_steps) else np.inf)
        breaks |= (parts == part) & (steps > max_gap)
    return partition.select_rows(order), np.maximum.accumulate(np.where(breaks, np.arange(len(order)), 0))


def _forward_fill(values: NDArray[Any], starts: NDArray[np.intp]) -> NDArray[Any]:
    """Forward-fill `values` within the segments that begin at `starts`. Leading missing values remain."""
    if values.dtype.kind == "U":
        is_missing = values == ""
    elif values.dtype.kind != "f" or not (is_missing := np.isnan(values)).any():
        return values
    broadcast_shape = (-1, *[1] * (values.ndim - 1))
    row_indices = np.arange(len(values)).reshape(broadcast_shape)
    latest_indices = np.maximum.accumulate(np.where(is_missing, starts.reshape(broadcast_shape), row_indices), axis=0)
    return np.take_along_axis(values, latest_indices, axis=0)
