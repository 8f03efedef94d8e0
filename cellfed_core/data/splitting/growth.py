"""Keeps every row in its part (training, validation or test) when a subnode's files change during a run.

The subnode stores a hash and the arrival period of each row, and never transmits them.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.partition import TEST, TRAINING, VALIDATION, compute_part_sizes, concatenate_rows, index_rows
from cellfed_core.data.periods import sort_by_arrival
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.errors import CellfedError

PART_NAMES = ("training", "validation", "test")
# Per part. A deleted row that reappears, as in a file that is being rewritten, returns to its part.
MAX_REMOVED_HASHES = 100_000
NO_HASHES = np.empty(0, np.uint64)
RowHashes: TypeAlias = Mapping[str, NDArray[Any]]
"""Row hashes by part name. The keys `<part>_periods` and `<part>_removed` are optional."""


def restore_previous_parts(
    shard: Shard, previous_hashes: RowHashes | None, settings: Data, allow_changes: bool, period: int = 0
) -> tuple[Shard, RowHashes]:
    """Return `shard` with the rows in `previous_hashes` in their previous part and order, and its new hashes.

    New rows are appended, with the arrival `period`. Any change is an error unless `allow_changes`.
    """
    current_hashes = {part: _hash_rows(getattr(shard, part)) for part in PART_NAMES}
    if shard.unlabelled is not None:
        current_hashes["unlabelled"] = _hash_rows(shard.unlabelled)
    if previous_hashes is None:
        return shard, current_hashes
    if previous_hashes.keys() == current_hashes.keys() and all(
        np.array_equal(hashes, previous_hashes[part]) for part, hashes in current_hashes.items()
    ):
        return shard, previous_hashes
    if not allow_changes:
        raise CellfedError(
            "the rows have changed; data cannot grow with data.partition, data.training_fraction, `pooled` or datasets"
        )
    rows, hashes = concatenate_rows(shard.splits), np.concatenate([current_hashes[part] for part in PART_NAMES])
    matches, new_indices = _match_rows(hashes, [previous_hashes[part] for part in PART_NAMES])
    retained_counts = [int((indices >= 0).sum()) for indices in matches]
    if 2 * sum(retained_counts) < sum(map(len, matches)) and not (settings.retention_rows or settings.growing):
        raise CellfedError("most of the rows that this run used are missing; the data may grow, but not be replaced")
    new_parts = np.repeat((TRAINING, VALIDATION, TEST), list(map(len, shard.splits)))[new_indices]
    if shard.is_chronological:  # A split of the whole file would make every new row a test row.
        new_indices = new_indices[sort_by_arrival(index_rows(rows, new_indices))]
        new_parts = _assign_chronological_parts(len(new_indices), retained_counts, settings)
    for index, part in enumerate(() if settings.split_by else PART_NAMES):
        known_hashes = np.r_[previous_hashes[part], previous_hashes.get(f"{part}_removed", NO_HASHES)]
        new_parts[np.isin(hashes[new_indices], known_hashes)] = index

    splits, new_hashes = dict[str, Any](), dict[str, NDArray[Any]]()

    def restore_part(part: str, rows: Rows, hashes: NDArray[Any], indices: NDArray[Any], added: NDArray[Any]) -> None:
        previous_periods = previous_hashes.get(f"{part}_periods", np.zeros(len(indices), np.int64))
        order = np.r_[indices[indices >= 0], added]
        periods = np.r_[previous_periods[indices >= 0], np.full(len(added), period, np.int64)]
        splits[part] = index_rows(rows, order)
        if not settings.replay_by:
            splits[part] = replace(splits[part], periods=periods)
        new_hashes.update({part: hashes[order], f"{part}_periods": periods})

    for index, (part, indices) in enumerate(zip(PART_NAMES, matches, strict=True)):
        restore_part(part, rows, hashes, indices, new_indices[new_parts == index])
        removed_hashes = np.r_[previous_hashes.get(f"{part}_removed", NO_HASHES), previous_hashes[part][indices < 0]]
        new_hashes[f"{part}_removed"] = removed_hashes[-MAX_REMOVED_HASHES:]
    if shard.unlabelled is not None:
        (indices,), added = _match_rows(current_hashes["unlabelled"], [previous_hashes.get("unlabelled", NO_HASHES)])
        restore_part("unlabelled", shard.unlabelled, current_hashes["unlabelled"], indices, added)
    return replace(shard, **splits), new_hashes


def _match_rows(hashes: NDArray[Any], previous_parts: list[NDArray[Any]]) -> tuple[list[NDArray[Any]], NDArray[Any]]:
    """Return the index in `hashes` of each hash in `previous_parts`, or -1, and the indices that remain."""
    indices_by_hash: dict[int, list[int]] = {}
    for index, row_hash in reversed(list(enumerate(hashes.tolist()))):
        indices_by_hash.setdefault(row_hash, []).append(index)
    matches = [
        np.array([indices.pop() if (indices := indices_by_hash.get(key)) else -1 for key in part.tolist()], int)
        for part in previous_parts
    ]
    return matches, np.array(sorted(index for indices in indices_by_hash.values() for index in indices), int)


def _assign_chronological_parts(new_count: int, retained_counts: list[int], settings: Data) -> NDArray[Any]:
    """Return the parts of `new_count` rows in time order, so that the totals approach the shares in `settings`."""
    _, validation_total, test_total = compute_part_sizes(new_count + sum(retained_counts), settings)
    test_count = min(max(test_total - retained_counts[TEST], 0), new_count)
    validation_count = min(max(validation_total - retained_counts[VALIDATION], 0), new_count - test_count)
    counts = new_count - validation_count - test_count, validation_count, test_count
    return np.repeat((TRAINING, VALIDATION, TEST), counts)


def _hash_rows(rows: Rows) -> NDArray[Any]:
    def hash_row(features: NDArray[Any], target: Any) -> int:
        return xxhash.xxh3_64_intdigest(features.tobytes() + str(target).encode())

    # A column's type may widen as a file grows.
    features = rows.features.astype(np.float32, copy=False)
    return np.fromiter(map(hash_row, features, rows.targets.tolist()), np.uint64, len(rows))
