"""Base class of the built-in mobility models."""

from dataclasses import dataclass

import numpy as np

from cellfed_core.radio.geometry import Points, SiteLayout
from cellfed_core.radio.keyed_random import Floats, Ints, Keys, draw_uniform


@dataclass
class ConstantSpeedMobility:
    """Gives all subnodes the same speed, and a uniformly random initial position in a random cell."""

    layout: SiteLayout
    speed_m_per_s: float

    def compute_home_cells(self, keys: Keys) -> Ints:
        return (draw_uniform(keys, "cell") * len(self.layout.sites)).astype(np.int64)

    def compute_travelled_m(self, keys: Keys, elapsed_s: float) -> Floats:
        return np.array([self.speed_m_per_s * elapsed_s])

    def _draw_initial_state(self, keys: Keys) -> tuple[Points, Points, Floats]:
        """Return the home site, the offset from it in axes rotated so the heading is +y, and the rotation angle."""
        distance_m = self.layout.radius_m * np.sqrt(draw_uniform(keys, "range"))
        offset = distance_m * np.exp(2j * np.pi * draw_uniform(keys, "course"))
        return self.layout.sites[self.compute_home_cells(keys)], offset, 2 * np.pi * draw_uniform(keys, "bearing")
