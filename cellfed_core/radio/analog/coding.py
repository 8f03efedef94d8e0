"""Calls a scheme's `encode` and `decode` with the round's common randomness, and validates their results."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from cellfed_core.common.seeds import create_generator
from cellfed_core.protocol.layout import Vector
from cellfed_core.radio.analog.base import AnalogScheme, attribute_errors_to


def encode_values(scheme: AnalogScheme, updates: Sequence[Vector], draw_index: int) -> list[Vector]:
    """Return the symbols of each of `updates` under `scheme`, in the round with `draw_index`."""
    with attribute_errors_to(scheme):
        symbols = [scheme.encode(values, _create_common_generator(scheme, draw_index)) for values in updates]
        return [_validate_vector(vector, np.size(symbols[0]), "encode") for vector in symbols]


def decode_symbols(scheme: AnalogScheme, symbols: Vector, value_count: int, draw_index: int) -> Vector:
    """Return the `value_count` values that `scheme` decodes from `symbols`, in the round with `draw_index`."""
    with attribute_errors_to(scheme):
        values = scheme.decode(symbols, value_count, _create_common_generator(scheme, draw_index))
        return _validate_vector(values, value_count, "decode")


def _create_common_generator(scheme: AnalogScheme, draw_index: int) -> np.random.Generator:
    return create_generator(scheme.scenario.seed, "analog coding", draw_index)


def _validate_vector(result: ArrayLike, size: int, function_name: str) -> Vector:
    vector = np.asarray(result)
    if vector.shape != (size,) or vector.dtype.kind != "f":
        raise ValueError(f"{function_name} returned {vector.dtype} of shape {vector.shape} instead of {size} floats")
    if not np.isfinite(vector).all():
        raise ValueError(f"{function_name} returned a value that is not finite")
    return vector
