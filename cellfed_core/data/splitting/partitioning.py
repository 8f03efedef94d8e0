"""Distributes rows among subnodes: IID, by a Dirichlet distribution, or by class shards."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.seeds import create_generator
from cellfed_core.config.schema.data import Partition
from cellfed_core.data.readers.table import compute_natural_sort_key
from cellfed_core.errors import CellfedError

MAX_DIRICHLET_DRAWS = 1000
Indices = NDArray[np.intp]


def group_indices_by_value(values: NDArray[Any]) -> dict[str, Indices]:
    """Return the row indices of each distinct entry of `values`, in natural sort order."""
    unique_values, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    index_groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(counts)[:-1])
    named_groups = zip(map(str, unique_values), index_groups, strict=True)
    return dict(sorted(named_groups, key=lambda pair: compute_natural_sort_key(pair[0])))


def generate_subnode_ids(count: int) -> list[str]:
    """Return `count` subnode ids: ue-001, ue-002 and so on."""
    return [f"ue-{subnode_number:03}" for subnode_number in range(1, count + 1)]


def partition_rows(targets: NDArray[Any], partition: Partition, seed: int) -> dict[str, Indices]:
    """Distribute the rows of `targets` as `partition` specifies, and return row indices by subnode id."""
    rng = create_generator(seed, "partition")
    if partition.kind == "iid":
        subnode_indices = rng.permutation(len(targets)) % partition.subnodes
    elif targets.dtype.kind != "U":
        raise CellfedError(f"a {partition.kind} partition needs class labels; for this task use kind = 'iid'")
    else:
        classes = list(group_indices_by_value(targets).values())
        sizes = [len(rows) for rows in classes]
        assign_counts = _sample_dirichlet_counts if partition.kind == "dirichlet" else _assign_class_shards
        counts = assign_counts(sizes, partition, rng)
        subnode_indices = np.empty(len(targets), dtype=int)
        for rows, count in zip(classes, counts, strict=True):
            subnode_indices[rng.permutation(rows)] = np.repeat(np.arange(partition.subnodes), count)
    index_groups = group_indices_by_value(subnode_indices)
    if len(index_groups) < partition.subnodes:
        raise CellfedError(f"{len(targets)} rows are too few for data.partition.subnodes = {partition.subnodes}")
    return dict(zip(generate_subnode_ids(partition.subnodes), index_groups.values(), strict=True))


def partition_proportionally(
    targets: NDArray[Any], assigned_targets: Sequence[NDArray[Any]], rng: np.random.Generator
) -> list[Indices]:
    """Return indices of `targets` for each subnode, in proportion to its class counts in `assigned_targets`."""
    sizes = np.array([len(subnode_targets) for subnode_targets in assigned_targets])
    subnode_indices = np.empty(len(targets), dtype=int)
    has_labels = targets.dtype.kind == "U"
    counts = [Counter(subnode_targets.tolist()) if has_labels else Counter() for subnode_targets in assigned_targets]
    classes = group_indices_by_value(targets) if has_labels and len(targets) else {"": np.arange(len(targets))}
    for label, rows in classes.items():
        proportions = np.array([count[label] for count in counts])
        row_counts = _apportion_rows(len(rows), proportions if proportions.any() else sizes)
        subnode_indices[rng.permutation(rows)] = np.repeat(np.arange(len(assigned_targets)), row_counts)
    subnode_row_counts = np.bincount(subnode_indices, minlength=len(assigned_targets))
    return np.split(np.argsort(subnode_indices, kind="stable"), np.cumsum(subnode_row_counts)[:-1])


def _sample_dirichlet_counts(sizes: list[int], partition: Partition, rng: np.random.Generator) -> list[Indices]:
    """Return each class's row count per subnode. As in PFLlib, a subnode at the mean size gets no further class."""
    if sum(sizes) < partition.min_rows * partition.subnodes:
        raise CellfedError(f"{sum(sizes)} rows cannot give {partition.subnodes} subnodes {partition.min_rows} each")
    for _ in range(MAX_DIRICHLET_DRAWS):
        counts, row_counts = [], np.zeros(partition.subnodes, dtype=int)
        for size in sizes:
            proportions = np.zeros(partition.subnodes)
            has_capacity = row_counts < sum(sizes) / partition.subnodes
            proportions[has_capacity] = rng.dirichlet(np.full(has_capacity.sum(), partition.alpha))
            counts.append(_apportion_rows(size, proportions))
            row_counts += counts[-1]
        if row_counts.min() >= partition.min_rows:
            return counts
    raise CellfedError(
        f"none of {MAX_DIRICHLET_DRAWS} Dirichlet draws gave every subnode {partition.min_rows} rows; "
        "raise data.partition.alpha, or lower its subnodes or min_rows"
    )


def _assign_class_shards(sizes: list[int], partition: Partition, rng: np.random.Generator) -> list[Indices]:
    """Assign classes to subnodes round-robin, and divide each class evenly among its subnodes."""
    shards = np.arange(partition.subnodes * min(partition.classes_each, len(sizes)))
    if not partition.classes_each <= len(sizes) <= len(shards):
        raise CellfedError(
            f"{len(sizes)} classes cannot be assigned to {partition.subnodes} subnodes, {partition.classes_each} each"
        )
    membership = np.zeros((len(sizes), partition.subnodes))
    membership[rng.permutation(len(sizes))[shards % len(sizes)], shards // partition.classes_each] = 1
    return [_apportion_rows(size, proportions) for size, proportions in zip(sizes, membership, strict=True)]


def _apportion_rows(row_count: int, proportions: NDArray[Any]) -> Indices:
    ends: Indices = np.rint(np.cumsum(proportions) / proportions.sum() * row_count).astype(np.intp)
    return np.diff(ends, prepend=0)
