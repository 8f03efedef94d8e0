"""Straight-line mobility with reflection at the edge of a disc."""

import numpy as np

from cellfed_core.radio.geometry import Points
from cellfed_core.radio.keyed_random import Floats, Keys
from cellfed_core.radio.mobility.constant_speed import ConstantSpeedMobility


class WithinCellMobility(ConstantSpeedMobility):
    """Linear motion in which the reflecting disc is the home cell."""

    def compute_positions(self, keys: Keys, elapsed_s: float) -> Points:
        site, offset, rotation = self._draw_initial_state(keys)
        return site + _trace_reflected_path(offset, rotation, self.layout.radius_m, self.speed_m_per_s * elapsed_s)


class StraightMobility(ConstantSpeedMobility):
    """Linear motion in the smallest disc around the sites' centroid that contains every cell."""

    def compute_positions(self, keys: Keys, elapsed_s: float) -> Points:
        layout, (site, offset, rotation) = self.layout, self._draw_initial_state(keys)
        start = (site - layout.centroid) * np.exp(-1j * rotation) + offset
        radius_m = np.abs(layout.sites - layout.centroid).max() + layout.radius_m
        return layout.centroid + _trace_reflected_path(start, rotation, radius_m, self.speed_m_per_s * elapsed_s)


def _trace_reflected_path(start: Points, rotation: Floats, radius_m: float, travelled_m: float) -> Points:
    """Return the position after `travelled_m` from `start` along +y in a disc around 0, rotated by `rotation`.

    Each chord is the previous one rotated by a fixed angle, so no history is needed and a uniform distribution over the
    disc is preserved.
    """
    half_chord_m = np.sqrt(radius_m**2 - start.real**2)
    reflections, along_m = np.divmod(start.imag + half_chord_m + travelled_m, 2 * half_chord_m)
    rotation = rotation + 2 * reflections * np.arctan2(half_chord_m, start.real)
    points: Points = (start.real + 1j * (along_m - half_chord_m)) * np.exp(1j * rotation)
    return points
