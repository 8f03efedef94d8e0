"""Detects data for which a random split would leak test rows, and selects a split that does not."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.partition import TEST, TRAINING, DataPartition
from cellfed_core.data.splitting.overlaps import are_shuffled_windows, find_last_targets, has_sliding_windows
from cellfed_core.data.splitting.time_series import assign_parts_by_period
from cellfed_core.errors import CellfedError

Partitions = Mapping[str, DataPartition]
SplitCorrection = tuple[Partitions, str] | None
RANDOM_SPLIT_HINT = 'data.split = "random" keeps the split by row'
MAX_SAMPLED_SUBNODES = 8
MIN_ROWS = 30
MIN_GROUPS = 5
# The minimum correlation of adjacent rows, when ordered by a time column and when in file order.
MIN_TIME_ORDER_CORRELATION, MIN_FILE_ORDER_CORRELATION = 0.5, 0.8


def prevent_split_leakage(partitions: Partitions, settings: Data) -> tuple[Partitions, list[str]]:
    """Return `partitions` with groups or parts that prevent a detected leak, and notes that describe the change."""
    position_detectors = (_detect_repeated_targets,) if settings.task == "position" else ()
    detectors = (
        _detect_sliding_windows,
        _detect_labelled_positions,
        _detect_time_series,
        _detect_repeated_positions,
        _detect_repeated_targets,
        _detect_duplicate_rows,
        _detect_sequential_log,
    )
    for detect in (*position_detectors, *detectors):
        if correction := detect(partitions, settings):
            return correction[0], [f"{correction[1]} {RANDOM_SPLIT_HINT}."]
    return partitions, []


def compute_row_hashes(values: NDArray[Any]) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each row of `values`."""
    flat = np.ascontiguousarray(values.reshape(len(values), -1))
    return np.fromiter((xxhash.xxh3_64_intdigest(row.data) for row in flat), np.uint64, len(flat))


def reject_train_test_overlap(partitions: Partitions) -> None:
    """Raise CellfedError if most predefined test rows in `partitions` duplicate otherwise distinct training rows."""
    presplit = [partition for partition in partitions.values() if partition.parts is not None]
    row_hashes = [compute_row_hashes(partition.rows.features.astype(np.float32, copy=False)) for partition in presplit]
    hashes = np.concatenate(row_hashes)
    is_test = np.concatenate([partition.get_parts() == TEST for partition in presplit])
    test, training = hashes[is_test], hashes[~is_test]
    overlap_count = int(np.isin(test, training).sum())
    if overlap_count >= max(len(test) / 2, 10) and len(np.unique(training)) > 0.9 * len(training):
        raise CellfedError(
            f"{overlap_count} of the {len(test)} test rows are training rows too; remove them from the training data, "
            'or set data.split = "random" to skip this check'
        )


def add_last_targets(partitions: Partitions) -> Partitions:
    """For pre-windowed `partitions`, set `Rows.last` to each target's latest value, if every row contains it."""
    if not _is_true_for_majority(partitions, lambda partition: has_sliding_windows(partition.rows)):
        return partitions
    last_targets = {name: find_last_targets(partition.rows) for name, partition in partitions.items()}
    if any(last is None or np.isnan(last).any() for last in last_targets.values()):
        return partitions
    return {
        name: replace(partition, rows=replace(partition.rows, last=last_targets[name]))
        for name, partition in partitions.items()
    }


def _is_true_for_majority(partitions: Partitions, predicate: Callable[[DataPartition], bool]) -> bool:
    largest = sorted(partitions.values(), key=lambda partition: -len(partition.rows))[:MAX_SAMPLED_SUBNODES]
    sample = [partition for partition in largest if len(partition.rows) >= MIN_ROWS]
    return bool(sample) and 2 * sum(map(predicate, sample)) >= len(sample)


def _detect_sliding_windows(partitions: Partitions, settings: Data) -> SplitCorrection:
    if _is_true_for_majority(partitions, lambda partition: has_sliding_windows(partition.rows)):
        ordered = _split_by_time(add_last_targets(partitions), settings)
        return ordered, "The rows are overlapping windows, so each subnode is tested on its last rows."
    if _is_true_for_majority(partitions, lambda partition: are_shuffled_windows(partition.rows.features)):
        for name in set.intersection(*(set(partition.time_columns) for partition in partitions.values())):
            note = f"The rows are overlapping windows, so the split follows {name}."
            return _split_by_time(partitions, settings, name), note
        raise CellfedError(
            "the rows are overlapping windows in a shuffled order, so a test row's values would be trained on; "
            f"give them in time order, or name their time in data.order_by ({RANDOM_SPLIT_HINT})"
        )
    return None


def _detect_repeated_targets(partitions: Partitions, settings: Data) -> SplitCorrection:
    """Group by target if there are many measurements at each of a few positions or distances."""
    targets = [partition.rows.targets for partition in partitions.values()]
    if any(values.dtype.kind != "f" or values.shape[1:] != targets[0].shape[1:] for values in targets):
        return None
    groups = [compute_row_hashes(values + 0.0) for values in targets]
    if settings.task != "position" and not has_contiguous_runs(groups):
        return None
    return _apply_groups(partitions, groups, "the targets")


def has_contiguous_runs(keys: Sequence[NDArray[Any]]) -> bool:
    """Return whether `keys` repeat in long runs that rarely recur, unlike the values of a quantized quantity."""
    run_count = sum(np.count_nonzero(np.diff(values)) + 1 for values in keys)
    distinct_count = sum(len(np.unique(values)) for values in keys)
    return bool(3 * run_count <= sum(map(len, keys)) and run_count <= 2 * distinct_count)


def _detect_labelled_positions(partitions: Partitions, settings: Data) -> SplitCorrection:
    """Group by position for class labels: a room or floor depends on position, so this precedes a split by time."""
    has_labels = next(iter(partitions.values())).rows.targets.dtype.kind == "U"
    return _detect_repeated_positions(partitions, settings) if has_labels else None


def _detect_repeated_positions(partitions: Partitions, _: Data) -> SplitCorrection:
    for name in set.intersection(*(set(partition.position_hashes) for partition in partitions.values())):
        return _apply_groups(partitions, [partition.position_hashes[name] for partition in partitions.values()], name)
    return None


def _detect_duplicate_rows(partitions: Partitions, _: Data) -> SplitCorrection:
    """Group rows with equal features, if the columns have too many distinct values for chance duplicates."""

    def has_duplicates(partition: DataPartition) -> bool:
        values = partition.rows.features.reshape(len(partition.rows), -1)
        if (duplicate_count := len(values) - len(np.unique(compute_row_hashes(values)))) < len(values) / 10:
            return False
        shuffled = np.random.default_rng(0).permuted(values, axis=0)
        chance_duplicate_count = len(values) - len(np.unique(compute_row_hashes(shuffled)))
        return chance_duplicate_count < duplicate_count / 5

    if not _is_true_for_majority(partitions, has_duplicates):
        return None
    groups = [compute_row_hashes(partition.rows.features.astype(float)) for partition in partitions.values()]
    return _apply_groups(partitions, groups, "all features", max_distinct_fraction=0.95)


def _apply_groups(
    partitions: Partitions, groups: Sequence[NDArray[np.uint64]], description: str, max_distinct_fraction: float = 0.8
) -> SplitCorrection:
    """Assign `groups`, if rows repeat and each class has enough groups for both training and testing."""
    distinct_count, row_count = len(np.unique(np.concatenate(groups))), sum(map(len, groups))
    labels = [partition.rows.targets for partition in partitions.values() if partition.rows.targets.dtype.kind == "U"]
    class_count = len(np.unique(np.concatenate(labels))) if labels else 0
    median_group_count = np.median([len(np.unique(values)) for values in groups])
    has_too_many_values = distinct_count > max_distinct_fraction * row_count
    if has_too_many_values or distinct_count < 3 * class_count or median_group_count < MIN_GROUPS:
        return None
    grouped = {
        name: replace(partition, groups=values)
        for (name, partition), values in zip(partitions.items(), groups, strict=True)
    }
    note = (
        f"Rows repeat in {description} ({distinct_count} distinct among {row_count}), "
        "so repeats stay in one part of the split."
    )
    return grouped, note


def _detect_time_series(partitions: Partitions, settings: Data) -> SplitCorrection:
    for name in set.intersection(*(set(partition.time_columns) for partition in partitions.values())):
        if _is_true_for_majority(
            partitions,
            lambda partition: _is_autocorrelated(partition, partition.time_columns[name]),  # noqa: B023
        ):
            ordered = _split_by_time(partitions, settings, name)
            return ordered, f"Rows that are close in {name} are alike, so each subnode is tested on its latest rows."
    return None


def _detect_sequential_log(partitions: Partitions, settings: Data) -> SplitCorrection:
    """Split by file order for a log without a time column. Data sorted by a column is excluded."""

    def is_log(partition: DataPartition) -> bool:
        columns = _sample_numeric_columns(partition, partition.rows.targets.dtype.kind != "U")
        steps = np.diff(columns, axis=0)
        is_sorted = ((steps >= 0).all(axis=0) != (steps <= 0).all(axis=0)).any()
        file_order = np.arange(len(partition.rows))
        return not is_sorted and min(_compute_neighbour_correlation(partition, file_order)) > MIN_FILE_ORDER_CORRELATION

    if not _is_true_for_majority(partitions, is_log):
        return None
    ordered = _split_by_time(partitions, settings)
    return ordered, "Each row is much like the one before, as in a log, so each subnode is tested on its last rows."


def _is_autocorrelated(partition: DataPartition, times: NDArray[Any]) -> bool:
    """Return whether the targets and features of adjacent rows are correlated when sorted by `times`."""
    time_order = np.argsort(times, kind="stable")
    target_correlation, feature_correlation = _compute_neighbour_correlation(partition, time_order)
    return target_correlation > MIN_TIME_ORDER_CORRELATION and feature_correlation > 0.2


def _sample_numeric_columns(partition: DataPartition, with_targets: bool) -> NDArray[np.float64]:
    """Return up to 64 evenly spaced feature columns, followed by the targets if `with_targets`."""
    features = partition.rows.features.reshape(len(partition.rows), -1)
    sampled = features[:, :: -(-features.shape[1] // 64)].astype(float)
    return np.c_[sampled, partition.rows.targets.reshape(len(sampled), -1)[:, :8]] if with_targets else sampled


def _compute_neighbour_correlation(partition: DataPartition, order: NDArray[np.intp]) -> tuple[float, float]:
    """Return the correlation of adjacent rows in `order`: of the targets, and of the features within a class."""
    targets, features = partition.rows.targets[order], _sample_numeric_columns(partition, False)[order]
    if targets.dtype.kind != "U":
        return _compute_autocorrelation(targets.reshape(len(targets), -1)[:, :8]), _compute_autocorrelation(features)
    codes = np.unique(targets, return_inverse=True)[1]
    counts = np.bincount(codes)
    means = np.stack([np.bincount(codes, np.nan_to_num(column)) for column in features.T], axis=1) / counts[:, None]
    chance_agreement = float(((counts / len(codes)) ** 2).sum())
    agreement = np.mean(codes[1:] == codes[:-1]) - chance_agreement
    label_correlation = agreement / (1 - chance_agreement) if chance_agreement < 1 else 0.0
    return float(label_correlation), _compute_autocorrelation(features - means[codes])


def _compute_autocorrelation(columns: NDArray[Any]) -> float:
    """Return the upper quartile of the lag-1 autocorrelations of the non-constant `columns`."""
    filled = np.nan_to_num(columns)
    means = filled.sum(axis=0) / np.maximum((~np.isnan(columns)).sum(axis=0), 1)
    centred = np.where(np.isnan(columns), 0, filled - means)
    power = (centred**2).sum(axis=0)
    varies = power > 1e-24 * (filled**2).sum(axis=0)
    products = (centred[1:] * centred[:-1]).sum(axis=0)
    return float(np.quantile(products[varies] / power[varies], 0.75)) if varies.any() else 0.0


def _split_by_time(partitions: Partitions, settings: Data, clock_name: str | None = None) -> Partitions:
    """Without a `clock_name`, the row index is the time."""
    ordered = {}
    for name, partition in partitions.items():
        times = partition.time_columns[clock_name] if clock_name else np.arange(len(partition.rows))
        order, parts = np.argsort(times, kind="stable"), np.empty(len(times), int)
        periods = partition.rows.get_periods()
        parts[order] = assign_parts_by_period(times[order], periods[order], settings)
        if is_ordered_by_class(partition.rows.targets, parts):
            for label in np.unique(partition.rows.targets):
                class_indices = order[partition.rows.targets[order] == label]
                parts[class_indices] = assign_parts_by_period(times[class_indices], periods[class_indices], settings)
        ordered[name] = replace(partition, parts=parts)
    return ordered


def is_ordered_by_class(labels: NDArray[Any], parts: NDArray[Any]) -> bool:
    """Return whether the test part has `labels` that the training part lacks, so each class must be split apart."""
    if labels.dtype.kind != "U" or not (parts == TEST).any():
        return False
    return bool(np.mean(np.isin(labels[parts == TEST], labels[parts == TRAINING])) < 0.8)
