"""The coupling loss of 3GPP TR 38.901: path loss, line of sight, shadowing, penetration and antenna gain."""

import numpy as np

from cellfed_core.common.seeds import derive_seed
from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.geometry import Points, SiteLayout
from cellfed_core.radio.keyed_random import Floats, Ints, Keys
from cellfed_core.radio.path_loss import ENVIRONMENTS
from cellfed_core.radio.propagation import buildings
from cellfed_core.radio.propagation.antenna import compute_antenna_gain_db
from cellfed_core.radio.propagation.random_field import RandomFields

NLOS, LOS, INDOOR = range(3)


class StatisticalPropagation:
    """Line of sight and shadowing are random fields around each site, which its sectors and all subnodes share."""

    def __init__(self, settings: Radio, layout: SiteLayout, seed: int) -> None:
        self._settings, self._layout = settings, layout
        self._environment = environment = ENVIRONMENTS[settings.environment]
        # One row per link state, and one column per cell.
        sites, states = (np.arange(settings.cells) // settings.sectors).tolist(), (NLOS, LOS, INDOOR)
        keys = np.array([[derive_seed(seed, "site", site, state) for site in sites] for state in states], np.uint64)
        distances_m = [
            environment.nlos_shadowing_distance_m,
            environment.los_shadowing_distance_m,
            buildings.SHADOWING_DISTANCE_M,
        ]
        self._deviations_db = np.array(
            [environment.nlos_shadowing_db, environment.los_shadowing_db, buildings.SHADOWING_DB]
        )
        self._shadowing = RandomFields(keys.ravel(), "shadowing", np.repeat(distances_m, settings.cells))
        self._line_of_sight = RandomFields(keys[LOS], "line of sight", environment.los_distance_m)

    def compute_loss_db(self, keys: Keys, points: Points, cells: Ints) -> Floats:
        settings, environment = self._settings, self._environment
        offsets, placement = self._layout.compute_offsets(points, cells), buildings.draw_placement(settings, keys)
        distance_m, floor_height_m = np.abs(offsets), placement.floor_height_m
        if settings.line_of_sight is None:
            probability = environment.los_probability(np.maximum(distance_m - placement.depth_m, 0), floor_height_m)
            is_los = self._line_of_sight.sample_uniform(cells, offsets) < probability
        else:
            is_los = np.full(distance_m.shape, settings.line_of_sight)
        loss_db = environment.compute_path_loss_db(distance_m, is_los, settings.carrier_hz, floor_height_m)
        if settings.shadowing:
            states = np.where(placement.is_indoor, INDOOR, is_los)
            shadowing = self._shadowing.sample_normal(states * settings.cells + cells, offsets)
            loss_db += self._deviations_db[states] * shadowing
        return loss_db + placement.loss_db - self._compute_antenna_gain_db(offsets, cells, floor_height_m)

    def compute_typical_loss_db(self, points: Points, cells: Ints) -> Floats:
        """Return the loss without a line of sight or shadowing, with the mean penetration loss."""
        settings, offsets = self._settings, self._layout.compute_offsets(points, cells)
        loss_db = self._environment.compute_path_loss_db(np.abs(offsets), np.array(False), settings.carrier_hz)
        return loss_db + buildings.compute_mean_loss_db(settings) - self._compute_antenna_gain_db(offsets, cells, 0.0)

    def _compute_antenna_gain_db(self, offsets: Points, cells: Ints, floor_height_m: Floats | float) -> Floats | float:
        settings, environment = self._settings, self._environment
        if settings.sectors == 1:
            return 0.0
        height_m = environment.site_height_m - environment.subnode_height_m - floor_height_m
        azimuth_deg = np.angle(offsets, deg=True) - self._layout.azimuths_deg[cells]
        depression_deg = np.degrees(np.arctan2(height_m, np.abs(offsets)))
        return compute_antenna_gain_db(azimuth_deg, depression_deg, settings.antenna_elements, settings.downtilt_deg)
