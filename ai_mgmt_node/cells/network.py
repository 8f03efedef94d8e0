"""The management node's view of the central nodes: which are connected, and how to run a step on several."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from ai_mgmt_node.cells.cell_link import CellLink
from ai_mgmt_node.cells.location_registry import LocationRegistry
from cellfed_core.coordination.backhaul import Report
from cellfed_core.coordination.member import compute_census, compute_median_loss, deserialize_members
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.replay import ReplayRequiredError
from cellfed_core.coordination.reports.measurements import MeasurementBuffer
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import NO_PAYLOAD, FramedMessage
from cellfed_core.radio.emulator import RadioEmulator, TrafficCounters
from cellfed_core.tracing.merging import MergedTrace
from cellfed_core.tracing.writer import MANAGER_NODE_NAME, format_central_name

log = logging.getLogger("cellfed")

MIN_POLL_INTERVAL_S = 0.01
# The poll interval is this fraction of the time since the last state change, so that long waits use little CPU.
POLL_BACKOFF_FRACTION = 0.05


@dataclass
class BackhaulCounters(TrafficCounters):
    """Radio counters extended with the backhaul traffic."""

    backhaul_bytes: int = 0


class AggregateRadioEmulator(RadioEmulator):
    """The run's emulated clock, and the traffic counters summed over all cells' radios and backhauls."""

    _accumulated = BackhaulCounters()

    def add_counters(self, amounts: Mapping[str, float]) -> None:
        """Add `amounts`, by counter name, to the accumulated counters."""
        self._accumulated = BackhaulCounters(
            **{key: value + type(value)(amounts.get(key, 0)) for key, value in vars(self._accumulated).items()}
        )

    def pop_counters(self) -> TrafficCounters:
        counters, self._accumulated = self._accumulated, BackhaulCounters()
        return counters


class StateChangeSignal:
    """Paces the polling of the cells, with a backoff that resets on each state change."""

    def __init__(self) -> None:
        self._time = asyncio.get_running_loop().time
        self._changed, self._changed_at = asyncio.Event(), self._time()

    def notify_change(self) -> None:
        """Wake the waiter and reset the backoff."""
        self._changed.set()
        self._changed_at = self._time()

    async def wait_for_change(self) -> None:
        """Sleep until the next state change or the end of the current poll interval."""
        self._changed.clear()
        await asyncio.sleep(MIN_POLL_INTERVAL_S)
        change_task = asyncio.ensure_future(self._changed.wait())
        try:
            await asyncio.wait([change_task], timeout=POLL_BACKOFF_FRACTION * (self._time() - self._changed_at))
        finally:
            change_task.cancel()


@dataclass
class CellNetwork:
    """Sends commands to the connected cells and merges their reports."""

    registry: LocationRegistry
    totals: AggregateRadioEmulator
    measurements: MeasurementBuffer
    progress: Progress
    trace: MergedTrace
    variants: VariantRegistry

    def __post_init__(self) -> None:
        self.links: dict[int, CellLink] = {}
        """Links to the connected cells, by cell."""
        self.unmeasured: dict[str, str] = {}

    @property
    def addresses(self) -> dict[int, str]:
        return {cell: link.address for cell, link in self.links.items() if not link.loss_reason}

    def queue_message(self, cell: int, body: Message, payload: memoryview = NO_PAYLOAD) -> None:
        """Trace `body` with `payload`, and queue it for the next step of `cell`."""
        if link := self.links.get(cell):
            self.trace.record_message(body, link.queue_message(body, payload).size, "", MANAGER_NODE_NAME, [link.name])

    def trace_received_message(self, cell: int, message: FramedMessage) -> None:
        """Trace a `message` received from `cell`."""
        self.trace.record_message(message.body, message.size, "", format_central_name(cell), [MANAGER_NODE_NAME])

    async def run_step(
        self,
        step: pb.CellStep.ValueType,
        cells: Iterable[int] | None = None,
        payloads: Mapping[int, bytes] | None = None,
        fields_by_cell: Mapping[int, Mapping[str, Any]] | None = None,
        **fields: Any,
    ) -> dict[int, Report]:
        """Run `step` on `cells` (default: all) and return the reports by cell. A lost cell has no report.

        `payloads` and `fields_by_cell` are per-cell command contents; `fields` go to every cell.
        """
        links = [self.links[cell] for cell in sorted(self.links if cells is None else set(cells) & self.links.keys())]
        common_command, call_tasks = self._build_command(step, fields), []
        for link in links:
            for variant in list(self.variants.values())[link.variant_count :] if step != pb.CELL_STEP_COMPLETE else ():
                registration = pb.VariantRegistration(variant=variant.id, model=variant.model)
                self.queue_message(link.cell, registration, variant.load_weights())
                link.variant_count += 1
            command = pb.CellCommand(**(fields_by_cell or {}).get(link.cell, {}))
            command.MergeFrom(common_command)
            payload = memoryview(payloads.get(link.cell, b"")) if payloads else NO_PAYLOAD
            call_tasks.append(asyncio.create_task(self._send_command(link, command, payload)))
        self.trace.awaits_cells = True
        try:
            responses = await asyncio.gather(*call_tasks)
        finally:
            self.trace.awaits_cells = False
            for call_task in call_tasks:
                call_task.cancel()
        reports = {link.cell: report for link, report in zip(links, responses, strict=True) if report}
        self.trace.merge_cell_traces([bytes(report.payload[: report.body.trace_size]) for report in reports.values()])
        for cell, report in reports.items():
            self._apply_report(cell, report)
            for message in report.get_messages(pb.CellSum):
                self.trace_received_message(cell, message)
        self.record_lost_cells([link for link in links if link.cell not in reports])
        return reports

    def record_lost_cells(self, links: Iterable[CellLink]) -> None:
        """Remove `links`, orphan their members and trace each loss."""
        for link in links:
            del self.links[link.cell]
            self.registry.mark_cell_lost(link.cell)
            self.totals.add_counters({"backhaul_bytes": link.charged_bytes})
            self.trace.record_event("CellLost", "", MANAGER_NODE_NAME, cell=link.cell, reason=link.loss_reason)
            log.warning("%s is no longer a member: %s", link.name, link.loss_reason)

    def drain_charged_bits(self) -> dict[int, int]:
        """Return and reset the backhaul traffic of each cell, in bits."""
        bits = {cell: 8 * link.charged_bytes for cell, link in self.links.items()}
        self.totals.add_counters({"backhaul_bytes": sum(bits.values()) // 8})
        for link in self.links.values():
            link.charged_bytes = 0
        return bits

    def _build_command(self, step: pb.CellStep.ValueType, fields: Mapping[str, Any]) -> pb.CellCommand:
        progress = self.progress
        present_members = self.registry.list_active_members()
        privacy = self.registry.scenario.privacy
        return pb.CellCommand(
            step=step,
            finished_rounds=progress.finished_rounds,
            lost_rounds=progress.lost_rounds,
            idle_rounds=progress.idle_rounds,
            retraining_rounds_left=progress.retraining_rounds_left,
            planned_s=progress.planned_s,
            rate_factor=progress.tuning.rate_factor,
            step_factor=progress.tuning.step_factor,
            weight_decay=progress.tuning.weight_decay,
            emulated_s=self.totals.get_time_s(),
            trace_s=self.trace.get_elapsed_s(),
            trace_round=self.trace.round,
            census=compute_census(present_members, privacy),
            median_loss=compute_median_loss(present_members, privacy),
            addresses=self.addresses,
            **fields,
        )

    async def _send_command(self, link: CellLink, command: pb.CellCommand, payload: memoryview) -> Report | None:
        """Send `command`, and raise on a failure or replay report without waiting for the other cells."""
        report = await link.send_command(command, payload)
        if report and (body := report.body) and (body.failure or body.replay):
            self.trace.merge_cell_traces([bytes(report.payload[: body.trace_size])])
            before_round = body.replay_before if body.HasField("replay_before") else None
            raise CellfedError(body.failure) if body.failure else ReplayRequiredError(body.replay, before_round)
        return report

    def _apply_report(self, cell: int, report: Report) -> None:
        body, members = report.body, self.registry.members
        self.registry.update_members(cell, deserialize_members(report.payload[body.trace_size :]))
        self.totals.add_counters(body.tally)
        self.measurements.values.update(body.measured)
        self.measurements.lacks_global_metric |= body.lacks_global
        other_cells_unmeasured = {
            subnode_id: reason
            for subnode_id, reason in self.unmeasured.items()
            if subnode_id in members and members[subnode_id].cell != cell
        }
        self.unmeasured = other_cells_unmeasured | dict(body.unmeasured)
