"""The mutable state of a module or a loss that is not federated: attributes, containers, tensors, generators, hooks.

Subnodes in one process share the object. Each stores only its differences from the initial state, which are loaded
for the duration of its call, so a stateless object costs no memory per subnode.
"""

import copy
import json
import logging
import operator
import random
import types
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cellfed_core.models.function_code import register_class_code
from cellfed_core.models.state_encoding import (
    GLOBAL_TYPES,
    SCALAR_TYPES,
    Decoder,
    Encoder,
    MissingValueError,
    copy_if_possible,
    get_items,
    set_items,
)
from cellfed_core.protocol.layout import Vector

log = logging.getLogger("cellfed")

_CONTAINER_TYPES = (dict, list, set, deque, bytearray)
_GENERATOR_TYPES = (torch.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
# Attributes managed by torch. `_flat_weights` and `_flat_weight_refs` cache a recurrent layer's parameters.
_TORCH_ATTRIBUTES = frozenset({*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}) - {"_is_full_backward_hook"}
_MODULE_HOOK_TABLES = tuple(name for name in vars(nn.Module()) if name.startswith(("_forward_", "_backward_")))
_TENSOR_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


class _EncodedChanges(np.ndarray):
    """UTF-8 JSON. A checkpoint stores only the bytes, so `opaque_objects` are lost when the process exits."""

    opaque_objects: list[Any]


class _Tracker(Protocol):
    def read_changes(self) -> Any:
        """Return None if the tracked object is in its initial state."""

    def apply_changes(self, changes: Any) -> None: ...

    def reset(self) -> None: ...


class UnregisteredState:
    """Reads, applies and resets one subnode's changes to the non-federated state of a shared object."""

    def __init__(self, root: object, federated_tensors: Collection[Tensor] = ()) -> None:
        """Track every mutable object that is reachable from `root`, except `federated_tensors`."""
        self._federated_ids = set(map(id, federated_tensors))
        self._objects: dict[str, Any] = {}
        self._paths: dict[int, str] = {}
        self._trackers: dict[str, _Tracker] = {}
        self._class_types: set[type] = set()
        pending = deque([("", root)])
        while pending:
            path, value = pending.popleft()
            if type(value) not in SCALAR_TYPES and id(value) not in self._paths:
                self._objects[path], self._paths[id(value)] = value, path
                pending.extend((f"{path}.{key}", child) for key, child in self._track_object(path, value))
        for class_type in self._class_types:
            register_class_code(class_type)
        self.reset()

    def read_changes(self) -> Vector | None:
        """Encode the differences from the initial state, or return None if there are none."""
        changes = {path: change for path, item in self._trackers.items() if (change := item.read_changes()) is not None}
        if not changes:
            return None
        encoder = Encoder(self._paths)
        text = json.dumps({path: encoder.encode(change) for path, change in changes.items()})
        encoded = np.frombuffer(text.encode(), np.uint8).view(_EncodedChanges)
        encoded.opaque_objects = encoder.opaque_objects
        return encoded

    def apply_changes(self, encoded: Vector | None) -> None:
        """Apply the changes `encoded` by `read_changes`. State that cannot be decoded keeps its initial value."""
        if encoded is None:
            return
        decoder = Decoder(self._objects, getattr(encoded, "opaque_objects", []))
        for path, change in json.loads(encoded.tobytes()).items():
            try:
                self._trackers[path].apply_changes(decoder.decode(change))
            except (MissingValueError, KeyError):
                _warn_of_reset(path)

    def reset(self) -> None:
        """Restore the initial state of every tracked object."""
        for tracker in self._trackers.values():
            if tracker.read_changes() is not None:
                tracker.reset()

    def use_changes(self, encoded: Vector | None) -> AbstractContextManager[None]:
        """Return a context manager that applies `encoded`, and restores the initial state on exit."""
        return self._apply_temporarily(encoded) if self._trackers or encoded is not None else nullcontext()

    @contextmanager
    def _apply_temporarily(self, encoded: Vector | None) -> Iterator[None]:
        try:
            self.apply_changes(encoded)
            yield
        finally:
            self.reset()

    def _track_object(self, path: str, value: Any) -> Iterator[tuple[object, Any]]:
        """Add the trackers of `value`, and yield the key and the value of each object that it refers to."""
        if isinstance(value, Tensor) and value.requires_grad and value.is_leaf:
            yield from self._track_hooks(path, value, _TENSOR_HOOK_TABLES)
        if isinstance(value, GLOBAL_TYPES) or id(value) in self._federated_ids:
            return
        if not path or isinstance(value, nn.Module):
            self._class_types.add(type(value))
        if isinstance(value, Tensor | np.ndarray):
            if value.layout == torch.strided if isinstance(value, Tensor) else not value.dtype.hasobject:
                self._trackers[path] = _TensorTracker(value) if isinstance(value, Tensor) else _ArrayTracker(value)
        elif isinstance(value, _GENERATOR_TYPES):
            self._trackers[path] = _GeneratorTracker(value)
        elif isinstance(value, np.random.Generator):
            yield "bit_generator", value.bit_generator
        elif isinstance(value, types.MethodType):
            yield "__self__", value.__self__
        elif isinstance(value, partial):
            yield from enumerate((value.func, value.args, value.keywords))
        elif isinstance(value, torch.jit.ScriptModule):
            yield from (*value.named_buffers(), *value.named_parameters())
        elif isinstance(value, nn.Module):
            # Weight norm, spectral norm and pruning recompute `weight` before every call.
            derived = {name.rpartition("_")[0] for name in value._parameters if name.endswith(("_v", "_orig"))}
            derived = {name for name in derived if value._forward_pre_hooks}
            yield from self._track_attributes(f"{path}:attributes", vars(value), _TORCH_ATTRIBUTES | derived)
            for table_name in ("_buffers", "_parameters", "_modules"):
                table = vars(value)[table_name]
                federated = {name for name, tensor in table.items() if id(tensor) in self._federated_ids}
                self._track_attributes(f"{path}:{table_name}", table, federated)
                yield from table.items()
            yield from self._track_hooks(path, value, _MODULE_HOOK_TABLES)
        else:
            if isinstance(value, _CONTAINER_TYPES):
                self._trackers[path] = _ContainerTracker(value)
            if isinstance(value, (*_CONTAINER_TYPES, tuple)):
                yield from enumerate(get_items(value))
            if isinstance(getattr(value, "__dict__", None), dict):
                yield from self._track_attributes(f"{path}:attributes", vars(value), ())
            if getattr(type(value), "__slots__", None) and not isinstance(value, tuple):
                self._trackers[f"{path}:slots"] = tracker = _SlotTracker(value)
                yield from tracker.initial.items()

    def _track_hooks(self, path: str, owner: object, table_names: Collection[str]) -> Iterator[tuple[str, Any]]:
        for name in table_names:
            if getattr(owner, name) is None:  # a tensor's hook dict is None until a hook is registered
                setattr(owner, name, OrderedDict())
            table, table_path = getattr(owner, name), f"{path}:{name}"
            self._objects[table_path], self._paths[id(table)] = table, table_path
            self._trackers[table_path] = _HookTracker(table)
            yield from ((f"{name}#{index}", hook) for index, hook in enumerate(table.values()))

    def _track_attributes(self, path: str, table: dict[str, Any], ignored: Collection[str]) -> list[tuple[str, Any]]:
        self._trackers[path] = tracker = _AttributeTracker(table, ignored)
        return list(tracker.initial.items())


def bind_class_attributes(module: nn.Module) -> None:
    """Copy mutable class attributes to the instances, so that `self.cache` is tracked wherever it is declared."""
    memo: dict[int, Any] = {}
    for layer in module.modules():
        for base in type(layer).__mro__:
            if not base.__module__.startswith("torch."):
                for name, value in vars(base).items():
                    is_mutable = isinstance(value, (*_CONTAINER_TYPES, Tensor, np.ndarray)) and not name.endswith("__")
                    if is_mutable and getattr(layer, name) is value:
                        vars(layer)[name] = copy.deepcopy(value, memo)


@cache
def _warn_of_reset(path: str) -> None:
    log.warning(
        "the module state at %r could not be stored in the checkpoint, and restarts from its initial value", path
    )


def _is_same(value: Any, initial: Any) -> bool:
    return value is initial or (type(value) is type(initial) and type(value) in SCALAR_TYPES and value == initial)


def _copy_iterator(value: Any) -> Any:
    """Copy `value` if it is an iterator: its position cannot be read, so the initial one must never be advanced."""
    return copy_if_possible(value) if isinstance(value, Iterator) else value


class _AttributeTracker:
    def __init__(self, table: dict[str, Any], ignored: Collection[str]) -> None:
        self._table, self._ignored = table, ignored
        self.initial = self._read_table()
        self.reset()

    def read_changes(self) -> Any:
        table, initial = self._read_table(), self.initial
        assigned = {
            key: value for key, value in table.items() if key not in initial or not _is_same(value, initial[key])
        }
        deleted = [key for key in initial if key not in table]
        return [assigned, deleted] if assigned or deleted else None

    def apply_changes(self, changes: Any) -> None:
        assigned, deleted = changes
        self._table.update(assigned)
        for key in deleted:
            self._table.pop(key, None)

    def reset(self) -> None:
        initial = {key: _copy_iterator(value) for key, value in self.initial.items()}
        self.apply_changes([initial, self._read_table().keys() - initial.keys()])

    def _read_table(self) -> dict[str, Any]:
        return {key: value for key, value in self._table.items() if key not in self._ignored}


class _SlotTracker(_AttributeTracker):
    def __init__(self, instance: Any) -> None:
        members = (item for base in type(instance).__mro__ for item in vars(base).items())
        self._instance = instance
        self._slots = {name: slot for name, slot in members if isinstance(slot, types.MemberDescriptorType)}
        super().__init__({}, ())

    def apply_changes(self, changes: Any) -> None:
        assigned, deleted = changes
        for name, value in assigned.items():
            if not _is_same(getattr(self._instance, name, self), value):
                self._slots[name].__set__(self._instance, value)
        for name in deleted:
            self._slots[name].__delete__(self._instance)

    def _read_table(self) -> dict[str, Any]:
        return {name: getattr(self._instance, name) for name in self._slots if hasattr(self._instance, name)}


class _ContainerTracker:
    def __init__(self, container: Any) -> None:
        self._container, self._initial = container, get_items(container)
        if any(isinstance(item, Iterator) for item in self._initial):
            self.reset()

    def read_changes(self) -> Any:
        items = get_items(self._container)
        return None if len(items) == len(self._initial) and all(map(operator.is_, items, self._initial)) else items

    def apply_changes(self, changes: Any) -> None:
        set_items(self._container, changes)

    def reset(self) -> None:
        self.apply_changes(list(map(_copy_iterator, self._initial)))


class _HookTracker:
    """Tracks a hook table. Handle ids differ between processes, so an initial hook is stored as its index."""

    def __init__(self, table: dict[int, Any]) -> None:
        self._table, self._initial = table, list(table.items())

    def read_changes(self) -> Any:
        if (items := list(self._table.items())) == self._initial:
            return None
        return [self._initial.index(item) if item in self._initial else item for item in items]

    def apply_changes(self, changes: Any) -> None:
        self._table.clear()
        self._table.update(self._initial[item] if isinstance(item, int) else item for item in changes)
        RemovableHandle.next_id = max(RemovableHandle.next_id, max(self._table, default=-1) + 1)

    def reset(self) -> None:
        self.apply_changes(self._initial)


class _TensorTracker:
    """Compares values, since a write through `.data` or NumPy does not increment the tensor's version."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._initial = tensor, tensor.detach().clone()

    def read_changes(self) -> Any:
        tensor, initial = self._tensor.detach(), self._initial
        is_equal = self._has_same_type(initial) and (
            tensor.equal(initial) or tensor.allclose(initial, rtol=0, atol=0, equal_nan=True)
        )
        return None if is_equal else tensor

    def apply_changes(self, changes: Any) -> None:
        if self._has_same_type(changes):
            self._tensor.data.copy_(changes)
        else:
            self._tensor.data = changes.clone()

    def reset(self) -> None:
        self.apply_changes(self._initial)

    def _has_same_type(self, other: Tensor) -> bool:
        return (self._tensor.shape, self._tensor.dtype) == (other.shape, other.dtype)


class _ArrayTracker:
    def __init__(self, array: Vector) -> None:
        self._array, self._initial = array, array.copy()

    def read_changes(self) -> Any:
        return None if self._array.tobytes() == self._initial.tobytes() else self._array.copy()

    def apply_changes(self, changes: Any) -> None:
        self._array[...] = changes

    def reset(self) -> None:
        self.apply_changes(self._initial)


class _GeneratorTracker:
    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._initial = self._read_state()
        self._encoded_initial = Encoder({}).encode(self._initial)

    def read_changes(self) -> Any:
        state = self._read_state()
        return None if Encoder({}).encode(state) == self._encoded_initial else state

    def apply_changes(self, changes: Any) -> None:
        if isinstance(self._generator, np.random.BitGenerator):
            self._generator.state = changes
        else:
            (getattr(self._generator, "set_state", None) or self._generator.setstate)(changes)

    def reset(self) -> None:
        self.apply_changes(self._initial)

    def _read_state(self) -> Any:
        if isinstance(self._generator, np.random.BitGenerator):
            return self._generator.state
        return (getattr(self._generator, "get_state", None) or self._generator.getstate)()
