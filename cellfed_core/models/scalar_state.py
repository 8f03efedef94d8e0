"""A module's counters, flags and schedule values by dotted name: the unregistered state that a saved model includes.

Arrays and sequences of several values may be rows, so they are never read.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn

from cellfed_core.errors import CellfedError
from cellfed_core.models.state_encoding import GLOBAL_TYPES, SCALAR_TYPES
from cellfed_core.models.wrappers import unwrap_module

Scalars: TypeAlias = dict[str, bool | int | float | str | None]
MAX_STRING_LENGTH = 32
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


def read_scalars(module: nn.Module) -> Scalars:
    """Return the scalar attributes that are reachable from `module`, keyed by dotted name."""
    scalars: Scalars = {}
    for path, owner in _find_owners(module).items():
        if isinstance(owner, list | tuple) and len(owner) > 1:
            continue
        for key, value in _get_members(owner).items():
            if isinstance(value, Tensor | np.ndarray | np.generic) and not isinstance(value, nn.Parameter):
                is_lazy = isinstance(value, nn.UninitializedBuffer)
                value = value.item() if not is_lazy and set(value.shape) <= {1} else value
            if type(value) in SCALAR_TYPES and not (isinstance(value, str) and len(value) > MAX_STRING_LENGTH):
                scalars[f"{path}.{key}".removeprefix(".")] = value
    return scalars


def write_scalars(module: nn.Module, scalars: Mapping[str, Any]) -> None:
    """Assign `scalars` to `module`. A tensor or an array is filled in place, which preserves its dtype."""
    owners = _find_owners(module)
    for name, value in scalars.items():
        path, _, key = f".{name}".rpartition(".")
        if (owner := owners.get(path)) is None or isinstance(owner, tuple):
            raise CellfedError(f"the module has no attribute to take the saved value of {name!r:.80}")
        if isinstance(current := _get_members(owner).get(key), Tensor | np.ndarray) and value is not None:
            (current.data if isinstance(current, Tensor) else current)[...] = value
        elif isinstance(owner, list):
            owner[:] = [value]
        elif isinstance(owner, dict):
            owner[key] = value
        else:
            setattr(owner, key, value)


def find_changed_scalars(module: nn.Module, previous: Scalars) -> Scalars:
    """Return the scalars of `module` that are new or differ from `previous`."""
    current = read_scalars(module).items()
    return {name: value for name, value in current if name not in previous or repr(value) != repr(previous[name])}


def list_counter_names(module: nn.Module, scalars: Scalars) -> set[str]:
    """Return the integer and boolean attributes among `scalars`. A container's entries may be keyed by data."""
    owners = _find_owners(module)
    return {
        name
        for name, value in scalars.items()
        if isinstance(value, int) and not isinstance(owners.get(f".{name}".rpartition(".")[0]), dict | list | None)
    }


def list_owner_paths(module: nn.Module) -> set[str]:
    """Return the paths of the objects whose scalars `write_scalars` can set."""
    return {path.removeprefix(".") for path, owner in _find_owners(module).items() if not isinstance(owner, tuple)}


@contextmanager
def preserve_scalars(module: nn.Module) -> Iterator[None]:
    """Restore the scalars of `module` on exit, as a subnode does after an evaluation."""
    previous = read_scalars(module)
    try:
        yield
    finally:
        changed = find_changed_scalars(module, previous)
        write_scalars(module, {name: previous[name] for name in changed if name in previous})


def _find_owners(module: nn.Module) -> dict[str, Any]:
    """Return each reachable module, object and container by its shortest path, which omits wrappers."""
    owners: dict[str, Any] = {}
    visited_ids: set[int] = set()
    pending: deque[tuple[str, Any]] = deque([("", module)])
    while pending:
        path, value = pending.popleft()
        value = unwrap_module(value) if isinstance(value, nn.Module) else value
        is_owner = isinstance(value, dict | list | tuple) or hasattr(value, "__dict__") or hasattr(value, "__slots__")
        if is_owner and not isinstance(value, (*GLOBAL_TYPES, Tensor, np.ndarray)) and id(value) not in visited_ids:
            owners[path] = value
            visited_ids.add(id(value))
            pending.extend((f"{path}.{key}", member) for key, member in _get_members(value).items())
    return owners


def _get_members(owner: Any) -> dict[str, Any]:
    if isinstance(owner, list | tuple):
        return {str(index): item for index, item in enumerate(owner)}
    members: Mapping[Any, Any]
    if isinstance(owner, nn.Module):
        attributes = {name: value for name, value in vars(owner).items() if name not in _TORCH_ATTRIBUTES}
        members = attributes | dict(owner._buffers.items()) | dict(owner._modules.items())
    elif isinstance(owner, dict):
        members = owner
    else:
        slots = {name: getattr(owner, name) for name in getattr(owner, "__slots__", ()) if hasattr(owner, name)}
        members = slots | dict(getattr(owner, "__dict__", {}))
    return {key: value for key, value in members.items() if isinstance(key, str) and key and "." not in key}
