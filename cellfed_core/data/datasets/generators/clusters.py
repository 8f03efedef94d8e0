"""Planted clusters: a nonlinear regression in which every third subnode shares its true function.

A function is a random network with one layer of tanh units, on standard normal inputs. At heterogeneity 0 all clusters
use one common function, at 1 each has a separate one, and other values interpolate.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.seeds import create_generator
from cellfed_core.data.datasets.generators import GeneratorSpec, SiteParameters
from cellfed_core.data.shard import Rows

INPUT_COUNT, HIDDEN_UNIT_COUNT = 10, 8
INPUT_GAIN = 2.0


@lru_cache(maxsize=8)
def _draw_hidden_layer(seed: int, name: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    rng = create_generator(seed, "function", name)
    weights = rng.normal(0, INPUT_GAIN / np.sqrt(INPUT_COUNT), (INPUT_COUNT, HIDDEN_UNIT_COUNT))
    return weights, rng.normal(size=HIDDEN_UNIT_COUNT)


def _evaluate_true_function(features: NDArray[np.float64], seed: int, name: str) -> NDArray[np.float64]:
    weights, biases = _draw_hidden_layer(seed, name)
    activations = np.tanh(features @ weights + biases)
    return np.asarray(activations.sum(axis=1, keepdims=True) / np.sqrt(HIDDEN_UNIT_COUNT))


def _generate_rows(site: SiteParameters, rng: np.random.Generator) -> Rows:
    features = rng.standard_normal((site.row_count, INPUT_COUNT))
    values = site.interpolate_linear(
        *(_evaluate_true_function(features, site.seed, name) for name in ("common", site.environment))
    )
    return Rows(features, values + rng.normal(0, 10 ** (-site.snr_db / 20), values.shape))


GENERATOR_SPEC = GeneratorSpec(
    _generate_rows,
    ("a", "b", "c"),
    row_count=154,  # The default split leaves 100 rows for training.
    snr_db=20.0,
    feature_names=tuple(f"x{index}" for index in range(INPUT_COUNT)),
    target_names=("y",),
    initial_subnode_count=24,
)
