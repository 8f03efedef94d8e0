"""The named bundles that a method's hooks exchange: Weights, a dict of arrays, an array or a number."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from cellfed_core.errors import CellfedError
from cellfed_core.methods.weights import Weights, to_numpy
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import DTYPE_NAMES, FEDERATED_PARTS, Vector

Bundles: TypeAlias = dict[str, Any]

MODEL = "model"
"""The name of the global model."""
PERSONALIZED = "own"
"""The name of an individualized model, or of its individualized layers."""
MAX_NAME_LENGTH = 64
_FEDERATED_PARTS = frozenset(FEDERATED_PARTS)


def get_bundle_name(header: pb.PartHeader) -> str:
    """Return the bundle name in `header`, where an empty name means MODEL."""
    return header.name or MODEL


def set_bundle_name(header: pb.PartHeader, name: str) -> None:
    """Store the bundle `name` in `header`, with MODEL as an empty name."""
    header.name = "" if name == MODEL else name


def validate_bundles(returned: object, model: Weights, hook: str) -> Bundles:
    """Validate the value that `hook` `returned`, and convert it to bundles.

    A dict with the tensors of `model` becomes Weights, so that it can be compressed.
    """
    if type(returned) is not dict and (not isinstance(returned, Mapping) or isinstance(returned, Weights)):
        raise CellfedError(f'{hook} must return a dict such as {{"model": weights}}, not {type(returned).__name__}')
    bundles = {}
    for name, value in returned.items():
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
            raise CellfedError(
                f"{hook} returned the name {name!r:.80}; a name is text of 1 to {MAX_NAME_LENGTH} characters"
            )
        if not isinstance(value, Weights):
            value = (
                model.like(value) if _matches_model(value, model) else _to_plain_bundle(value, f"{name!r} from {hook}")
            )
        elif not value.vectors.keys() <= _FEDERATED_PARTS:  # Subnode-local layers are never uploaded.
            federated_vectors = {part: vector for part, vector in value.vectors.items() if part in FEDERATED_PARTS}
            value = Weights(value.layout, federated_vectors)
        bundles[name] = value
    return bundles


def _matches_model(value: object, model: Weights) -> bool:
    if not (isinstance(value, Mapping) and model and value.keys() == model.keys()):
        return False
    return all(np.shape(value[name]) == tensor.shape for name, tensor in model.items())


def _to_plain_bundle(value: Any, description: str) -> Vector | dict[str, Vector]:
    if not isinstance(value, Mapping):
        return _to_array(value, description)
    if not all(isinstance(key, str) and key for key in value):
        raise CellfedError(f"{description} is a dict, whose keys must be text")
    return {key: _to_array(item, description) for key, item in value.items()}


def _to_array(value: Any, description: str) -> Vector:
    try:
        array = None if isinstance(value, Mapping) else to_numpy(value)
    except (ValueError, TypeError):
        array = None
    if array is None or array.dtype.name not in DTYPE_NAMES:
        type_name = getattr(value, "dtype", type(value).__name__)
        raise CellfedError(f"{description} holds {type_name}; send Weights, a number, an array, or a dict of arrays")
    return array
