"""Subnodes in buildings: their floor, and the outdoor-to-indoor penetration loss of 3GPP TR 38.901, 7.4.3.1."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.keyed_random import Floats, Keys, draw_normal, draw_uniform

MAX_DEPTH_M, LOSS_DB_PER_M, FLOOR_HEIGHT_M = 25.0, 0.5, 3.0
LOW_LOSS_DEVIATION_DB, HIGH_LOSS_DEVIATION_DB = 4.4, 6.5
SHADOWING_DB, SHADOWING_DISTANCE_M = 7.0, 7.0


class Placement(NamedTuple):
    """Each subnode's position in its building, as columns. The numbers are 0 outdoors."""

    is_indoor: NDArray[np.bool_]
    floor_height_m: Floats
    depth_m: Floats
    loss_db: Floats


OUTDOORS = Placement(np.zeros((1, 1), bool), *np.zeros((3, 1, 1)))


def draw_placement(settings: Radio, keys: Keys) -> Placement:
    """Return the placement of the subnodes with `keys`, which does not change as they move."""
    if not settings.indoor_fraction:
        return OUTDOORS
    keys = keys[:, None]
    is_indoor = draw_uniform(keys, "indoor") < settings.indoor_fraction
    floor_count = 4 + np.floor(5 * draw_uniform(keys, "floor count"))
    floor_height_m = FLOOR_HEIGHT_M * np.floor(floor_count * draw_uniform(keys, "floor"))
    depth_m = MAX_DEPTH_M * np.minimum(draw_uniform(keys, "depth", 0), draw_uniform(keys, "depth", 1))
    low_db, high_db = compute_wall_losses_db(settings.carrier_hz)
    deviation = draw_normal(keys, "penetration")
    wall_db = np.where(
        draw_uniform(keys, "building") < settings.high_loss_fraction,
        high_db + HIGH_LOSS_DEVIATION_DB * deviation,
        low_db + LOW_LOSS_DEVIATION_DB * deviation,
    )
    loss_db = np.maximum(wall_db + LOSS_DB_PER_M * depth_m, 0)
    return Placement(is_indoor, floor_height_m * is_indoor, depth_m * is_indoor, loss_db * is_indoor)


def compute_mean_loss_db(settings: Radio) -> float:
    """Return the mean penetration loss in dB over indoor and outdoor subnodes."""
    low_db, high_db = compute_wall_losses_db(settings.carrier_hz)
    wall_db = low_db + settings.high_loss_fraction * (high_db - low_db)
    return settings.indoor_fraction * (wall_db + LOSS_DB_PER_M * MAX_DEPTH_M / 3)


def compute_wall_losses_db(carrier_hz: float) -> tuple[float, float]:
    """Return the outer wall's loss at `carrier_hz` in the low-loss and high-loss models, as of Release 19."""
    carrier_ghz = carrier_hz / 1e9
    glass, coated_glass, concrete = (
        10 ** (-(constant_db + db_per_ghz * carrier_ghz) / 10)
        for constant_db, db_per_ghz in ((2, 0.2), (25.4, 0.11), (5, 4))
    )
    return 5 - 10 * math.log10(0.3 * glass + 0.7 * concrete), 5 - 10 * math.log10(0.7 * coated_glass + 0.3 * concrete)
