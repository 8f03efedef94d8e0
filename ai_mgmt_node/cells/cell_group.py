"""The `CellClient` of several central nodes, which run each step in lockstep."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ai_mgmt_node.cells.cell_link import CellLink
from ai_mgmt_node.cells.handover import coordinate_handovers, reestablish_orphans, restore_cell_assignments
from ai_mgmt_node.cells.network import CellNetwork, StateChangeSignal
from ai_mgmt_node.cells.operator_orders import OperatorOrders
from ai_mgmt_node.cells.tiers import TieredMethodClient
from cellfed_core.aggregation.sum_decoder import SumDecoder
from cellfed_core.config import Scenario
from cellfed_core.config.schema.federation import ALL_SUBNODES
from cellfed_core.coordination.backhaul import Report, compute_backhaul_delay_s
from cellfed_core.coordination.cells import WaitingCallback, format_quorum_shortfall, select_switches
from cellfed_core.coordination.coordinator import build_aggregation_request
from cellfed_core.coordination.initialization import FederationInitializer
from cellfed_core.coordination.member import RECONNECT_TIMEOUT_S, SUPERVISED_RECONNECT_TIMEOUT_S, serialize_member
from cellfed_core.coordination.replay import ReplayRequiredError
from cellfed_core.coordination.reports.models import ModelFileWriter
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import MANAGER_NODE_NAME

log = logging.getLogger("cellfed")


@dataclass
class RemoteCellClient:
    """Runs each phase of a round on all central nodes in lockstep."""

    scenario: Scenario
    setup: pb.CellSetup
    pending_links: dict[int, CellLink]
    """Connected central nodes that are not yet set up, by cell."""
    network: CellNetwork
    initial_subnode_count: int
    decoder: SumDecoder
    tiers: TieredMethodClient | None
    orders: OperatorOrders
    files: ModelFileWriter
    state_changed: StateChangeSignal
    stop_requested: asyncio.Event

    def __post_init__(self) -> None:
        self._registry, self._opens_round = self.network.registry, False

    @property
    def measurement_failures(self) -> Mapping[str, str]:
        return self.network.unmeasured

    async def start_federation(self, report_waiting: WaitingCallback) -> bool:
        """Start or resume the run; return True if new. A new run needs all central nodes; a resume may time out."""
        cell_count, clock = self.scenario.federation.central_nodes, asyncio.get_running_loop().time
        is_new = not self._registry.members
        deadline = clock() + (SUPERVISED_RECONNECT_TIMEOUT_S if self._registry.supervised else RECONNECT_TIMEOUT_S)
        while (connected_count := len(self.pending_links)) < cell_count and (
            is_new or not connected_count or clock() < deadline
        ):
            report_waiting(f"{cell_count - connected_count} of the {cell_count} central nodes")
            await self.state_changed.wait_for_change()
        if is_new:
            self._set_up_pending_cells(resumes=False)
            arguments = self.initial_subnode_count, self._registry.shards, self.network.variants, self.decoder
            initializer = FederationInitializer(self._run_initial_step, self.state_changed.wait_for_change, *arguments)
            await initializer.initialize_federation(report_waiting)
        else:
            report_waiting(
                f"{sum(member.absent_since is None for member in self._registry.members.values())} "
                "subnodes to reconnect"
            )
            await self._start_cells(self._set_up_pending_cells(resumes=True))
            await restore_cell_assignments(self.network)
        self.network.drain_charged_bits()
        return is_new

    async def open_round(self) -> None:
        self._opens_round = True
        self._registry.evict_expired_assignments()

    async def await_quorum(self, quorum: int, report_waiting: WaitingCallback) -> bool:
        await self._run_round_boundary(immediate=False)
        while (missing_count := quorum - len(self._registry.list_active_members())) > 0:
            if self.stop_requested.is_set() and self.network.links:
                return False
            report_waiting(format_quorum_shortfall(missing_count, quorum) if self.network.links else "a central node")
            await self.state_changed.wait_for_change()
            await self._run_round_boundary(immediate=True)
        return True

    async def run_step(
        self,
        step: pb.CellStep.ValueType,
        *,
        fields_by_cell: Mapping[int, Mapping[str, Any]] | None = None,
        **fields: Any,
    ) -> dict[int, Report]:
        if step == pb.CELL_STEP_CONCLUDE:
            await self._advance_clock()
        reports = await self.network.run_step(step, fields_by_cell=fields_by_cell, **fields)
        self._last_reports = await self._complete_decisions(reports)
        return self._last_reports

    async def end_rounds(self) -> None:
        self._opens_round = False
        await self._run_round_boundary(immediate=False)
        await self.network.run_step(pb.CELL_STEP_END_ROUNDS)

    async def close(self) -> None:
        """Run the closing step on all cells. Losing a cell loses its measurements, so the step is then replayed."""
        cells = set(self.network.links)
        self.files.delete_partial_files()
        if self.tiers:
            await self.tiers.aggregate_final_models(
                build_aggregation_request(self._registry, self.network.progress.round)
            )
        if (await self.run_step(pb.CELL_STEP_CLOSE)).keys() != cells:
            raise ReplayRequiredError("a central node was lost while the run closed")
        await self._advance_clock()

    async def _run_initial_step(self, step: pb.CellStep.ValueType, **fields: Any) -> dict[int, Report]:
        if len(reports := await self.network.run_step(step, **fields)) < self.scenario.federation.central_nodes:
            raise ReplayRequiredError("a central node was lost before the start")
        return reports

    def _set_up_pending_cells(self, resumes: bool) -> list[int]:
        self.setup.resumes, cells = resumes, sorted(self.pending_links)
        for cell in cells:
            link = self.network.links[cell] = self.pending_links.pop(cell)
            link.queue_message(self.setup)
            self.network.trace.record_event("CellJoined", "", MANAGER_NODE_NAME, cell=cell)
        return cells

    async def _start_cells(self, cells: list[int]) -> None:
        if self.tiers:
            self.tiers.queue_global_model(cells)
        await self.network.run_step(pb.CELL_STEP_START, cells)

    async def _run_round_boundary(self, immediate: bool) -> None:
        """Process cell rejoins, arrivals, departures and handovers between rounds, until every member has a cell."""
        network, registry = self.network, self._registry
        while True:
            network.record_lost_cells([link for link in network.links.values() if link.loss_reason])
            if rejoined_cells := self._set_up_pending_cells(resumes=False):
                log.info("the central node of cell %s reconnected", ", ".join(map(str, rejoined_cells)))
                await self._start_cells(rejoined_cells)
                self.orders.queue_return_handovers(rejoined_cells)
            if not network.addresses:
                return network.record_lost_cells(list(network.links.values()))
            if registry.orphans:
                await reestablish_orphans(network)
            if not registry.orphans and network.addresses:
                await self._admit_and_hand_over(immediate)
            if not registry.orphans:
                return

    async def _admit_and_hand_over(self, immediate: bool) -> None:
        network, (opens_round, self._opens_round) = self.network, (self._opens_round, False)
        events = (event for event in self.scenario.events if event.round == network.progress.round)
        scripted_cells = {
            event.subnode: self._registry.find_serving_cell(event.subnode, network.addresses)
            for event in events
            if event.subnode != ALL_SUBNODES
        }
        self.orders.dispatch_orders(opens_round)
        reports = await network.run_step(
            pb.CELL_STEP_BOUNDARY,
            fields_by_cell={
                cell: {
                    "subnodes": [subnode for subnode, assigned_cell in scripted_cells.items() if assigned_cell != cell]
                }
                for cell in network.links
            },
            opens_round=opens_round,
            at_once=immediate,
        )
        requests = [
            (cell, message) for cell, report in reports.items() for message in report.get_messages(pb.HandoverRequest)
        ]
        for cell, message in requests:
            network.trace_received_message(cell, message)
        await coordinate_handovers(network, [message.body for _, message in requests])

    async def _complete_decisions(self, reports: dict[int, Report]) -> dict[int, Report]:
        """Send the member records and the type switches that `reports` request, until each step is complete."""
        members = self._registry.members
        while requests := {cell: report.body for cell, report in reports.items() if report.body.awaits_decision}:
            records = {
                cell: b"".join(serialize_member(members[subnode]) for subnode in body.subnodes if subnode in members)
                for cell, body in requests.items()
            }
            priorities = dict(item for body in requests.values() for item in body.switch_priorities.items())
            granted_ids = select_switches(priorities, self.scenario.tests.max_switches)
            reports = {cell: report for cell, report in reports.items() if cell not in requests}
            reports |= await self.network.run_step(pb.CELL_STEP_DECIDE, requests, records, subnodes=granted_ids)
        return reports

    async def _advance_clock(self) -> None:
        """Advance the emulated clock to the end time of the slowest cell, including its backhaul delay."""
        bits = self.network.drain_charged_bits()
        end_times_s = (
            report.body.emulated_s + compute_backhaul_delay_s(self.scenario, bits[cell])
            for cell, report in self._last_reports.items()
        )
        await self.network.totals.advance_clock_to(max(end_times_s, default=0.0))
