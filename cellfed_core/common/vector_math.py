"""Sums and distances of long vectors."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from cellfed_core.common.seeds import create_generator
from cellfed_core.protocol.layout import Vector

# Blockwise processing keeps temporaries in the CPU cache, regardless of the model size.
BLOCK_SIZE = 1 << 17
SKETCH_SIZE = 2048
# Up to this vector size, the overhead of a NumPy call per vector exceeds the cost of copying them into a matrix.
MAX_STACKED_SIZE = 1024


@lru_cache(maxsize=64)
def get_block_slices(size: int) -> tuple[slice, ...]:
    """Return the slices that divide a vector of `size` elements into blocks of BLOCK_SIZE."""
    return tuple(slice(start, start + BLOCK_SIZE) for start in range(0, size, BLOCK_SIZE))


def compute_weighted_sum(vectors: Sequence[Vector], weights: Vector) -> Vector:
    """Return the sum of `vectors` multiplied by `weights`, which has one element per vector."""
    factors = weights.astype(vectors[0].dtype)
    if 1 < len(vectors[0]) <= MAX_STACKED_SIZE and len(vectors) > 2:
        terms = np.array(vectors, factors.dtype)
        terms *= factors[:, None]
        stacked_total: Vector = terms.sum(axis=0, initial=-0.0)  # The same order of additions as the loop below.
        return stacked_total
    total = np.empty_like(vectors[0])
    for block in get_block_slices(len(total)):
        partial_sum = np.multiply(vectors[0][block], factors[0], out=total[block])
        term = np.empty_like(partial_sum)
        for vector, factor in zip(vectors[1:], factors[1:], strict=True):
            partial_sum += np.multiply(vector[block], factor, out=term)
    return total


@np.errstate(all="ignore")
def compute_distance(first: Vector, second: Vector | None = None) -> float:
    """Return the Euclidean distance of `first` and `second`, or the norm of `first`. NaN and infinity propagate."""
    total = 0.0
    for block in get_block_slices(len(first)):
        difference = first[block] if second is None else first[block] - second[block]
        total += float(difference.dot(difference))
    return math.sqrt(total)


@lru_cache(maxsize=4)
def _generate_sketch_signs(size: int) -> Vector:
    return create_generator(0, "sketch").choice(np.array([-1, 1], np.float32), size)


def compute_count_sketch(vector: Vector) -> Vector:
    """Return a count sketch of `vector` of at most SKETCH_SIZE elements. It preserves inner products in expectation."""
    if len(vector) <= SKETCH_SIZE:
        return vector
    aligned_length = len(vector) - len(vector) % SKETCH_SIZE
    signed = vector * _generate_sketch_signs(len(vector))
    folded: Vector = signed[:aligned_length].reshape(-1, SKETCH_SIZE).sum(axis=0)
    folded[: len(vector) - aligned_length] += signed[aligned_length:]
    return folded
