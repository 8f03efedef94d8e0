"""k-nearest neighbours, the standard training-free baseline for fingerprinting."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cellfed_core.data.shard import Rows, Shard
from cellfed_core.models.defined_metrics import compute_defined_metrics
from cellfed_core.models.tasks import Task

Array = NDArray[Any]
Representation = Callable[[Array], Array]

NEIGHBOUR_COUNTS = (5, 1, 3, 9, 15, 25, 45, 81)
"""Candidate values of k. The first is the default if there are no validation rows."""
# A neighbour's weight is distance ** -exponent.
WEIGHTING_EXPONENTS = {"inverse distance": 1, "inverse square": 2, "uniform": 0}
MAX_VALIDATION_ROWS = 4000
MAX_DISTANCES_PER_BLOCK = 2**22


class KnnParameters(NamedTuple):
    """The hyperparameters of the kNN baseline."""

    k: int
    weighting: str
    representation: str


def evaluate_knn(
    task: Task, shards: Sequence[Shard], pooled_rows: Sequence[Rows], is_local: bool
) -> tuple[list[float], KnnParameters]:
    """Return the test metric of each of `shards` under `task`, and the selected hyperparameters.

    Neighbours come from `pooled_rows` or, if `is_local`, from the shard's training rows where it has any. All shards
    use the hyperparameters with the best mean validation metric.
    """
    classes = np.unique(np.concatenate([rows.targets for rows in pooled_rows])) if task.labels else np.empty(0, str)
    rows_per_shard = max(MAX_VALIDATION_ROWS // len(shards), 1)
    validation = [_subsample_rows(shard.validation, rows_per_shard) for shard in shards]

    def compute_shard_metrics(
        name: str, queries: Sequence[Rows], candidates: Sequence[KnnParameters]
    ) -> list[list[float]]:
        get_pooled_index, by_shard = cache(lambda: _NeighbourIndex(pooled_rows, name)), []
        for shard, rows in zip(shards, queries, strict=True):
            if len(rows):
                index = (
                    _NeighbourIndex([shard.training], name) if is_local and len(shard.training) else get_pooled_index()
                )
                distances, targets = index.find_nearest(rows, max(NEIGHBOUR_COUNTS))
                predictions = (
                    _predict_from_neighbours(distances, targets, parameters, classes) for parameters in candidates
                )
                scores = (compute_defined_metrics(task, prediction, rows, classes) for prediction in predictions)
                by_shard.append([score.get(task.metric, math.nan) for score in scores])
        return [list(candidate_metrics) for candidate_metrics in zip(*by_shard, strict=True)]

    validation_scores: dict[KnnParameters, float] = {}
    worst = -math.inf if task.higher_is_better else math.inf
    for name in _list_representations(pooled_rows):
        candidates = [KnnParameters(k, weighting, name) for k in NEIGHBOUR_COUNTS for weighting in WEIGHTING_EXPONENTS]
        values = compute_shard_metrics(name, validation, candidates) or [[0.0]] * len(candidates)
        defined = ([value for value in by_shard if not math.isnan(value)] for by_shard in values)
        validation_scores |= zip(
            candidates, (statistics.fmean(by_shard or [worst]) for by_shard in defined), strict=True
        )
    best = (max if task.higher_is_better else min)(validation_scores, key=validation_scores.__getitem__)
    return compute_shard_metrics(best.representation, [shard.test for shard in shards], [best])[0], best


def _list_representations(training: Sequence[Rows]) -> Iterator[str]:
    if sum(np.count_nonzero(rows.features < 0) for rows in training) > 0.9 * sum(r.features.size for r in training):
        # nearly all values are negative, which indicates levels in dBm
        yield from ("powered", "powered and normalized")
    yield from ("plain", "standardized")


def _fit_representation(name: str, training: Array) -> Representation:
    """Fit the feature transform `name` to `training`.

    The powered transform ((x - min) / (max - min))^e attenuates weak and undetected transmitters.
    """
    mean = training.mean(axis=0, dtype=float)
    if name == "plain":
        return lambda rows: rows - mean
    if name == "standardized":
        standard_deviation = training.std(axis=0, dtype=float)
        return lambda rows: (rows - mean) / np.where(standard_deviation > 0, standard_deviation, np.inf)
    minimum, value_range = training.min(), np.ptp(training) or 1

    def apply_power_transform(rows: Array) -> Array:
        values: Array = (np.maximum(rows - minimum, 0) / value_range) ** np.e
        return values if name == "powered" else values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-30)

    return apply_power_transform


class _NeighbourIndex:
    def __init__(self, training: Sequence[Rows], representation: str) -> None:
        features = np.concatenate([rows.features.reshape(len(rows), -1) for rows in training if len(rows)])
        present_counts = np.count_nonzero(features == features, axis=0)
        self._fill_values = np.nansum(features, axis=0, dtype=float) / np.maximum(present_counts, 1)
        self._transform = _fit_representation(representation, self._fill_missing(features))
        self._points = self._transform_features(features)
        self._squared_norms = np.einsum("ij,ij->i", self._points, self._points)
        self._targets = np.concatenate([rows.targets for rows in training if len(rows)])

    def find_nearest(self, rows: Rows, count: int) -> tuple[Array, Array]:
        """Return the distances and targets of the `count` nearest neighbours of each of `rows`, nearest first."""
        queries, count = self._transform_features(rows.features.reshape(len(rows), -1)), min(count, len(self._points))
        distances, indices = [], []
        for block in np.array_split(queries, len(queries) * len(self._points) // MAX_DISTANCES_PER_BLOCK + 1):
            block_squared_norms = np.einsum("ij,ij->i", block, block)
            squared_distances = self._squared_norms - 2 * block @ self._points.T + block_squared_norms[:, None]
            nearest_indices = np.argpartition(squared_distances, count - 1, axis=1)[:, :count]
            order = np.argsort(np.take_along_axis(squared_distances, nearest_indices, 1), 1, kind="stable")
            nearest_indices = np.take_along_axis(nearest_indices, order, 1)
            indices.append(nearest_indices)
            nearest_squared_distances = np.take_along_axis(squared_distances, nearest_indices, 1)
            distances.append(np.sqrt(np.maximum(nearest_squared_distances, 0), dtype=float))
        return np.concatenate(distances), self._targets[np.concatenate(indices)]

    def _fill_missing(self, features: Array) -> Array:
        is_missing = np.isnan(features)
        return np.where(is_missing, self._fill_values, features) if is_missing.any() else features

    def _transform_features(self, features: Array) -> Array:
        blocks = np.array_split(features, features.size // MAX_DISTANCES_PER_BLOCK + 1)
        return np.concatenate([self._transform(self._fill_missing(block)).astype(np.float32) for block in blocks])


def _predict_from_neighbours(
    distances: Array, targets: Array, parameters: KnnParameters, classes: NDArray[np.str_]
) -> Array:
    """Return the weighted mean of the neighbours' `targets` or, with `classes`, each class's fraction of the votes."""
    weights = (distances[:, : parameters.k] + 1e-12) ** -WEIGHTING_EXPONENTS[parameters.weighting]
    weights /= weights.sum(axis=1, keepdims=True)
    if not len(classes):
        return np.asarray(np.einsum("rk,rkc->rc", weights, targets[:, : parameters.k]))
    votes = np.zeros((len(weights), len(classes)))
    np.add.at(votes, (np.arange(len(weights))[:, None], np.searchsorted(classes, targets[:, : parameters.k])), weights)
    return votes


def _subsample_rows(rows: Rows, max_rows: int) -> Rows:
    stride = slice(None, None, max(-(-len(rows) // max_rows), 1))
    arrays: dict[str, Any] = {
        name: value[stride] for name, value in vars(rows).items() if isinstance(value, np.ndarray)
    }
    return replace(rows, **arrays)
