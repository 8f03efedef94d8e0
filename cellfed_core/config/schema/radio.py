"""The [radio] and [selection] sections."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from cellfed_core.config.schema.radio_presets import RADIO_PRESETS
from cellfed_core.config.schema.section import Section

# The maximum number of resource blocks on an NR carrier.
MAX_SELECTIVE_BLOCKS = 275
# Converts `flops_per_s` to samples per second where no model is known, as for groups by capability.
REFERENCE_FLOPS_PER_SAMPLE = 100_000


class Radio(Section):
    """The emulated cell. Without this section nothing is delayed."""

    preset: Literal["uma_calibration", "umi_calibration"] | None = None
    """[A calibration layout of TR 38.901](radio.md#sectors-and-buildings), which changes other settings' defaults."""
    resource_blocks: int | None = Field(default=None, ge=1)
    """The number of subnodes that can upload in one round; unlimited by default."""
    cells: int = Field(default=1, ge=1, le=1000)
    """The number of cells. Each sector is one."""
    sectors: Literal[1, 3] = 1
    """The cells per site: one with an isotropic antenna, or three with TR 38.901's antenna pattern."""
    antenna_elements: int = Field(default=10, ge=1, le=256)
    """The number of elements in a sector's vertical antenna array."""
    downtilt_deg: float = Field(default=12.0, ge=-90, le=90)
    """The electrical tilt of a sector's antenna below the horizon."""
    wrap_around: bool = False
    """Repeats a grid of 7 or 19 sites over the plane, so that no cell is at its edge and all cells interfere."""
    indoor_fraction: float = Field(default=0.0, ge=0, le=1)
    """The probability that a subnode of `uma` or `umi` is in a building."""
    high_loss_fraction: float = Field(default=0.5, ge=0, le=1)
    """The fraction of buildings with TR 38.901's high penetration loss; the others have the low one."""
    broadcast_loss: float = Field(default=0.0, ge=0, le=1)
    """The probability that a subnode misses a broadcast or multicast and needs a repair."""
    time_scale: float = Field(default=0.03, ge=0)
    """Real seconds that pass per emulated second in `run` and under compose."""
    rate_table: str | None = None
    """A CSV file of measured rates, which replaces geometry, path loss, fading and interference."""
    drive_test: str | None = None
    """A [drive-test log](radio.md#drive-tests), or a directory of logs, replacing geometry and path loss."""
    gain_map: str | None = None
    """An [.npz file of each cell's gain on a grid](radio.md#gain-maps), which replaces path loss and antennas."""
    reference_power_dbm: float = Field(default=18.0, ge=-60, le=90)
    """The power of the reference signal whose RSRP the drive test logged, on one resource element."""
    environment: Literal["uma", "umi", "inh"] = "uma"
    """The TR 38.901 scenario: urban macro, urban micro (street canyon) or indoor hotspot (open office)."""
    radius_m: float | None = Field(default=None, ge=1, le=5000)
    """A subnode's maximum distance from its site; by default 500 in `uma`, 250 in `umi` and 50 in `inh`."""
    mobility_m_per_s: float = Field(default=0.0, ge=0, le=500)
    """The speed of the subnodes."""
    mobility: Literal["within_cell", "straight", "waypoints"] = "within_cell"
    """[The mobility model](radio.md#mobility): straight within the home cell or over all cells, or by random waypoints.

    With several central nodes the default is `straight`.
    """
    position_table: str | None = None
    """A [table of positions by time](radio.md#mobility), which replaces `mobility` and `mobility_m_per_s`."""
    a3_offset_db: float = Field(default=2.0, ge=-15, le=15)
    """The margin by which a neighbour must exceed the serving cell to [be reported](radio.md#cell-changes)."""
    hysteresis_db: float = Field(default=1.0, ge=0, le=15)
    """An additional margin that the neighbour cell must exceed."""
    time_to_trigger_s: float = Field(default=0.16, ge=0, le=5.12)
    """The time for which the neighbour cell must exceed both margins."""
    carrier_hz: float = Field(default=3.5e9, ge=0.5e9, le=100e9)
    """The carrier frequency, within the range that TR 38.901 covers."""
    bandwidth_hz: float = Field(default=1e6, ge=1, le=1e11)
    """The width of one resource block."""
    downlink_bandwidth_hz: float | None = Field(default=None, ge=1, le=1e11)
    """The width of a downlink transmission; `bandwidth_hz` by default."""
    link_model: Literal["shannon", "nr"] = "shannon"
    """Converts an SINR to a rate: Shannon's capacity, or [NR's link layer](radio.md#the-nr-link-model)."""
    numerology: int = Field(default=0, ge=0, le=6)
    """`nr`: the subcarrier spacing is 15 kHz x 2 to this power, and a slot is 1 ms divided by the same."""
    mcs_table: Literal[1, 2, 3] = 2
    """`nr`: the MCS table of TS 38.214: up to 64-QAM, up to 256-QAM, or low spectral efficiency."""
    bler_target: float = Field(default=0.1, ge=1e-6, le=0.5)
    """`nr`: link adaptation's limit on the error rate of a transport block's first transmission."""
    overhead_elements: int = Field(default=0, ge=0, le=72)
    """`nr`: the resource elements per PRB and slot lost to other signals than DM-RS and PDCCH (xOverhead)."""
    tdd_pattern: str | None = None
    """`nr`: the downlink, special and uplink slots, such as `DDDSU`; by default the spectrum is paired."""
    subnode_power_dbm: float = Field(default=23.0, ge=-60, le=90)
    """A subnode's maximum transmit power, which it uses unless power control or the policy lowers it."""
    power_control: bool = False
    """Open-loop power control: `p0_dbm` + `path_loss_compensation` x path loss, on each 180 kHz of a block."""
    p0_dbm: float = Field(default=-80.0, ge=-200, le=30)
    """The base power of power control, per 180 kHz."""
    path_loss_compensation: float = Field(default=0.8, ge=0, le=1)
    """The fraction of the path loss, in dB, that power control compensates."""
    central_power_dbm: float = Field(default=33.0, ge=-60, le=90)
    """A site's transmit power on one downlink transmission."""
    subnode_noise_figure_db: float = Field(default=9.0, ge=0, le=100)
    """The noise figure of a subnode's receiver."""
    central_noise_figure_db: float = Field(default=5.0, ge=0, le=100)
    """The noise figure of a site's receiver."""
    line_of_sight: bool | None = None
    """Forces every link to be LOS or NLOS; by default each link is LOS with TR 38.901's probability."""
    shadowing: bool = True
    """Log-normal shadowing, which changes only as a subnode moves."""
    fading: bool = True
    """Small-scale fading, independent per direction."""
    fading_model: str = "rayleigh"
    """The [fading model](radio.md#fading): `rayleigh`, `rician`, `jakes` or custom."""
    rician_k_db: float = Field(default=9.0, ge=-100, le=100)
    """`rician`: the ratio of the direct path's power to the scattered power."""
    estimate_age_s: float = Field(default=0.005, ge=0, le=1e6)
    """The age of the fading that a policy sees. It has no effect on a model that is resampled per round."""
    fading_branches: int = Field(default=2, ge=1, le=64)
    """The number of independent fades that a transmission averages, over antennas or frequency."""
    selective_blocks: bool | None = None
    """Each resource block has independent fading and interference; by default only with `packet_errors`."""
    block_interference_db: float = Field(default=10.0, ge=0, le=100)
    """On selective blocks, the maximum noise rise from other networks, sampled per cell, block and round."""
    packet_errors: bool = False
    """Uploads [can be lost](radio.md#packet-errors), at a rate that depends on the SINR."""
    waterfall_db: float = Field(default=0.023, ge=-100, le=100)
    """The mean SINR at which 63% of upload attempts fail."""
    retransmissions: int = Field(default=2, ge=0, le=100)
    """The maximum number of retransmissions of an upload or, under `nr`, of a transport block by HARQ."""
    min_bps_per_hz: float = Field(default=0.2344, ge=1e-6)
    """The efficiency of the lowest scheme, by default NR's. A link with under 1/16 of it is in outage."""
    max_bps_per_hz: float = Field(default=7.4063, gt=0)
    """The maximum spectral efficiency; by default NR's highest scheme with 256-QAM."""
    flops_per_s: float = Field(default=1e8, ge=100, le=1e18)
    """The median [computing speed](radio.md#computing-time), in floating-point operations per second."""
    samples_per_s: float | None = Field(default=None, ge=1e-3, le=1e12)
    """Replaces `flops_per_s`: the median speed in samples per second of plain training steps, for any model."""
    speed_spread: float = Field(default=20.0, ge=1, le=1e6)
    """The ratio of the maximum to the minimum computing speed; 1 gives all subnodes the same speed."""
    receive_power_w: float = Field(default=0.1, ge=0)
    """A subnode's power consumption while it receives."""
    compute_power_w: float = Field(default=2.0, ge=0)
    """A subnode's power consumption while it trains."""
    battery_j: float | None = Field(default=None, gt=0)
    """Each subnode's battery capacity. A subnode with too little energy left for a round is not selected."""

    @property
    def has_selective_blocks(self) -> bool:
        is_requested = self.packet_errors if self.selective_blocks is None else self.selective_blocks
        return is_requested and self.resource_blocks is not None

    @property
    def has_roaming(self) -> bool:
        """Whether subnodes can leave their initial cells."""
        is_moving = self.mobility_m_per_s > 0 or self.position_table is not None
        return self.cells > 1 and not self.rate_table and is_moving

    @property
    def prb_width_hz(self) -> float:
        return 180e3 * (1 << self.numerology)

    def get_bandwidth_hz(self, direction: str) -> float:
        """Return the width of a transmission in `direction`, "uplink" or "downlink"."""
        return (direction == "downlink" and self.downlink_bandwidth_hz) or self.bandwidth_hz

    def count_prbs(self, direction: str) -> int:
        """Return the number of NR physical resource blocks that fit in a transmission in `direction`."""
        return int(self.get_bandwidth_hz(direction) // self.prb_width_hz)

    @model_validator(mode="before")
    @classmethod
    def _apply_layout_defaults(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        values = {**RADIO_PRESETS.get(str(values.get("preset")), {}), **values}
        return values | {"cells": 3} if values.get("sectors") == 3 and values.get("cells", 1) == 1 else values

    @model_validator(mode="after")
    def _validate_layout(self) -> Self:
        if conflict := self._find_layout_conflict():
            preset_text = f"; preset {self.preset!r} sets cells, sectors, wrap_around and indoor_fraction"
            raise ValueError(conflict + preset_text * bool(self.preset))
        return self

    def _find_layout_conflict(self) -> str | None:
        if self.cells % self.sectors:
            return f"cells is {self.cells}, but each site has {self.sectors} sectors, and each is a cell"
        if self.wrap_around and self.cells // self.sectors not in (7, 19):
            return f"wrap_around needs 7 or 19 sites, but cells / sectors is {self.cells // self.sectors}"
        if self.indoor_fraction and self.environment == "inh":
            return 'indoor_fraction needs outdoor sites, which environment "inh" does not have'
        sources = [key for key in ("rate_table", "drive_test", "gain_map") if getattr(self, key)]
        is_set = {"sectors": self.sectors > 1, "wrap_around": self.wrap_around, "indoor_fraction": self.indoor_fraction}
        for key, value in (is_set | {"a gain_map": self.gain_map and len(sources) > 1}).items():
            if sources and value:
                return f"a {sources[0]} replaces the propagation model, and so {key}"
        return None

    @model_validator(mode="after")
    def _validate_link_model(self) -> Self:
        slots = set(pattern := "DU" if self.tdd_pattern is None else self.tdd_pattern)
        if not (slots <= set("DSU") and "U" in slots and len(slots) > 1):
            raise ValueError(f"tdd_pattern {pattern!r:.40} must be the letters D, S and U, with a U and a D or S")
        if self.link_model != "nr":
            return self
        if self.rate_table:
            raise ValueError('link_model "nr" needs each link\'s gain, which a rate_table does not give')
        for direction, key in (("uplink", "bandwidth_hz"), ("downlink", "downlink_bandwidth_hz")):
            if not 1 <= (prb_count := self.count_prbs(direction)) <= MAX_SELECTIVE_BLOCKS:
                raise ValueError(
                    f"{key} holds {prb_count} PRBs of {self.prb_width_hz:g} Hz at numerology {self.numerology}, "
                    f"but NR allows 1 to {MAX_SELECTIVE_BLOCKS}"
                )
        return self

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.min_bps_per_hz > self.max_bps_per_hz:
            raise ValueError("min_bps_per_hz exceeds max_bps_per_hz")
        if self.selective_blocks and not self.resource_blocks:
            raise ValueError("selective_blocks needs resource_blocks")
        if self.has_selective_blocks and (self.resource_blocks or 0) > MAX_SELECTIVE_BLOCKS:
            raise ValueError(f"at most {MAX_SELECTIVE_BLOCKS} resource_blocks can differ; set selective_blocks = false")
        if self.drive_test and (self.rate_table or self.cells > 1):
            raise ValueError("a drive_test logs one serving cell, so it excludes a rate_table and more cells")
        if self.position_table and (self.rate_table or self.drive_test):
            raise ValueError("a rate_table or drive_test replaces the geometry, and so a position_table")
        for key in ("packet_errors", "selective_blocks", "power_control"):
            if self.rate_table and getattr(self, key):
                raise ValueError(f"{key} needs each link's gain, which a rate_table does not give")
        return self


class Selection(Section):
    """The selection of the subnodes that train in a round."""

    policy: str = "all"
    """One of the [built-in policies](radio.md#selection-policies), such as `random`, `paoi` or `joint`, or custom."""
    weights: dict[str, Annotated[float, Field(gt=0, le=1e12)]] = Field(default_factory=dict)
    """The weight of each subnode's age, by id; 1 for unlisted subnodes."""
    max_wait_rounds: int | None = Field(default=None, ge=0, lt=2**31)
    """A subnode unselected for this many consecutive rounds gets the next free block under any policy; 0 disables.

    By default `deadline` and age-weighted `efficiency` allow four times the rounds needed to select every subnode,
    and `paoi` 1.5 times those rounds for [`adaptive` under int8](compression.md#adaptive-under-int8).
    """
    _limits_paoi_wait: bool = False
    """Derived by `Scenario`. It is private so that it is neither stored nor inherited by overrides."""
    fraction: float | None = Field(default=None, gt=0, le=1)
    """The fraction that `random` and the channel-aware policies select; by default one per block, or else half."""
    deadline_s: float | None = Field(default=None, gt=0)
    """`deadline` and `joint` exclude subnodes that would take longer; for `deadline`, by default the median time."""
    energy_j: float | None = Field(default=None, gt=0)
    """`joint` lowers a subnode's power, or excludes it, so that its expected energy per round is at most this."""
    age_weighted: bool = True
    """`efficiency` and `joint` weight samples by age. The unweighted objectives keep selecting the same subnodes."""
    solver: Literal["exact", "genetic"] = "exact"
    """The solver with which `efficiency` finds the optimal set."""
    population: int = Field(default=200, ge=2, le=2000)
    """The number of individuals in each generation of the genetic solver."""
    generations: int = Field(default=500, ge=1, le=100_000)
    """The maximum number of generations of the genetic solver."""
    min_growth: float = Field(default=1e-4, ge=0)
    """The genetic solver stops once its best fitness has grown by no more than this ratio in 100 generations."""
