"""Rows provided through the Python API, whose format the model and its predictions preserve."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray

from cellfed_core.data.shard import Shard
from cellfed_core.protocol import pb


class RowCollection(Protocol):
    """Non-tabular rows, such as a dataset's, which are read one batch at a time."""

    @property
    def is_in_memory(self) -> bool:
        """Whether `load_batch` only indexes memory, and runs no user code that may have state or an open file."""

    def __len__(self) -> int: ...

    def load_batch(self, indices: NDArray[Any]) -> tuple[Any, Any]:
        """Return new feature and target tensors, or tuples or dicts of them, for the rows at `indices`.

        String labels are returned as a NumPy array.
        """


@dataclass(frozen=True)
class ProvidedShard(Shard):
    """A shard provided through the Python API, with its row format."""

    form: pb.RowForm = field(default_factory=pb.RowForm)
    collection: RowCollection | None = None
    """If set, each row's only feature is its index in this collection."""
    example: Any = None
    """A sample batch that was read successfully from a collection."""
