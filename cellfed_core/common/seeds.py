"""Independent random generators per node and purpose, so that no result depends on the order of events."""

import numpy as np
import xxhash


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a 63-bit seed derived from `seed` and the `purpose` labels."""
    return xxhash.xxh3_64_intdigest(repr((seed, *purpose)).encode()) >> 1


def create_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a NumPy generator seeded from `seed` and the `purpose` labels."""
    return np.random.default_rng(derive_seed(seed, *purpose))
