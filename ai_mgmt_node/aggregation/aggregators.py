"""Aggregators, which reduce several parameter vectors to one.

All but `mean` ignore the weights, since those come from sample counts that an attacker can overstate.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from cellfed_core.common.registry import Registry
from cellfed_core.common.vector_math import compute_weighted_sum, get_block_slices
from cellfed_core.errors import CellfedError
from cellfed_core.protocol.layout import Vector

Aggregator: TypeAlias = Callable[[Sequence[Vector], Vector], Vector]
"""A function of the local models (flat vectors, ordered by subnode id) and their weights, which sum to 1."""
aggregators: Registry[Callable[..., Vector]] = Registry("aggregator")
"""An `Aggregator` with a parameter `trim_fraction` also receives `federation.trim_fraction`."""

MAX_WEISZFELD_ITERATIONS = 200
CLIPPING_ITERATIONS = 3


def reads_trim_fraction(name: str) -> bool:
    """Return whether the aggregator registered as `name` has a parameter `trim_fraction`."""
    return "trim_fraction" in inspect.signature(aggregators[name]).parameters


def build_validating_aggregator(name: str, trim_fraction: float) -> Aggregator:
    """Return the aggregator registered as `name`, wrapped to validate the size of a custom aggregator's result."""
    aggregator = partial(aggregators[name], **({"trim_fraction": trim_fraction} if reads_trim_fraction(name) else {}))

    def aggregate_and_validate(vectors: Sequence[Vector], weights: Vector) -> Vector:
        result, expected_size = np.asarray(aggregator(vectors, weights)), len(vectors[0])
        if result.size != expected_size:
            raise CellfedError(f"aggregator {name!r} must return {expected_size} values, not {result.size}")
        return result.reshape(expected_size)

    return aggregate_and_validate


@aggregators
def mean(vectors: Sequence[Vector], weights: Vector) -> Vector:
    """Return the mean of `vectors`, weighted by `weights`."""
    return compute_weighted_sum(vectors, weights)


def _compute_trimmed_mean(vectors: Sequence[Vector], trim_count: int) -> Vector:
    result = np.empty_like(vectors[0])
    for block in get_block_slices(len(result)):
        sorted_values = np.sort(np.stack([vector[block] for vector in vectors], axis=1), axis=1)
        result[block] = sorted_values[:, trim_count : len(vectors) - trim_count].mean(axis=1)
    return result


@aggregators
def median(vectors: Sequence[Vector], weights: Vector) -> Vector:
    """Return the coordinate-wise median of `vectors`; `weights` is ignored."""
    return _compute_trimmed_mean(vectors, (len(vectors) - 1) // 2)


def count_tolerated_attackers(vector_count: int, trim_fraction: float) -> int:
    """Return f: `trim_fraction` of `vector_count`, rounded up, but less than half of it."""
    return min(math.ceil(round(trim_fraction * vector_count, 9)), (vector_count - 1) // 2)


@aggregators
def trimmed_mean(vectors: Sequence[Vector], weights: Vector, trim_fraction: float) -> Vector:
    """Return the mean of each coordinate without its f largest and f smallest values (Yin et al., ICML 2018)."""
    return _compute_trimmed_mean(vectors, count_tolerated_attackers(len(vectors), trim_fraction))


class _CentredVectors:
    """The offsets of `vectors` from their coordinate-wise median, which keeps an outlier from costing precision.

    A point is the median plus a linear combination of the offsets, so distances need only their Gram matrix.
    """

    def __init__(self, vectors: Sequence[Vector]) -> None:
        self._vectors, self._centre = vectors, _compute_trimmed_mean(vectors, (len(vectors) - 1) // 2)
        self.gram = np.zeros((len(vectors), len(vectors)))
        for block in get_block_slices(len(self._centre)):
            offsets = self._compute_offsets(block)
            self.gram += offsets @ offsets.T

    def compute_distances(self, coefficients: Vector) -> Vector:
        """Return the distance of each vector from the point with `coefficients`."""
        products = self.gram @ coefficients
        distances: Vector = np.sqrt(np.maximum(self.gram.diagonal() - 2 * products + coefficients @ products, 0))
        return distances

    def build_point(self, coefficients: Vector) -> Vector:
        """Return the point with `coefficients`, in the dtype of the vectors."""
        point = self._centre.copy()
        for block in get_block_slices(len(point)):
            point[block] += coefficients @ self._compute_offsets(block)
        return point

    def _compute_offsets(self, block: slice) -> Vector:
        offsets: Vector = np.array([vector[block] for vector in self._vectors], float) - self._centre[block]
        return offsets


def _rank_by_krum_score(vectors: Sequence[Vector], attacker_count: int) -> Vector:
    """Return the indices of `vectors`, by ascending sum of squared distances to their n - f - 1 nearest others."""
    gram = _CentredVectors(vectors).gram
    squared_distances = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    return np.argsort(np.sort(squared_distances)[:, 1 : len(vectors) - attacker_count].sum(axis=1), kind="stable")


@aggregators
def krum(vectors: Sequence[Vector], weights: Vector, trim_fraction: float) -> Vector:
    """Return the vector that is closest to its neighbours (Blanchard et al., NeurIPS 2017)."""
    index: int = _rank_by_krum_score(vectors, count_tolerated_attackers(len(vectors), trim_fraction))[0]
    return vectors[index].copy()


@aggregators
def multi_krum(vectors: Sequence[Vector], weights: Vector, trim_fraction: float) -> Vector:
    """Return the mean of the n - f vectors with the lowest Krum scores."""
    attacker_count = count_tolerated_attackers(len(vectors), trim_fraction)
    indices = np.sort(_rank_by_krum_score(vectors, attacker_count)[: len(vectors) - attacker_count])
    return compute_weighted_sum([vectors[index] for index in indices], np.full(len(indices), 1 / len(indices)))


@aggregators
def geometric_median(vectors: Sequence[Vector], weights: Vector) -> Vector:
    """Return the point with the least sum of distances to `vectors`, by smoothed Weiszfeld steps (Pillutla et al.)."""
    centred, coefficients = _CentredVectors(vectors), np.zeros(len(vectors))
    distances = centred.compute_distances(coefficients)
    if min_distance := 1e-6 * np.median(distances):  # otherwise most vectors equal the median, which is the optimum
        for _ in range(MAX_WEISZFELD_ITERATIONS):
            inverse_distances = 1 / np.maximum(centred.compute_distances(coefficients), min_distance)
            coefficients, previous_coefficients = inverse_distances / inverse_distances.sum(), coefficients
            if np.allclose(coefficients, previous_coefficients, rtol=1e-8, atol=0):
                break
    return centred.build_point(coefficients)


@aggregators
def centered_clipping(vectors: Sequence[Vector], weights: Vector) -> Vector:
    """Move a centre by the mean of the clipped differences of `vectors` from it (Karimireddy et al., ICML 2021).

    The centre starts at the coordinate-wise median, and the clipping radius is the median distance from that.
    """
    centred, coefficients = _CentredVectors(vectors), np.zeros(len(vectors))
    if radius := np.median(centred.compute_distances(coefficients)):
        for _ in range(CLIPPING_ITERATIONS):
            factors = radius / np.maximum(centred.compute_distances(coefficients), radius) / len(vectors)
            coefficients = (1 - factors.sum()) * coefficients + factors
    return centred.build_point(coefficients)
