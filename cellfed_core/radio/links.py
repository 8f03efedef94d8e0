"""Links from geometry: gains, transmit power and interference."""

from collections.abc import Collection

import numpy as np

from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.geometry import NO_SITE, Points
from cellfed_core.radio.keyed_random import Floats, Ints, Keys, draw_uniform
from cellfed_core.radio.mobility import Mobility
from cellfed_core.radio.propagation import Propagation
from cellfed_core.radio.rates import convert_to_watts

# Adding multiples of this to a subnode's key gives the keys of its resource blocks.
KEY_STRIDE = np.uint64(0x9E3779B97F4A7C15)

# The bandwidth to which `p0_dbm` refers: a physical resource block at a subcarrier spacing of 15 kHz.
P0_BANDWIDTH_HZ = 180e3


class Links:
    """Models the links between sites and subnodes. Methods take subnode `keys` and their serving `cells`."""

    def __init__(
        self, settings: Radio, mobility: Mobility, propagation: Propagation, cell_centres: Points, uplink_hz: float
    ) -> None:
        self.settings, self.mobility, self.propagation = settings, mobility, propagation
        self.nearby_sites = self._all_nearby_sites = mobility.layout.compute_nearby_cells()
        self.max_subnode_power_w = convert_to_watts(settings.subnode_power_dbm)
        self._base_power_w = convert_to_watts(settings.p0_dbm) * uplink_hz / P0_BANDWIDTH_HZ
        self._typical_interference_w = self._compute_typical_interference_w(cell_centres)
        self._initial_cells: dict[int, int] = {}

    def set_active_cells(self, cells: Collection[int]) -> None:
        """Count only `cells` as adjacent, so that the others cause no uplink or downlink interference."""
        self.nearby_sites = self._all_nearby_sites.copy()
        adjacent_sites = self.nearby_sites[:, 1:]
        adjacent_sites[~np.isin(adjacent_sites, list(cells))] = NO_SITE

    def find_initial_cells(self, keys: Keys) -> Ints:
        """Return the strongest of the cells around each subnode's home cell, at the start of the run."""
        if self.settings.cells == 1:
            return np.zeros(len(keys), np.int64)
        key_list = keys.tolist()
        if len(new_keys := np.array([key for key in key_list if key not in self._initial_cells], np.uint64)):
            nearby = self._all_nearby_sites[self.mobility.compute_home_cells(new_keys)]
            loss_db = np.where(nearby == NO_SITE, np.inf, self.compute_loss_db(new_keys, nearby, 0.0))
            best_cells = nearby[np.arange(len(nearby)), loss_db.argmin(axis=1)]
            self._initial_cells.update(zip(new_keys.tolist(), best_cells.tolist(), strict=True))
        return np.fromiter(map(self._initial_cells.__getitem__, key_list), np.int64, len(key_list))

    def compute_loss_db(self, keys: Keys, sites: Ints, elapsed_s: float) -> Floats:
        """Return the coupling loss in dB at `elapsed_s`. `sites` has one index row per key, or one for all."""
        return self.propagation.compute_loss_db(keys, self.mobility.compute_positions(keys, elapsed_s), sites)

    def compute_gains(self, keys: Keys, cells: Ints, elapsed_s: float) -> Floats:
        """Return pre-fading power gains at `elapsed_s`, one row per key: serving site in `cells`, adjacent sites."""
        sites = self.nearby_sites[cells]
        return np.where(sites == NO_SITE, 0, np.exp(self.compute_loss_db(keys, sites, elapsed_s) * (-np.log(10) / 10)))

    def draw_noise_rise(self, seed_key: int, cells: Ints, blocks: Ints, draw_index: int) -> Floats:
        """Return the factor by which other networks raise the noise on `blocks` at the sites of `cells`."""
        resources = (cells[:, None] + blocks * self.settings.cells).astype(np.uint64)
        fraction = draw_uniform(np.uint64(seed_key) + resources * KEY_STRIDE, "interference", draw_index)
        return np.asarray(10 ** (self.settings.block_interference_db * fraction / 10))

    def compute_transmit_power_w(self, gain: Floats) -> Floats:
        """Return the power for `gain` under 3GPP TS 38.213 7.1.1: min(P_max, P0 + 10 log10(2^mu M_RB) + alpha PL)."""
        settings = self.settings
        if not settings.power_control:
            return np.full(gain.shape, self.max_subnode_power_w)
        target_power_w = self._base_power_w * gain**-settings.path_loss_compensation
        return np.minimum(target_power_w, self.max_subnode_power_w)

    def estimate_interference_w(self, cells: Ints) -> Floats:
        """Estimate the uplink interference at `cells` before resource blocks are granted.

        Each adjacent cell contributes one typical subnode at its centre, with the transmit power of a subnode at the
        mean distance from its site.
        """
        return np.asarray((self._typical_interference_w * (self.nearby_sites[:, 1:] != NO_SITE)).sum(axis=1)[cells])

    def compute_granted_interference_w(self, cells: Ints, blocks: Ints, received_w: Floats) -> Floats:
        """Return the interference from adjacent cells on each subnode's entry in `blocks`, at its site in `cells`.

        `received_w` is each subnode's power at its nearby sites, in the column order of `compute_gains`.
        """
        sites = self.nearby_sites[cells]
        # One index per (site, block) pair. Padding entries get separate indices and have zero gain.
        resource_keys = blocks[:, None] * (self.settings.cells + 1) + sites
        resources, resource_indices = np.unique(resource_keys, return_inverse=True)
        resource_indices = resource_indices.reshape(sites.shape)
        interference_w = np.bincount(resource_indices[:, 1:].ravel(), received_w[:, 1:].ravel(), len(resources))
        return np.asarray(interference_w[resource_indices[:, 0]], dtype=np.float64)

    def compute_downlink_sinr(self, gains: Floats, thermal_w: float) -> Floats:
        """Return the downlink SINR for `gains` before fading. Every active adjacent site transmits continuously."""
        site_w = convert_to_watts(self.settings.central_power_dbm)
        return np.asarray(site_w * gains[:, 0] / (site_w * gains[:, 1:].sum(axis=1) + thermal_w))

    def _compute_typical_interference_w(self, cell_centres: Points) -> Floats:
        """Return the power that each cell receives from the centre of each adjacent one."""
        layout, cells, adjacent = self.mobility.layout, self._all_nearby_sites[:, :1], self._all_nearby_sites[:, 1:]
        mean_points = layout.sites + 2 / 3 * layout.radius_m * np.exp(1j * np.radians(layout.azimuths_deg))
        serving_loss_db = self.propagation.compute_typical_loss_db(mean_points, cells)[:, 0]
        receivers = np.broadcast_to(cells, adjacent.shape).reshape(-1, 1)
        loss_db = self.propagation.compute_typical_loss_db(cell_centres[adjacent.ravel()], receivers)
        transmit_w = self.compute_transmit_power_w(10 ** (-serving_loss_db / 10))
        return np.asarray(transmit_w[adjacent] * 10 ** (-loss_db.reshape(adjacent.shape) / 10))
