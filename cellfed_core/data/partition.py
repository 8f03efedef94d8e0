"""Unsplit rows, with the metadata that assigns each row to the training, validation or test part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.features import get_required_columns, merge_column_names, select_columns
from cellfed_core.data.readers.values import Origin
from cellfed_core.data.sample_weights import concatenate_weights
from cellfed_core.data.shard import Rows
from cellfed_core.errors import CellfedError

TRAINING, VALIDATION, TEST, UNASSIGNED = range(4)
RowContainer = TypeVar("RowContainer", Rows, "DataPartition")


@dataclass(frozen=True)
class DataPartition:
    """One subnode's rows before the split into training, validation and test parts."""

    rows: Rows
    feature_names: tuple[str, ...] = ()
    feature_units: tuple[int, ...] = ()
    target_names: tuple[str, ...] = ()
    groups: NDArray[np.uint64] | None = None
    """A hash of each row's `keep_together` values."""
    parts: NDArray[Any] | None = None
    """Each row's part if it is predefined, and otherwise UNASSIGNED."""
    times: NDArray[np.float64] | None = None
    series: NDArray[Any] | None = None
    """Rows of different series, such as files, never share a window."""
    position_hashes: Mapping[str, NDArray[np.uint64]] = field(default_factory=dict)
    """A hash of each row's coordinates, keyed by the column names, for leak detection."""
    time_columns: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)
    """The values of each time column that the settings do not name, for leak detection."""

    def select_rows(self, indices: NDArray[Any]) -> "DataPartition":
        """Return a partition of the rows at `indices`, an index array or a boolean mask."""
        position_hashes = {name: hashes[indices] for name, hashes in self.position_hashes.items()}
        time_columns = {name: times[indices] for name, times in self.time_columns.items()}
        rows = index_rows(self.rows, indices)
        return replace(index_rows(self, indices), rows=rows, position_hashes=position_hashes, time_columns=time_columns)

    def get_parts(self) -> NDArray[Any]:
        """Return each row's part, which is UNASSIGNED unless it is predefined."""
        return np.full(len(self.rows), UNASSIGNED) if self.parts is None else self.parts


@dataclass(frozen=True)
class ReadResult:
    """The rows read from one file or array set, with their origin for error messages."""

    partition: DataPartition
    subnode_ids: NDArray[np.str_] | None
    """Each row's subnode id, if the file has a `subnode_by` column."""
    origin: Origin


def index_rows(rows: RowContainer, indices: NDArray[Any]) -> RowContainer:
    """Return `rows` with every array field indexed by `indices`."""
    arrays: dict[str, Any] = {name: value for name, value in vars(rows).items() if isinstance(value, np.ndarray)}
    return replace(rows, **{name: array[indices] for name, array in arrays.items()})


def concatenate_rows(row_sets: Sequence[Rows]) -> Rows:
    """Concatenate `row_sets` along the row axis."""
    features, targets, side, last, positions = (
        _concatenate_optional([getattr(rows, name) for rows in row_sets])
        for name in ("features", "targets", "side", "last", "positions")
    )
    has_periods = any(rows.periods is not None for rows in row_sets)
    periods = np.concatenate([rows.get_periods() for rows in row_sets]) if has_periods else None
    return Rows(features, targets, side, last, row_sets[0].degrees, concatenate_weights(row_sets), periods, positions)


def concatenate_partitions(partitions: Sequence[DataPartition], settings: Data) -> DataPartition:
    """Concatenate `partitions`, the consecutive files of one subnode, with the union of their optional columns."""
    first, *others = partitions
    if not others:
        return first
    layouts = {
        (
            get_required_columns(partition.feature_names, settings),
            partition.target_names,
            partition.rows.targets.shape[1:],
        )
        for partition in partitions
    }
    shapes = {partition.rows.features.shape[1 : -1 if partition.feature_names else None] for partition in partitions}
    if len(layouts) > 1 or len(shapes) > 1:
        raise CellfedError("the files of one subnode must have the same columns")
    names = merge_column_names([partition.feature_names for partition in partitions])
    units = {
        name: unit
        for partition in partitions
        for name, unit in zip(partition.feature_names, partition.feature_units, strict=False)
    }
    row_sets = [
        replace(
            partition.rows, features=select_columns(partition.rows.features, partition.feature_names, names, settings)
        )
        for partition in partitions
    ]
    rows, times = concatenate_rows(row_sets), _concatenate_optional([partition.times for partition in partitions])
    if all(np.array_equal(partition.times, np.arange(len(partition.rows))) for partition in partitions):  # type: ignore[arg-type]
        times = np.arange(len(rows), dtype=float)  # The files' order continues the rows' order.

    def concatenate_columns(tables: Sequence[Mapping[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
        shared_names = [name for name in tables[0] if all(name in table for table in tables)]
        return {name: np.concatenate([table[name] for table in tables]) for name in shared_names}

    return DataPartition(
        rows,
        names,
        tuple(units[name] for name in names) if units else first.feature_units,
        first.target_names,
        groups=_concatenate_optional([partition.groups for partition in partitions]),
        parts=_concatenate_optional([partition.parts for partition in partitions]),
        times=times,
        position_hashes=concatenate_columns([partition.position_hashes for partition in partitions]),
        time_columns=concatenate_columns([partition.time_columns for partition in partitions]),
    )


def merge_test_partitions(
    partitions: Mapping[str, DataPartition],
    test_partitions: Mapping[str, DataPartition],
    settings: Data,
    source_name: str,
) -> dict[str, DataPartition]:
    """Add `test_partitions` to `partitions` as test rows. `source_name` names the test data in errors.

    A subnode absent from `test_partitions` has only training and validation rows.
    """
    merged = dict(partitions)
    for name, test in test_partitions.items():
        test = replace(test, parts=np.full(len(test.rows), TEST))
        if test.groups is None and any(partition.groups is not None for partition in partitions.values()):
            test = replace(test, groups=np.zeros(len(test.rows), np.uint64))
        if name in partitions:
            merged[name] = _merge_partitions(partitions[name], test, settings, source_name)
        else:
            merged[name] = replace(test, series=np.ones(len(test.rows), int))
    return merged


def _merge_partitions(training: DataPartition, test: DataPartition, settings: Data, source_name: str) -> DataPartition:
    """Concatenate one subnode's `training` and `test` rows as two series, with the columns of `training`."""
    names, features = training.feature_names, test.rows.features
    if names and test.feature_names:
        if missing_columns := get_required_columns(names, settings) - get_required_columns(
            test.feature_names, settings
        ):
            raise CellfedError(f"{source_name} has no column {min(missing_columns)!r}")
        features = select_columns(features, test.feature_names, names, settings)
    row_sets = (training.rows, replace(test.rows, features=features))
    for field_name in ("features", "targets"):
        training_shape, test_shape = (getattr(rows, field_name).shape[1:] for rows in row_sets)
        if training_shape != test_shape:
            raise CellfedError(
                f"{source_name} has {field_name} of shape {test_shape}, but the training rows have {training_shape}"
            )
    return DataPartition(
        concatenate_rows(row_sets),
        names,
        training.feature_units,
        training.target_names,
        groups=_concatenate_optional([training.groups, test.groups]),
        parts=np.r_[training.get_parts(), test.get_parts()],
        times=_concatenate_optional([training.times, test.times]),
        series=np.repeat([0, 1], list(map(len, row_sets))),
    )


def compute_part_sizes(row_count: int, settings: Data) -> tuple[int, int, int]:
    """Return the training, validation and test sizes for `row_count` rows.

    With very few rows, the priority is training, then test, then validation.
    """
    test_count = min(max(1, round(row_count * settings.test_share)), row_count - 1) if settings.test_share else 0
    validation_count = min(max(1, round(row_count * settings.validation_share)), row_count - 1 - test_count)
    validation_count = validation_count if settings.validation_share else 0
    return row_count - validation_count - test_count, validation_count, test_count


def _concatenate_optional(arrays: Sequence[Any]) -> Any:
    return None if any(array is None for array in arrays) else np.concatenate(arrays)
