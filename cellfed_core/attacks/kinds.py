"""The attack registry and the built-in attacks, with the definitions and default strengths of ByzFL."""

from collections.abc import Callable

import numpy as np

from cellfed_core.common.registry import Registry
from cellfed_core.protocol.layout import Vector

attacks: Registry[Callable[..., Vector]] = Registry("attack")
"""An attack returns the flat update to upload. It takes the attacker's trained update, a matrix with one row for each
honest update, and a seeded generator. If `attack.scale` is set, it also receives `scale`.
"""
OMNISCIENT_ATTACKS = ("alie", "ipm")
"""These attacks are undefined without the honest subnodes' updates."""


@attacks
def label_flip(update: Vector, honest_updates: Vector, rng: np.random.Generator) -> Vector:
    """Return `update`, which the attacker's learner has trained on flipped labels."""
    return update


@attacks
def sign_flip(update: Vector, honest_updates: Vector, rng: np.random.Generator, scale: float = 1.0) -> Vector:
    """Return the mean honest update, negated and multiplied by `scale`."""
    return np.asarray(-scale * honest_updates.mean(axis=0))


@attacks
def gaussian(update: Vector, honest_updates: Vector, rng: np.random.Generator, scale: float = 1.0) -> Vector:
    """Return normal noise with mean 0 and the standard deviation `scale`."""
    return scale * rng.standard_normal(len(update))


@attacks
def alie(update: Vector, honest_updates: Vector, rng: np.random.Generator, scale: float = 1.5) -> Vector:
    """Return the honest mean plus `scale` standard deviations (Baruch et al., "A Little Is Enough", NeurIPS 2019)."""
    deviation = honest_updates.std(axis=0, ddof=1) if len(honest_updates) > 1 else 0
    return np.asarray(honest_updates.mean(axis=0) + scale * deviation)


@attacks
def ipm(update: Vector, honest_updates: Vector, rng: np.random.Generator, scale: float = 2.0) -> Vector:
    """Return `sign_flip` with a larger default `scale`: inner product manipulation (Xie et al., UAI 2019)."""
    return sign_flip(update, honest_updates, rng, scale)
