"""The random waypoint model without pauses: straight legs between random points in random cells."""

from dataclasses import dataclass, field

import numpy as np

from cellfed_core.radio.geometry import Points
from cellfed_core.radio.keyed_random import Ints, Keys, draw_uniform
from cellfed_core.radio.mobility.constant_speed import ConstantSpeedMobility

# Leg lengths are integer multiples of this, so that seeking forwards and backwards accumulates no rounding error.
STEP_M = 1e-6


@dataclass
class RandomWaypoints(ConstantSpeedMobility):
    """Mobility along straight legs between random waypoints."""

    _last_legs: dict[int, tuple[int, int]] = field(default_factory=dict)
    """Per key, the last queried leg index and the step count before it. The next search starts there."""

    def compute_positions(self, keys: Keys, elapsed_s: float) -> Points:
        steps, key_list = round(self.speed_m_per_s * elapsed_s / STEP_M), keys.tolist()
        last_legs = [self._last_legs.get(key, (0, 0)) for key in key_list]
        legs, previous_steps = np.array(last_legs, np.int64).reshape(-1, 2).T
        while len(rewind_rows := np.flatnonzero(previous_steps > steps)):
            legs[rewind_rows] -= 1
            previous_steps[rewind_rows] -= self._compute_legs(keys[rewind_rows], legs[rewind_rows])[2]
        start, end, length = self._compute_legs(keys, legs)
        while len(advance_rows := np.flatnonzero(previous_steps + length <= steps)):
            legs[advance_rows] += 1
            previous_steps[advance_rows] += length[advance_rows]
            start[advance_rows], end[advance_rows], length[advance_rows] = self._compute_legs(
                keys[advance_rows], legs[advance_rows]
            )
        self._last_legs.update(zip(key_list, zip(legs.tolist(), previous_steps.tolist(), strict=True), strict=True))
        return start + (end - start) * ((steps - previous_steps) / length)

    def _compute_legs(self, keys: Keys, indices: Ints) -> tuple[Points, Points, Ints]:
        start, end = self._draw_waypoints(keys, indices), self._draw_waypoints(keys, indices + 1)
        return start, end, 1 + (np.abs(end - start) / STEP_M).astype(np.int64)

    def _draw_waypoints(self, keys: Keys, indices: Ints) -> Points:
        """Return the waypoints at `indices`. Index 0 is the initial position; later ones have the same distribution."""
        derived_keys = (draw_uniform(keys, "waypoint", indices) * 2.0**63).astype(np.uint64)
        site, offset, rotation = self._draw_initial_state(np.where(indices == 0, keys, derived_keys))
        points: Points = site + offset * np.exp(1j * rotation)
        return points
