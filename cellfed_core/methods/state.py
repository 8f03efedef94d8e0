"""Serializes a method's state as JSON and arrays, for checkpoints and rollback."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from cellfed_core.errors import CellfedError
from cellfed_core.methods.weights import Weights, to_numpy
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Layout, Vector

State: TypeAlias = dict[str, Any]


def serialize_state(value: Any, arrays: dict[str, Vector]) -> Any:
    """Return the JSON form of `value`, and add its arrays to `arrays`. Only immutable Weights are not copied."""

    if type(value) is str:
        return value
    if isinstance(value, dict):
        return {"dict": [[serialize_state(key, arrays), serialize_state(item, arrays)] for key, item in value.items()]}
    if isinstance(value, Weights):
        # Weights that are referenced twice are stored once, so they still share their vectors after a restart.
        parts = []
        for part, vector in value.vectors.items():
            arrays[key := f"weights/{id(vector)}"] = vector
            parts.append([part, key])
        return {"weights": parts}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [serialize_state(item, arrays) for item in value]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"array" if isinstance(value, np.ndarray) else "scalar": _store_copy(value, arrays)}
    if hasattr(value, "detach"):
        return {"torch": _store_copy(to_numpy(value), arrays)}
    if isinstance(value, float):
        return {"float": repr(value)}  # JSON has no infinity
    if value is None or isinstance(value, str | int):
        return value
    raise CellfedError(
        f"a method's state cannot hold {getattr(value, 'dtype', type(value).__name__)}; "
        "it takes Weights, real arrays and tensors, numbers and text, and dicts and lists of those"
    )


def _store_copy(value: Vector | np.generic, arrays: dict[str, Vector]) -> str:
    arrays[key := f"state/{len(arrays)}"] = np.array(value, order="C")
    return key


def deserialize_state(serialized: Any, arrays: Mapping[str, Vector], layout: Layout) -> Any:
    """Rebuild a state from its `serialized` JSON form and `arrays`. Weights get `layout`."""
    match serialized:
        case {"weights": parts}:
            return Weights(layout, {pb.Part.ValueType(part): arrays[key] for part, key in parts})
        case {"dict": pairs}:
            return {
                deserialize_state(key, arrays, layout): deserialize_state(item, arrays, layout) for key, item in pairs
            }
        case {"list": items}:
            return [deserialize_state(item, arrays, layout) for item in items]
        case {"tuple": items}:
            return tuple(deserialize_state(item, arrays, layout) for item in items)
        case {"array": key}:
            return arrays[key].copy()
        case {"scalar": key}:
            return arrays[key][()]
        case {"torch": key}:
            import torch

            return torch.tensor(arrays[key])
        case {"float": text}:
            return float(text)
    return serialized


def copy_state(value: Any) -> Any:
    """Return a deep copy of `value` that shares its immutable Weights."""
    if isinstance(value, dict):
        return {key: copy_state(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = list(map(copy_state, value))
        return items if isinstance(value, list) else tuple(items)
    return value if isinstance(value, Weights) else copy.deepcopy(value)


def iter_weights(value: Any, path: str = "") -> Iterator[tuple[str, Weights]]:
    """Yield every Weights nested in `value` with its path, such as `clusters/2`."""
    if isinstance(value, Weights):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_weights(item, f"{path}/{key}" if path else str(key))


def map_weights(value: Any, transform: Callable[[Weights], Weights]) -> Any:
    """Return a copy of `value` with `transform` applied to every nested Weights."""
    if isinstance(value, Weights):
        return transform(value)
    if isinstance(value, dict):
        return {key: map_weights(item, transform) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_weights(item, transform) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
