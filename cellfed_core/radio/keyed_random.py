"""Vectorized random numbers, each of which depends only on a subnode's key and a purpose.

They are hashes, because draws from a NumPy generator would depend on which other subnodes are queried.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.seeds import derive_seed

Keys = NDArray[np.uint64]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


def draw_uniform(keys: Keys, *purpose: str | int | Ints) -> Floats:
    """Return one uniform draw in (0, 1) for each of `keys`, using SplitMix64's output function.

    One element of `purpose` may be an array with an integer per key.
    """
    bits = keys + _compute_salt(purpose)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    mantissas: Floats = (bits >> np.uint64(12)).astype(np.float64)
    return (mantissas + 0.5) * 2.0**-52


def draw_exponential(keys: Keys, *purpose: str | int | Ints) -> Floats:
    """Return one exponential draw with mean 1 for each of `keys` and this `purpose`."""
    return -np.log(draw_uniform(keys, *purpose))


def draw_normal(keys: Keys, *purpose: str | int | Ints) -> Floats:
    """Return one standard normal draw for each of `keys` and this `purpose`, using the Box-Muller transform."""
    radius = np.sqrt(2 * draw_exponential(keys, *purpose, "radius"))
    return radius * np.cos(np.pi * draw_uniform(keys, *purpose, "angle"))


def _compute_salt(purpose: tuple[Any, ...]) -> Keys | np.uint64:
    for index, part in enumerate(purpose):
        if isinstance(part, np.ndarray):
            unique_values, inverse_indices = np.unique(part, return_inverse=True)
            salts = [derive_seed(0, *purpose[:index], value, *purpose[index + 1 :]) for value in unique_values.tolist()]
            return np.array(salts, np.uint64)[inverse_indices].reshape(part.shape)
    return np.uint64(derive_seed(0, *purpose))
