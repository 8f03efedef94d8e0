"""One subnode's rows, and the data source interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Rows:
    """The features and targets of a set of rows, with optional per-row metadata."""

    features: NDArray[Any]
    """Numbers in the data's own units: (rows, columns), or (rows, ...) for images and sequences."""
    targets: NDArray[Any]
    """(rows, columns) of float64 or, for a task with class labels, (rows,) of str."""
    side: NDArray[Any] | None = None
    """Auxiliary values that only a task's metrics use, such as every beam's gain."""
    last: NDArray[Any] | None = None
    """For a forecast, the targets' latest known values."""
    degrees: tuple[int, int] | None = None
    """The target columns that hold a latitude and a longitude."""
    weights: NDArray[Any] | None = None
    """Each row's sample weight. None means 1 for all rows."""
    periods: NDArray[Any] | None = None
    """The period in which each row arrived: a round, or the rank of its `data.replay_by` value. None means 0."""
    positions: NDArray[Any] | None = None
    """Each row's time, or else its index in the file, which orders the rows of one period."""

    def __len__(self) -> int:
        return len(self.features)

    def get_periods(self) -> NDArray[Any]:
        return np.zeros(len(self), np.int64) if self.periods is None else self.periods


@dataclass(frozen=True)
class Shard:
    """One subnode's training, validation and test rows, with their column metadata."""

    training: Rows
    validation: Rows
    test: Rows
    feature_names: tuple[str, ...] = ()
    """Empty for arrays without column names."""
    feature_units: tuple[int, ...] = ()
    """Each column's unit id; columns with equal ids share a scale. If empty, each column is scaled separately."""
    target_names: tuple[str, ...] = ()
    relative_weight: float = 1.0
    """In (0, 1]: the factor by which sample weights scale this subnode's row count in aggregation."""
    unlabelled: Rows | None = None
    """Under `data.growing`, the rows without a target, which serve only to detect drift."""
    is_chronological: bool = False
    """True if the split follows the time order."""
    later_classes: tuple[str, ...] = ()
    """The classes of all periods of a replay."""

    @property
    def splits(self) -> tuple[Rows, Rows, Rows]:
        return self.training, self.validation, self.test


class Source(Protocol):
    """A provider of shards by id."""

    def list_shard_ids(self) -> Sequence[str]:
        """List the ids of all leasable shards, initial subnodes first. The central node reads only these ids."""

    def get_default_subnode_count(self) -> int: ...

    def load(self, shard_id: str, environment: str = "") -> Shard:
        """Load the shard `shard_id`, identically in every process. `environment` is set after a scripted move."""
