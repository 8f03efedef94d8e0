"""The optimizer state of a stack, which stays in its matrices between rounds, on the device or in shared memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cellfed_core.models.tensors import to_torch
from cellfed_core.protocol.layout import Vector
from subnode.execution.accelerator import reserve_memory
from subnode.execution.optimizer_state import OptimizerState, pack_optimizer_state, unpack_optimizer_state
from subnode.execution.stacking.batch import round_up_to_padding


class OptimizerMatrices:
    """The read-only optimizer state of subnodes that took equally many steps, under the keys of a packed state."""

    def __init__(self, state: OptimizerState, rows: slice, shapes: Mapping[str, torch.Size]) -> None:
        """Retain `rows` of the stacked `state`, whose owners have `shapes`."""
        tensors, scalars, self.shapes = dict[str, Tensor](), {}, dict[str, tuple[int, ...]]()
        for owner, entries in state.items():
            scalars[owner] = dict(entries)
            for entry, value in entries.items():
                if isinstance(value, Tensor) and value.dim():
                    key = f"{owner}/{entry}:{str(value.dtype).removeprefix('torch.')}"
                    tensors[key], self.shapes[key] = scalars[owner].pop(entry).detach()[rows], tuple(shapes[owner])
        self.counters = {key: array.copy() for key, array in pack_optimizer_state(scalars).items()}
        self.signature = compute_signature(self.counters) | {(key, None) for key in tensors}
        values = list(tensors.values())
        is_resident = bool(values) and reserve_memory(self, values, values[0].device)
        self.matrices: dict[str, Any] = {
            key: tensor if is_resident else tensor.numpy(force=True) for key, tensor in tensors.items()
        }
        """A padded row for each subnode, in a tensor on a GPU or in an array."""


class OptimizerRow(Mapping[str, Vector]):
    """One subnode's packed optimizer state, as row `index` of `source`. Arrays are made only for a checkpoint."""

    __slots__ = ("index", "source")

    def __init__(self, source: OptimizerMatrices, index: int) -> None:
        self.source, self.index = source, index

    def __getitem__(self, key: str) -> Vector:
        if key in self.source.counters:
            return self.source.counters[key]
        shape = self.source.shapes[key]
        row = self.source.matrices[key][self.index, : math.prod(shape)].reshape(shape)
        return row.numpy(force=True) if isinstance(row, Tensor) else row

    def __iter__(self) -> Iterator[str]:
        return iter((*self.source.counters, *self.source.matrices))

    def __len__(self) -> int:
        return len(self.source.signature)

    def __reduce__(self) -> tuple[Any, ...]:
        return OptimizerRow, (self.source, self.index)


def compute_signature(state: Mapping[str, Vector]) -> frozenset[tuple[str, object]]:
    """Return the keys and the counters of the packed `state`, which must be equal in a stack."""
    if isinstance(state, OptimizerRow):
        return state.source.signature
    return frozenset((key, None if array.ndim else array.item()) for key, array in state.items())


def stack_optimizer_states(states: Sequence[Mapping[str, Vector]], device: torch.device) -> OptimizerState:
    """Return a copy of the packed `states` on `device`. All but the counters get a padded row per subnode."""
    first, runs = states[0], [(source, list(run)) for source, run in groupby(states, _get_source)]
    counter_keys = {key for key, counter in compute_signature(first) if counter is not None}
    stacked = unpack_optimizer_state({key: first[key] for key in counter_keys}, device)
    for key in (key for key in first if ":" in key and key not in counter_keys):
        path, _, dtype = key.rpartition(":")
        size = math.prod(first.source.shapes[key]) if isinstance(first, OptimizerRow) else first[key].size
        matrix = torch.empty(len(states), round_up_to_padding(size), dtype=getattr(torch, dtype), device=device)
        for (source, run), rows in zip(runs, matrix.split([len(run) for _, run in runs]), strict=True):
            if source is None:
                rows[:, size:] = 0
                rows[:, :size] = to_torch(np.stack([state[key].ravel() for state in run]))
            else:
                _copy_rows(source.matrices[key], [row.index for row in run if isinstance(row, OptimizerRow)], rows)
        owner, _, entry = path.rpartition("/")
        stacked.setdefault(owner, {})[entry] = matrix
    return stacked


def _get_source(state: Mapping[str, Vector]) -> OptimizerMatrices | None:
    return state.source if isinstance(state, OptimizerRow) else None


def _copy_rows(matrix: Any, indices: list[int], destination: Tensor) -> None:
    if isinstance(matrix, Tensor):
        torch.index_select(matrix, 0, torch.tensor(indices, device=matrix.device), out=destination)
    elif destination.is_cpu:
        matrix.take(indices, axis=0, out=destination.numpy(), mode="clip")  # other modes buffer `out`
    else:
        destination.copy_(to_torch(matrix[indices]))
