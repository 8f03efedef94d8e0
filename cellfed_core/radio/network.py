"""The nodes' interface to the emulated radio network: each subnode's cell, rates, compute speed and power."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cache, partial
from pathlib import Path
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from cellfed_core.common.seeds import derive_seed
from cellfed_core.config.schema.radio import REFERENCE_FLOPS_PER_SAMPLE, Radio
from cellfed_core.radio.fading import Fading
from cellfed_core.radio.geometry import Points, SiteLayout
from cellfed_core.radio.keyed_random import Floats, Ints, Keys, draw_uniform
from cellfed_core.radio.link_models import LINK_MODELS
from cellfed_core.radio.link_models.base import LinkQuality
from cellfed_core.radio.links import Links
from cellfed_core.radio.mobility import MOBILITY_MODELS, Mobility
from cellfed_core.radio.propagation.statistical import StatisticalPropagation
from cellfed_core.radio.rates import compute_failed_attempts, compute_noise_w
from cellfed_core.radio.uplinks import Uplinks

Value = TypeVar("Value", float, Floats)


class ChannelConditions(NamedTuple, Generic[Value]):
    """One round's conditions, as scalars for one subnode or arrays for several. `speed` is in samples per second."""

    uplink_bps: Value
    downlink_bps: Value
    speed: Value
    transmit_w: Value
    receive_w: Value
    compute_w: Value
    failed_tries: Value
    """The number of failed upload attempts before a success. Only a granted block has packet errors."""
    uplink_mcs: Value
    """This and the following fields are those of `LinkQuality`, except that -1 replaces NaN."""
    uplink_harq_retransmissions: Value
    downlink_mcs: Value
    downlink_harq_retransmissions: Value


class RadioNetwork:
    """The emulated network. Results depend only on the settings, seed and arguments, so resumed runs reproduce."""

    def __init__(self, settings: Radio, seed: int) -> None:
        self.settings = settings
        self.gain_map = gain_map = None
        if settings.gain_map is not None:
            from cellfed_core.radio.propagation.gain_map import GainMap  # Deferred, since importing SciPy is slow.

            self.gain_map = gain_map = GainMap(Path(settings.gain_map), settings.cells)
        self.layout = SiteLayout(settings, gain_map.sites, gain_map.radius_m) if gain_map else SiteLayout(settings)
        self.uplink_model = LINK_MODELS[settings.link_model](settings, "uplink")
        self.downlink_model = LINK_MODELS[settings.link_model](settings, "downlink")
        self._get_key = cache(partial(derive_seed, seed, "radio"))
        self._serving: Mapping[str, int] | None = None
        self._only_cell: int | None = None
        self._position_table = None
        if settings.position_table is not None:
            from cellfed_core.radio.mobility.position_table import PositionTable

            self._position_table = PositionTable(Path(settings.position_table), self.layout, self._get_key)
        self.mobility: Mobility = self._position_table or MOBILITY_MODELS[settings.mobility](
            self.layout, settings.mobility_m_per_s
        )
        propagation = gain_map or StatisticalPropagation(settings, self.layout, seed)
        cell_centres = (gain_map or self.layout).compute_cell_centres()
        self.links = Links(settings, self.mobility, propagation, cell_centres, self.uplink_model.bandwidth_hz)
        self.fading = Fading(settings, self.mobility)
        self.noise_w = compute_noise_w(settings.bandwidth_hz, settings.central_noise_figure_db)
        """The noise power at a site on one resource block."""
        self.downlink_noise_w = compute_noise_w(self.downlink_model.bandwidth_hz, settings.subnode_noise_figure_db)
        self.rate_table = None
        if settings.rate_table is not None:
            from cellfed_core.radio.rate_table import RateTable  # Deferred, since importing DuckDB is slow.

            self.rate_table = RateTable(Path(settings.rate_table), settings.cells)
        self.drive_test = None
        if settings.drive_test is not None:
            from cellfed_core.radio.drive_test import DriveTest

            self.drive_test = DriveTest(Path(settings.drive_test), seed)
        self._seed_key = derive_seed(seed, "other networks")

    def validate_subnodes(self, ids: Sequence[str], all_ids: Sequence[str] = ()) -> None:
        """Reject a subnode in `ids` whose table rows are missing or ambiguous, or whose drive-test log is unreadable.

        `all_ids` also includes the subnodes that may attach later.
        """
        if table := self.rate_table or self._position_table:
            table.id_column.validate(ids, all_ids)
        if self.drive_test:
            self.drive_test.get_levels(ids, 0.0)

    def bind_serving_cells(self, cells: Mapping[str, int]) -> Self:
        """Return a copy that looks up serving cells in the live mapping `cells`, by default the initial ones."""
        network = copy(self)
        network._serving = cells
        return network

    def restrict_to_cell(self, cell: int) -> Self:
        """Return one central node's view: `cell` serves every queried subnode, and other cells' grants are unknown."""
        network = copy(self)
        network._only_cell = cell
        return network

    def get_serving_cell(self, subnode_id: str) -> int:
        """Return the zero-based serving cell of `subnode_id`."""
        return int(self.get_serving_cells([subnode_id])[0])

    def get_serving_cells(self, ids: Sequence[str]) -> Ints:
        """Return the zero-based serving cell of each of `ids`."""
        if self._only_cell is not None:
            return np.full(len(ids), self._only_cell)
        if self.rate_table and "cell" in self.rate_table.columns:
            first_rows = self.rate_table.find_rows(ids, round_number=0)
            home_cells = self.rate_table.columns["cell"][first_rows].astype(np.int64)
        elif self.rate_table:
            home_cells = self.mobility.compute_home_cells(self.get_keys(ids))
        else:
            home_cells = self.links.find_initial_cells(self.get_keys(ids))
        if self._serving is None:
            return home_cells
        return np.fromiter(map(self._serving.get, ids, home_cells), np.int64, len(ids))

    def compute_positions(self, ids: Sequence[str], elapsed_s: float) -> Points:
        """Return the position in metres of each of `ids` at `elapsed_s`."""
        return self.mobility.compute_positions(self.get_keys(ids), elapsed_s)

    def compute_received_dbm(self, ids: Sequence[str], elapsed_s: float) -> Floats:
        """Return pre-fading downlink power at `elapsed_s`, with one row per id in `ids` and one column per site."""
        if self.drive_test:
            return np.asarray(self.settings.central_power_dbm + 10 * np.log10(self.compute_gains(ids, elapsed_s)))
        sites = np.arange(self.settings.cells)[None, :]
        return self.settings.central_power_dbm - self.links.compute_loss_db(self.get_keys(ids), sites, elapsed_s)

    @property
    def has_speed_in_samples(self) -> bool:
        """True if the compute speeds apply to any model, and False if to one of REFERENCE_FLOPS_PER_SAMPLE."""
        return bool(self.settings.samples_per_s or (self.rate_table and "samples_per_s" in self.rate_table.columns))

    def get_compute_speed(self, subnode_id: str) -> float:
        """Return the compute speed of `subnode_id` in training samples per second."""
        return float(self._compute_speeds([subnode_id], self.get_keys([subnode_id]))[0])

    def compute_channels(
        self,
        ids: Sequence[str],
        round_number: int,
        elapsed_s: float,
        blocks: Mapping[str, int] | None = None,
        powers_w: Mapping[str, float] | None = None,
        lost_rounds: int = 0,
    ) -> ChannelConditions[Floats]:
        """Return the conditions of `ids` in `round_number`, at emulated time `elapsed_s`.

        `blocks` contains every grant of the round; a subnode without one gets the estimate that selection uses.
        `powers_w` contains the powers that a policy chose. Each of `lost_rounds` has consumed one fading draw.
        """
        settings, keys, draw_index = self.settings, self.get_keys(ids), round_number + lost_rounds
        blocks, powers_w = blocks or {}, powers_w or {}
        block_indices = np.array([blocks.get(subnode_id, 0) for subnode_id in ids], np.int64)[:, None]
        interference_w = self._compute_interference_w(ids, elapsed_s, blocks, powers_w)
        uplinks = self._build_uplinks(ids, round_number, elapsed_s, draw_index, block_indices, interference_w)
        transmit_w = np.fromiter(map(powers_w.get, ids, uplinks.transmit_w), np.float64, len(ids))
        uplink, failures = uplinks.compute_quality(transmit_w), np.zeros(len(ids))
        if settings.packet_errors:
            is_granted = np.array([subnode_id in blocks for subnode_id in ids], bool)
            failed_attempts = compute_failed_attempts(uplink.error_rate[:, 0], draw_uniform(keys, "errors", draw_index))
            failures = np.where(is_granted, failed_attempts, 0)
        downlink = self._compute_downlink_quality(ids, round_number, elapsed_s, draw_index)
        return ChannelConditions(
            uplink.rate_bps[:, 0],
            downlink.rate_bps,
            speed=self._compute_speeds(ids, keys),
            transmit_w=transmit_w,
            receive_w=np.full(len(ids), settings.receive_power_w * self.downlink_model.duty_cycle),
            compute_w=np.full(len(ids), settings.compute_power_w),
            failed_tries=failures,
            uplink_mcs=np.fmax(uplink.mcs[:, 0], -1),
            uplink_harq_retransmissions=uplink.harq_retransmissions[:, 0],
            downlink_mcs=np.fmax(downlink.mcs, -1),
            downlink_harq_retransmissions=downlink.harq_retransmissions,
        )

    def estimate_uplinks(
        self, ids: Sequence[str], round_number: int, elapsed_s: float, blocks: Sequence[int], lost_rounds: int = 0
    ) -> Uplinks:
        """Return the expected uplinks of `ids` on each of `blocks` in `round_number`, before any block is granted."""
        block_indices = np.array([blocks if self.settings.has_selective_blocks else [0]], np.int64)
        interference_w = self._compute_interference_w(ids, elapsed_s, {}, {})
        draw_index = round_number + lost_rounds
        age_s = min(self.settings.estimate_age_s, elapsed_s)
        return self._build_uplinks(ids, round_number, elapsed_s, draw_index, block_indices, interference_w, age_s)

    def is_in_outage(self, conditions: ChannelConditions[float]) -> bool:
        """Return whether either direction of a link with `conditions` is too weak to be scheduled."""
        return not self.rate_table and (
            conditions.uplink_bps < self.uplink_model.outage_bps
            or conditions.downlink_bps < self.downlink_model.outage_bps
        )

    def compute_gains(self, ids: Sequence[str], elapsed_s: float) -> Floats:
        """Return pre-fading power gains at `elapsed_s`, one row per id in `ids`: serving site, then adjacent sites."""
        if self.drive_test:
            rsrp_dbm, _ = self.drive_test.get_levels(ids, elapsed_s)
            return 10 ** ((rsrp_dbm[:, None] - self.settings.reference_power_dbm) / 10)
        return self.links.compute_gains(self.get_keys(ids), self.get_serving_cells(ids), elapsed_s)

    def get_keys(self, ids: Sequence[str]) -> Keys:
        """Return the random keys that identify `ids` in the link and mobility models."""
        if self._position_table:
            self._position_table.register_tracks(ids)
        return np.fromiter(map(self._get_key, ids), np.uint64, len(ids))

    def _compute_speeds(self, ids: Sequence[str], keys: Keys) -> Floats:
        if self.rate_table and "samples_per_s" in self.rate_table.columns:
            return self.rate_table.columns["samples_per_s"][self.rate_table.find_rows(ids, round_number=0)]
        median_speed = self.settings.samples_per_s or self.settings.flops_per_s / REFERENCE_FLOPS_PER_SAMPLE
        return median_speed * self.settings.speed_spread ** (draw_uniform(keys, "speed") - 0.5)

    def _build_uplinks(
        self,
        ids: Sequence[str],
        round_number: int,
        elapsed_s: float,
        draw_index: int,
        blocks: Ints,
        interference_w: Floats,
        fading_age_s: float = 0.0,
    ) -> Uplinks:
        settings, links, keys, model = self.settings, self.links, self.get_keys(ids), self.uplink_model
        if self.rate_table:
            unknown = np.full((len(ids), 1), np.nan)
            measured_bps = self.rate_table.columns["uplink_bps"][self.rate_table.find_rows(ids, round_number)]
            max_power_w = np.full(len(ids), links.max_subnode_power_w)
            return Uplinks(settings, model, unknown, unknown, unknown, unknown, max_power_w, measured_bps[:, None])
        mean_gain = self.compute_gains(ids, elapsed_s)[:, :1]
        floor_w = np.array([[self.noise_w * (model.bandwidth_hz / settings.bandwidth_hz)]])
        if settings.has_selective_blocks:
            floor_w = floor_w * links.draw_noise_rise(self._seed_key, self.get_serving_cells(ids), blocks, draw_index)

        def compute_faded_gain(age_s: float) -> Floats:
            time_s = elapsed_s - age_s
            if settings.has_selective_blocks:
                return mean_gain * self.fading.compute_power_gains(keys, "block", draw_index, time_s, blocks)
            return mean_gain * self.fading.compute_power_gains(keys, "uplink", draw_index, time_s)[:, None]

        gain, estimate_age_s = compute_faded_gain(fading_age_s), min(settings.estimate_age_s, elapsed_s)
        is_stale = model.uses_estimates and estimate_age_s != fading_age_s
        estimated_gain = compute_faded_gain(estimate_age_s) if is_stale else gain
        transmit_w = links.compute_transmit_power_w(mean_gain[:, 0])
        return Uplinks(settings, model, gain, mean_gain, estimated_gain, interference_w[:, None] + floor_w, transmit_w)

    def _compute_downlink_quality(
        self, ids: Sequence[str], round_number: int, elapsed_s: float, draw_index: int
    ) -> LinkQuality:
        model, keys = self.downlink_model, self.get_keys(ids)
        if self.rate_table:
            unknown = np.full(len(ids), np.nan)
            measured_bps = self.rate_table.columns["downlink_bps"][self.rate_table.find_rows(ids, round_number)]
            return model.compute_quality(unknown, unknown, unknown)._replace(rate_bps=measured_bps)
        mean_sinr = self.links.compute_downlink_sinr(self.compute_gains(ids, elapsed_s), self.downlink_noise_w)
        if self.drive_test:
            _, sinr_db = self.drive_test.get_levels(ids, elapsed_s)
            mean_sinr = np.where(np.isnan(sinr_db), mean_sinr, 10 ** (sinr_db / 10))
        sinr = estimated_sinr = mean_sinr * self.fading.compute_power_gains(keys, "downlink", draw_index, elapsed_s)
        if model.uses_estimates:
            estimated_s = max(elapsed_s - self.settings.estimate_age_s, 0)
            estimated_sinr = mean_sinr * self.fading.compute_power_gains(keys, "downlink", draw_index, estimated_s)
        return model.compute_quality(sinr, mean_sinr, estimated_sinr)

    def _compute_interference_w(
        self, ids: Sequence[str], elapsed_s: float, blocks: Mapping[str, int], powers_w: Mapping[str, float]
    ) -> Floats:
        if self.settings.cells == 1 or self.rate_table:
            return np.zeros(len(ids))
        expected_w = self.links.estimate_interference_w(self.get_serving_cells(ids))
        if not blocks or self._only_cell is not None:
            return expected_w
        granted = sorted(blocks)  # A sum of floats depends on its order.
        block_indices = np.array([blocks[subnode_id] for subnode_id in granted])
        gains = self.compute_gains(granted, elapsed_s)
        sent_w = np.fromiter(map(powers_w.get, granted, self.links.compute_transmit_power_w(gains[:, 0])), np.float64)
        granted_interference_w = self.links.compute_granted_interference_w(
            self.get_serving_cells(granted), block_indices, sent_w[:, None] * gains
        )
        interference_by_id = dict(zip(granted, granted_interference_w, strict=True))
        return np.fromiter(map(interference_by_id.get, ids, expected_w), np.float64, len(ids))
