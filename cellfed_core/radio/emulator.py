"""Traces, counts and delays every message to or from a subnode according to the radio model."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from google.protobuf.message import Message

from cellfed_core.config import Scenario
from cellfed_core.coordination.progress import Progress
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.radio.network import ChannelConditions, RadioNetwork
from cellfed_core.radio.positions import build_layout_fields, build_position_fields
from cellfed_core.radio.uplinks import Uplinks
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter
from cellfed_core.transport.link import LinkClosedError


@dataclass(slots=True)
class Downlink:
    """A cell's downlink, which carries one model at a time. Signalling uses a separate control channel."""

    free_at_s: float = 0.0


@dataclass(slots=True)
class SubnodeLink:
    """One subnode's channel conditions, emulated clock and energy use."""

    subnode: str
    cell: int = 0
    conditions: ChannelConditions[float] | None = None
    downlink: Downlink = field(default_factory=Downlink)
    emulated_time_s: float = 0.0
    reserved_s: float = 0.0
    """Downlink airtime that is reserved for this link but not yet charged."""
    loop_deadline: float = 0.0
    """The event loop time that corresponds to `emulated_time_s`. Real computation overlaps the delays."""
    energy_j: float = 0.0
    """Energy consumed since the round was planned."""


class Transmission(NamedTuple):
    """The emulated outcome of an upload of `size` bytes. Every attempt takes the same airtime."""

    size: int
    rate_bps: float = 0.0
    power_w: float = 0.0
    attempt_count: int = 1
    arrives: bool = True
    link_fields: dict[str, int] | None = None
    """The link model's trace fields."""

    @property
    def airtime_s(self) -> float:
        return 8 * self.size / self.rate_bps if self.rate_bps else 0.0

    @property
    def total_s(self) -> float:
        return self.attempt_count * self.airtime_s


@dataclass
class TrafficCounters:
    """Accumulated traffic, airtime and energy. The field names are keys in the stored totals."""

    uplink_bytes: int = 0
    downlink_bytes: int = 0
    unicast_only_bytes: int = 0
    airtime_s: float = 0.0
    energy_j: float = 0.0


class RadioEmulator:
    """Maintains the emulated clock, and charges airtime and energy for each transmission."""

    def __init__(self, scenario: Scenario, progress: Progress, trace: TraceWriter, virtual_clock: bool) -> None:
        self.network = RadioNetwork(scenario.radio, scenario.seed) if scenario.radio else None
        self.interference_w: Mapping[int, float] = {}
        """The power that each site receives from the other cells' analog sums in this round."""
        self._counters = TrafficCounters()
        self._progress, self._trace, self.virtual_clock = progress, trace, virtual_clock
        self._loop_time = asyncio.get_running_loop().time
        self._time_scale = scenario.radio.time_scale if scenario.radio and not virtual_clock else 1.0
        self._max_delay_s = scenario.federation.deadline_s
        self._positions: tuple[int, dict[str, Any]] = 0, {}
        self._is_closed = False
        self.set_clock(0.0)

    def close(self) -> None:
        """Abort the transmissions in progress. After a reload they would be traced, but missing from the totals."""
        self._is_closed = True

    @property
    def has_modelled_time(self) -> bool:
        """False only in a live run without a radio, where durations are measured."""
        return self.network is not None or self.virtual_clock

    def set_clock(self, emulated_s: float) -> None:
        """Set the emulated clock to `emulated_s`."""
        self._now_s, self._origin = emulated_s, self._loop_time() - emulated_s
        self._loop_deadline = self._loop_time()

    def get_time_s(self, link: SubnodeLink | None = None) -> float:
        """Return the emulated time of `link`, or of the run. Without a radio, return the run's event loop time."""
        if not self.network:
            return self._loop_time() - self._origin
        return link.emulated_time_s if link else self._now_s

    def pop_counters(self) -> TrafficCounters:
        """Return the accumulated counters and reset them."""
        counters, self._counters = self._counters, TrafficCounters()
        return counters

    def estimate_uplinks(self, subnodes: Sequence[str], blocks: Sequence[int]) -> Uplinks | None:
        """Return this round's uplink estimates for `subnodes` on `blocks`, or None without a radio."""
        progress = self._progress
        if not self.network:
            return None
        return self.network.estimate_uplinks(subnodes, progress.round, progress.planned_s, blocks, progress.lost_rounds)

    def record_positions(self, subnodes: Sequence[str]) -> None:
        """Trace the positions of `subnodes`, unless they are unchanged since the previous round."""
        elapsed_s, round_number = self._progress.planned_s, self._progress.round
        if not (self.network and (positions := build_position_fields(self.network, subnodes, elapsed_s))):
            return
        if self._positions != (round_number - 1, positions):  # A cell that was temporarily empty has skipped rounds.
            # The layout is constant, so only the first event has it.
            fields = positions if self._positions[1] else positions | build_layout_fields(self.network)
            self._trace.record_event("Positions", "", CENTRAL_NODE_NAME, elapsed_s=round(elapsed_s, 6), **fields)
        self._positions = round_number, positions

    def record_arrivals(self, subnodes: Sequence[str]) -> None:
        """Trace the positions of `subnodes` if one of them entered the cell after its last Positions event."""
        if not set(subnodes) <= set(self._positions[1].get("subnodes", ())):
            self.record_positions(subnodes)

    def update_link_conditions(
        self,
        links: Sequence[SubnodeLink],
        blocks: Mapping[str, int] | None = None,
        powers_w: Mapping[str, float] | None = None,
    ) -> None:
        """Apply this round's channel conditions to `links`, and reset their clocks to the current time.

        `blocks` and `powers_w` are the grants by subnode id. Only links updated in one call share a downlink queue, so
        a newcomer cannot delay a round.
        """
        if not self.network:
            return
        progress, loop_deadline, downlinks = self._progress, self._loop_time(), defaultdict[int, Downlink](Downlink)
        ids = [link.subnode for link in links]
        channels = self.network.compute_channels(
            ids, progress.round, progress.planned_s, blocks, powers_w, progress.lost_rounds
        )
        for link, conditions in zip(
            links, map(ChannelConditions, *(column.tolist() for column in channels)), strict=True
        ):
            link.conditions, link.downlink = conditions, downlinks[link.cell]
            link.emulated_time_s, link.reserved_s, link.loop_deadline = self._now_s, 0.0, loop_deadline

    def synchronize_links(self, links: Sequence[SubnodeLink]) -> None:
        """Advance the clocks of `links` and of the run to that of the slowest link."""
        if self.network and links:
            slowest_link = max(links, key=lambda link: link.emulated_time_s)
            self._now_s = slowest_link.emulated_time_s
            for link in links:
                link.emulated_time_s, link.loop_deadline = slowest_link.emulated_time_s, slowest_link.loop_deadline

    def reserve_downlink(self, links: Sequence[SubnodeLink], size: int) -> None:
        """Reserve the downlink for `size` bytes, and advance `links` to the start of that transmission.

        Reservations are made in a fixed order when a delivery is planned, so `run` and `simulate` give equal times.
        """
        if not self.network:
            return
        downlink, airtime_s = links[0].downlink, 8 * size / _get_weakest_downlink(links).downlink_bps
        start_s = max(downlink.free_at_s, *(link.emulated_time_s + link.reserved_s for link in links))
        downlink.free_at_s = start_s + airtime_s
        for link in links:
            self._advance_link_clock(link, start_s - link.emulated_time_s - link.reserved_s)
            link.reserved_s += airtime_s

    def charge_downlink(
        self,
        links: Sequence[SubnodeLink],
        message: FramedMessage,
        step: str,
        is_charged: bool = True,
        *,
        repair: bool = False,
        is_counted: bool = True,
        mode: str = "unicast",
        group: int | None = None,
    ) -> None:
        """Trace `message` to `links`, and charge it once at the lowest downlink rate among them.

        `is_charged` controls airtime and energy; `is_counted` controls the byte counters.
        """
        size, trace_fields = message.size, _build_trace_fields(is_counted) | ({"repair": True} if repair else {})
        self._counters.downlink_bytes += size * is_counted
        self._counters.unicast_only_bytes += size * len(links) * (is_counted and not repair)
        if self.network and is_charged:
            weakest = _get_weakest_downlink(links)
            airtime_s = 8 * size / weakest.downlink_bps
            trace_fields |= self.network.downlink_model.describe_transmission(
                size, weakest.downlink_mcs, weakest.downlink_harq_retransmissions
            )
            trace_fields |= self._charge_transmission(
                links, airtime_s, [link.conditions.receive_w for link in links if link.conditions]
            )
            for link in links:
                self._advance_link_clock(link, airtime_s)
                link.reserved_s = max(link.reserved_s - airtime_s, 0.0)
        self._trace.record_message(
            message.body, size, step, CENTRAL_NODE_NAME, [link.subnode for link in links], mode, group, **trace_fields
        )

    async def charge_uplink(
        self, link: SubnodeLink, message: FramedMessage, step: str, is_charged: bool = True, is_counted: bool = True
    ) -> None:
        """Trace `message` from `link`. Charge its airtime if `is_charged`, and count its bytes if `is_counted`."""
        size, trace_fields = message.size, _build_trace_fields(is_counted)
        if self.network and link.conditions and is_charged:
            power_w = link.conditions.transmit_w * self.network.uplink_model.duty_cycle
            trace_fields |= await self._emulate_transmission([link], 8 * size / link.conditions.uplink_bps, [power_w])
        self._counters.uplink_bytes += size * is_counted
        self._trace.record_message(
            message.body, size, step, link.subnode, (CENTRAL_NODE_NAME,), "unicast", None, **trace_fields
        )

    def plan_transmission(self, link: SubnodeLink, size: int) -> Transmission:
        """Return the outcome of uploading `size` bytes under the current conditions of `link`."""
        if not (self.network and link.conditions):
            return Transmission(size)
        conditions, model = link.conditions, self.network.uplink_model
        failed_attempts, max_attempts = conditions.failed_tries, 1 + model.upload_retransmissions
        return Transmission(
            size,
            conditions.uplink_bps,
            conditions.transmit_w * model.duty_cycle,
            int(min(failed_attempts + 1, max_attempts)),
            failed_attempts < max_attempts,
            model.describe_transmission(size, conditions.uplink_mcs, conditions.uplink_harq_retransmissions),
        )

    async def charge_upload(
        self, link: SubnodeLink, body: Message, step: str, transmission: Transmission, has_elapsed: bool = False
    ) -> None:
        """Charge and trace each attempt of `transmission` on `link`. If `has_elapsed`, add no delay."""
        for attempt_number in range(1, transmission.attempt_count + 1):
            trace_fields: dict[str, Any] = dict(transmission.link_fields or {})
            if self.network and has_elapsed:
                trace_fields |= self._charge_transmission([link], transmission.airtime_s, [transmission.power_w])
            elif self.network:
                trace_fields |= await self._emulate_transmission([link], transmission.airtime_s, [transmission.power_w])
            self._counters.uplink_bytes += transmission.size
            trace_fields |= {"retransmission": attempt_number - 1} if attempt_number > 1 else {}
            trace_fields |= (
                {"lost": True} if attempt_number < transmission.attempt_count or not transmission.arrives else {}
            )
            self._trace.record_message(
                body, transmission.size, step, link.subnode, (CENTRAL_NODE_NAME,), "unicast", None, **trace_fields
            )
        if not transmission.arrives:
            self._trace.record_event(
                "UploadLost", step, CENTRAL_NODE_NAME, [link.subnode], tries=transmission.attempt_count
            )

    async def charge_superposition(
        self, links: Sequence[SubnodeLink], airtime_s: float, powers_w: Sequence[float], received_sum: pb.AnalogSum
    ) -> None:
        """Charge `airtime_s` once for simultaneous transmission of `links` at `powers_w`, and trace `received_sum`."""
        sources = [link.subnode for link in links]
        trace_fields = await self._emulate_transmission(links, airtime_s, powers_w)
        self.synchronize_links(links)
        self._trace.record_message(
            received_sum, 0, "S22", sources[0], (CENTRAL_NODE_NAME,), "analog", None, sources=sources, **trace_fields
        )

    async def advance_clock_to(self, emulated_s: float) -> None:
        """Advance the run's clock to `emulated_s` and sleep accordingly. Real computation overlaps the delay."""
        if self.network and emulated_s > self._now_s:
            self._loop_deadline += (emulated_s - self._now_s) * self._time_scale
            self._now_s = emulated_s
            await asyncio.sleep(max(min(self._loop_deadline - self._loop_time(), self._max_delay_s), 0))

    async def charge_compute(self, link: SubnodeLink, duration_s: float, instructed_s: float) -> float:
        """Charge `duration_s` of training to `link`; `instructed_s` is the modelled duration of its instruction.

        Return the additional seconds slept on a virtual clock without a radio.
        """
        # The duration is self-reported, so cap the delay that the excess over `instructed_s` causes.
        extra_s = min(duration_s - instructed_s, self._max_delay_s)
        if link.conditions:
            self._counters.energy_j += duration_s * link.conditions.compute_w
            link.energy_j += duration_s * link.conditions.compute_w
            link.emulated_time_s += duration_s
            link.loop_deadline += min(duration_s, instructed_s + self._max_delay_s) * self._time_scale
        elif self.virtual_clock and extra_s > 1e-9:
            await asyncio.sleep(extra_s)
            return extra_s
        return 0.0

    async def sleep_charged_time(self, link: SubnodeLink) -> None:
        """Sleep until the event loop time reaches the time charged to `link`."""
        if link.conditions and (remaining_s := link.loop_deadline - self._loop_time()) > 0:
            await asyncio.sleep(remaining_s)

    async def _emulate_transmission(
        self, links: Sequence[SubnodeLink], airtime_s: float, powers_w: Sequence[float]
    ) -> dict[str, float]:
        """Delay by `airtime_s` and charge afterwards, so that no checkpoint counts an untraced message."""
        for link in links:
            self._advance_link_clock(link, airtime_s)
        await self.sleep_charged_time(links[0])
        if self._is_closed:
            raise LinkClosedError
        return self._charge_transmission(links, airtime_s, powers_w)

    def _charge_transmission(
        self, links: Sequence[SubnodeLink], airtime_s: float, powers_w: Sequence[float]
    ) -> dict[str, float]:
        """Charge one transmission in which `links` draw `powers_w` for `airtime_s`. Return the trace fields."""
        energy_j = airtime_s * sum(powers_w)
        self._counters.airtime_s += airtime_s
        self._counters.energy_j += energy_j
        for link, power_w in zip(links, powers_w, strict=True):
            link.energy_j += airtime_s * power_w
        return {"airtime_s": round(airtime_s, 9), "energy_j": round(energy_j, 9)}

    def _advance_link_clock(self, link: SubnodeLink, duration_s: float) -> None:
        link.emulated_time_s += duration_s
        link.loop_deadline += duration_s * self._time_scale


def _get_weakest_downlink(links: Sequence[SubnodeLink]) -> ChannelConditions[float]:
    return min((link.conditions for link in links if link.conditions), key=attrgetter("downlink_bps"))


def _build_trace_fields(is_counted: bool) -> dict[str, Any]:
    return {} if is_counted else {"counted": False}
