"""Encoding of numbers as 32-bit words, which are masked and summed modulo 2^32."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from cellfed_core.protocol.layout import Vector

Words: TypeAlias = NDArray[np.uint32]

FIXED_POINT_ONE = 2**30
"""The word for 1. Sums may lie between -2 and 2."""
LIMB_BITS = 16
MAX_TERM_COUNT = 2 ** (32 - LIMB_BITS)


def encode_truncated(values: Vector) -> Words:
    """Encode `values` as fixed-point words, truncating towards zero so that the norm never increases."""
    return (values * FIXED_POINT_ONE).astype(np.int32).view(np.uint32)


def decode_values(words: Words) -> Vector:
    """Decode signed fixed-point `words` into floats."""
    return words.view(np.int32) / FIXED_POINT_ONE


def pack_lanes(integers: Vector, lane_count: int) -> Words:
    """Pack `lane_count` signed `integers` into each word. A sum of such words decodes if every lane's total fits."""
    lanes = np.pad(integers.astype(np.int64), (0, -len(integers) % lane_count)).reshape(lane_count, -1)
    return np.asarray((lanes << 32 // lane_count * np.arange(lane_count)[:, None]).sum(axis=0).astype(np.uint32))


def unpack_lanes(words: Words, lane_count: int) -> Vector:
    """Return the signed integers in a sum of `pack_lanes` words, followed by the padding."""
    shifts, half_range = 32 // lane_count * np.arange(lane_count)[:, None], 1 << (32 // lane_count - 1)
    offset_words = words.astype(np.int64) + (half_range << shifts).sum()
    return np.ravel((offset_words >> shifts) % (2 * half_range) - half_range)


def encode_wide_integers(integers: Iterable[int], limb_count: int) -> Words:
    """Encode each of `integers` as `limb_count` words, whose upper 16 bits absorb the carries of a sum."""
    data = b"".join(value.to_bytes(limb_count * LIMB_BITS // 8, "little", signed=True) for value in integers)
    return np.frombuffer(data, "<u2").astype(np.uint32)


def decode_wide_integers(words: Words, limb_count: int) -> list[int]:
    """Decode summed `words` into signed integers of `limb_count` words each."""
    half_range = 1 << (limb_count * LIMB_BITS - 1)
    lows, carries = (value.astype("<u2").reshape(-1, limb_count) for value in (words, words >> LIMB_BITS))
    sums = (
        int.from_bytes(low.tobytes(), "little") + (int.from_bytes(carry.tobytes(), "little") << LIMB_BITS)
        for low, carry in zip(lows, carries, strict=True)
    )
    return [(value + half_range) % (2 * half_range) - half_range for value in sums]
