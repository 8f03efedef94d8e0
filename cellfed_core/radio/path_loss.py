"""Path loss, line-of-sight probability and shadowing from 3GPP TR 38.901, tables 7.4.1-1, 7.4.2-1 and 7.5-6.

Antenna heights are the report's defaults, plus the height of a subnode's floor. The clutter height is always 1 m.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cellfed_core.radio.keyed_random import Floats

SPEED_OF_LIGHT_M_PER_S = 299_792_458.0
CLUTTER_HEIGHT_M = 1.0


@dataclass(frozen=True)
class PathLossFormula:
    """A loss in dB of `constant + per_distance log10(d_3D / 1 m) + per_frequency log10(f / 1 GHz)`."""

    constant: float
    per_distance: float
    per_frequency: float

    def compute_loss_db(self, log_distance: Floats, carrier_hz: float) -> Floats:
        """Return the loss at `log_distance` = log10(d_3D / 1 m) and `carrier_hz`."""
        return self.constant + self.per_frequency * float(np.log10(carrier_hz / 1e9)) + self.per_distance * log_distance


@dataclass(frozen=True)
class Environment:
    """The propagation parameters of one TR 38.901 scenario."""

    site_height_m: float
    subnode_height_m: float
    min_distance_m: float
    default_radius_m: float
    los: PathLossFormula
    nlos: PathLossFormula
    has_breakpoint: bool
    los_probability: Callable[[Floats, Floats | float], Floats]
    """A function of the outdoor ground distance and the floor height."""
    los_shadowing_db: float
    nlos_shadowing_db: float
    los_shadowing_distance_m: float
    nlos_shadowing_distance_m: float
    los_distance_m: float
    nlos_height_gain_db_per_m: float

    def compute_path_loss_db(
        self,
        distance_m: Floats,
        line_of_sight: NDArray[np.bool_],
        carrier_hz: float,
        floor_height_m: Floats | float = 0.0,
    ) -> Floats:
        """Return the path loss at `carrier_hz` for the ground distance `distance_m`, clamped to `min_distance_m`."""
        subnode_height_m = self.subnode_height_m + floor_height_m
        height_difference_m = self.site_height_m - subnode_height_m
        log_distance = np.log10(np.maximum(distance_m, self.min_distance_m) ** 2 + height_difference_m**2) / 2
        los_db = self.los.compute_loss_db(log_distance, carrier_hz)
        if self.has_breakpoint:
            # TR 38.901's PL2 equals PL1 up to the breakpoint distance, then increases by 40 dB per decade.
            height_product = (self.site_height_m - CLUTTER_HEIGHT_M) * (subnode_height_m - CLUTTER_HEIGHT_M)
            breakpoint_m = 4 * height_product * carrier_hz / SPEED_OF_LIGHT_M_PER_S
            log_breakpoint = np.log10(np.hypot(breakpoint_m, height_difference_m))
            los_db += (40 - self.los.per_distance) * np.maximum(log_distance - log_breakpoint, 0)
        nlos_db = self.nlos.compute_loss_db(log_distance, carrier_hz) - self.nlos_height_gain_db_per_m * floor_height_m
        return np.where(line_of_sight, los_db, np.maximum(los_db, nlos_db))


def _compute_urban_los_probability(distance_m: Floats, decay_m: float) -> Floats:
    near_probability = 18 / np.maximum(distance_m, 18)
    return near_probability + np.exp(-distance_m / decay_m) * (1 - near_probability)


def _compute_macro_los_probability(distance_m: Floats, floor_height_m: Floats | float = 0.0) -> Floats:
    probability = _compute_urban_los_probability(distance_m, decay_m=63)
    height_factor = (np.maximum(floor_height_m + 1.5 - 13, 0) / 10) ** 1.5
    if height_factor.any():
        probability *= 1 + height_factor * 1.25 * (distance_m / 100) ** 3 * np.exp(-distance_m / 150)
    return probability


def _compute_micro_los_probability(distance_m: Floats, _floor_height_m: Floats | float = 0.0) -> Floats:
    return _compute_urban_los_probability(distance_m, decay_m=36)


def _compute_office_los_probability(distance_m: Floats, _floor_height_m: Floats | float = 0.0) -> Floats:
    near_probability = np.exp(-np.maximum(distance_m - 5, 0) / 70.8)
    return np.where(distance_m <= 49, near_probability, 0.54 * np.exp(-(distance_m - 49) / 211.7))


ENVIRONMENTS = {
    "uma": Environment(
        site_height_m=25,
        subnode_height_m=1.5,
        min_distance_m=10,
        default_radius_m=500,
        los=PathLossFormula(28.0, 22, 20),
        nlos=PathLossFormula(13.54, 39.08, 20),
        has_breakpoint=True,
        los_probability=_compute_macro_los_probability,
        los_shadowing_db=4,
        nlos_shadowing_db=6,
        los_shadowing_distance_m=37,
        nlos_shadowing_distance_m=50,
        nlos_height_gain_db_per_m=0.6,
        los_distance_m=50,
    ),
    "umi": Environment(
        site_height_m=10,
        subnode_height_m=1.5,
        min_distance_m=10,
        default_radius_m=250,
        los=PathLossFormula(32.4, 21, 20),
        nlos=PathLossFormula(22.4, 35.3, 21.3),
        has_breakpoint=True,
        los_probability=_compute_micro_los_probability,
        los_shadowing_db=4,
        nlos_shadowing_db=7.82,
        los_shadowing_distance_m=10,
        nlos_shadowing_distance_m=13,
        nlos_height_gain_db_per_m=0.3,
        los_distance_m=50,
    ),
    "inh": Environment(
        site_height_m=3,
        subnode_height_m=1,
        min_distance_m=0,
        default_radius_m=50,
        los=PathLossFormula(32.4, 17.3, 20),
        nlos=PathLossFormula(17.3, 38.3, 24.9),
        has_breakpoint=False,
        los_probability=_compute_office_los_probability,
        los_shadowing_db=3,
        nlos_shadowing_db=8.03,
        los_shadowing_distance_m=10,
        nlos_shadowing_distance_m=6,
        nlos_height_gain_db_per_m=0,
        los_distance_m=10,
    ),
}
