"""Converts optimizer state to and from a flat mapping of arrays, which persists between rounds.

A key is `owner/entry:kind`, as in `head.weight/exp_avg:float32`. The items of a list have the entries `entry#0`,
`entry#1` and so on.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from cellfed_core.errors import CellfedError
from cellfed_core.models.tensors import to_torch
from cellfed_core.protocol.layout import Vector

OptimizerState: TypeAlias = dict[str, dict[str, Any]]
"""Tensors, numbers, None and lists of those, by owner and entry name."""


def pack_optimizer_state(state: OptimizerState) -> dict[str, Vector]:
    """Flatten `state` into arrays, which may share memory with its tensors."""
    entries = (
        (f"{owner}/{entry}", value) for owner, owner_state in state.items() for entry, value in owner_state.items()
    )
    return dict(pair for key, value in entries for pair in _flatten_entry(key, value))


def _flatten_entry(key: str, value: Any) -> Iterator[tuple[str, Vector]]:
    if isinstance(value, Tensor):
        tensor = value.detach().to_dense()
        tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        yield f"{key}:{str(value.dtype).removeprefix('torch.')}", tensor.contiguous().numpy(force=True)
    elif isinstance(value, list | tuple):
        yield f"{key}:list", np.array(len(value))
        for index, item in enumerate(value):
            yield from _flatten_entry(f"{key}#{index}", item)
    elif value is None or isinstance(value, int | float | np.number):
        yield f"{key}:{'none' if value is None else 'number'}", np.array(0 if value is None else value)
    else:
        raise CellfedError(f"the optimizer's state {key!r} is a {type(value).__name__}, which cannot be stored")


def unpack_optimizer_state(packed_state: Mapping[str, Vector], device: torch.device) -> OptimizerState:
    """Return a copy of the state in `packed_state` on `device`, ignoring keys without a `:kind` suffix."""
    arrays = {
        key.rpartition(":")[0]: (key.rpartition(":")[2], array) for key, array in packed_state.items() if ":" in key
    }

    def decode_entry(key: str) -> Any:
        kind, array = arrays[key]
        if kind == "list":
            return [decode_entry(f"{key}#{index}") for index in range(array.item())]
        if kind in ("number", "none"):
            return array.item() if kind == "number" else None
        # torch optimizers store their step counts on the CPU.
        return to_torch(array).to("cpu" if key.endswith("/step") else device, getattr(torch, kind), copy=True)

    state: OptimizerState = {}
    for key in arrays:
        owner, _, entry = key.rpartition("/")
        if "#" not in entry:
            state.setdefault(owner, {})[entry] = decode_entry(key)
    return state
