"""The arrays of a subnode's snapshot. Optimizer states stay opaque, and on their device, until a file is written."""

from collections.abc import Iterator, Mapping, Sequence

from cellfed_core.protocol.layout import Vector
from cellfed_core.storage.snapshots import select_arrays

Arrays = Mapping[str, Vector]


class StateArrays(Arrays):
    """`arrays`, and those of each of `optimizer_states` under the prefix `optimizer/INDEX/`."""

    __slots__ = ("arrays", "optimizer_states")

    def __init__(self, arrays: Arrays, optimizer_states: Sequence[Arrays]) -> None:
        self.arrays = arrays
        self.optimizer_states = [dict(state) if isinstance(state, dict) else state for state in optimizer_states]

    def __getitem__(self, key: str) -> Vector:
        if not key.startswith("optimizer/"):
            return self.arrays[key]
        _, index, entry = key.split("/", 2)
        return self.optimizer_states[int(index)][entry]

    def __iter__(self) -> Iterator[str]:
        yield from self.arrays
        yield from (f"optimizer/{index}/{key}" for index, state in enumerate(self.optimizer_states) for key in state)

    def __len__(self) -> int:
        return len(self.arrays) + sum(map(len, self.optimizer_states))


def split_optimizer_states(arrays: Arrays, names: Sequence[str]) -> tuple[Arrays, dict[str, Arrays]]:
    """Return a mapping with the other entries of `arrays`, and the state of each optimizer in `names`."""
    if isinstance(arrays, StateArrays):
        return arrays.arrays, dict(zip(names, arrays.optimizer_states, strict=True))
    return arrays, {name: select_arrays(arrays, f"optimizer/{index}/") for index, name in enumerate(names)}
