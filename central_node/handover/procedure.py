"""Handover of a subnode between cells. It runs between two rounds.

subnode                    source                management node                 target
   | -- MeasurementReport --> |                          |                          |   1, or an operator's order
   |                          | --- HandoverRequest ---> | --- HandoverRequest ---> |   2, with the subnode's record
   |                          | <-- Acknowledgement ---- | <-- Acknowledgement ---- |   3, which may be a refusal
   | <-- HandoverCommand ---- |                          |                          |   4
   | ------------------------------- JoinRequest ---------------------------------> |   5, as a rejoining member
   |                          |                          | <-- HandoverComplete --- |   6
   |                          | <-- ContextRelease ----- |                          |   7

The subnode belongs to the target cell once the management node reads the acknowledgement. From then on, every central
node redirects it there, so a crash at any step leaves it in exactly one cell. If its central node has crashed, the
management node sends the request itself, from the last reported record: this is a re-establishment.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from cellfed_core.config import Scenario
from cellfed_core.coordination.backhaul import ARRIVAL_TIMEOUT_REASON, REESTABLISHMENT
from cellfed_core.coordination.member import deserialize_member, serialize_member
from cellfed_core.coordination.progress import Progress
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.radio.emulator import RadioEmulator
from cellfed_core.radio.measurement import collect_a3_reports, find_best_cells
from central_node.backhaul.link import Backhaul
from central_node.backhaul.procedures import CellMemberRegistry
from central_node.link.session import Session, run_for_sessions
from central_node.membership.arrivals import AdmissionController
from central_node.membership.scripted_events import SCRIPTED_LEAVE_REASON, EventScriptRunner

log = logging.getLogger("cellfed")

CAUSE_BY_ORDER_KIND = {pb.ORDER_KIND_HANDOVER: "operator", pb.ORDER_KIND_RETURN: "return"}


@dataclass
class HandoverProcedure:
    """A central node's side of the handover procedure, as source and as target."""

    cell: int
    scenario: Scenario
    registry: CellMemberRegistry
    arrivals: AdmissionController
    script: EventScriptRunner
    radio: RadioEmulator
    backhaul: Backhaul
    progress: Progress

    async def send_handover_requests(
        self, orders: Sequence[pb.OperatorOrder], live_cells: Collection[int], busy_ids: Collection[str]
    ) -> None:
        """Steps 1 and 2, at the source: request handovers for A3 reports and operator `orders` among `live_cells`.

        A subnode in `busy_ids` reports only after its upload has arrived. An order discards that upload.
        """
        active, network, elapsed_s = self.registry.active, self.radio.network, self.progress.planned_s
        offline_cells = [cell for cell in range(self.scenario.federation.central_nodes) if cell not in live_cells]
        orders_by_subnode = {subnode_id: order for order in orders for subnode_id in order.subnodes}
        excluded_ids = {*orders_by_subnode, *busy_ids}
        serving_cells = {subnode_id: self.cell for subnode_id in active if subnode_id not in excluded_ids}
        reports = collect_a3_reports(network, serving_cells, elapsed_s, offline_cells) if network else []
        for subnode_id, _, target, serving_dbm, target_dbm in reports:
            if (session := active.get(subnode_id)) and session.member.held_against != target:
                report = pb.MeasurementReport(
                    serving=self.cell, target=target, serving_dbm=round(serving_dbm, 2), target_dbm=round(target_dbm, 2)
                )
                self.radio.update_link_conditions([session.radio_link])
                report_message = FramedMessage.from_body(report, round=self.progress.round)
                await self.radio.charge_uplink(session.radio_link, report_message, "")
                await self._send_handover_request(session, target, "a3", report)
        for subnode_id, order in sorted(orders_by_subnode.items()):
            if (session := active.get(subnode_id)) and order.cell != self.cell:
                best_cell = find_best_cells(network, [subnode_id], elapsed_s, offline_cells)[0] if network else None
                await self._send_handover_request(
                    session, order.cell, CAUSE_BY_ORDER_KIND[order.kind], suppressed_target=best_cell
                )

    async def _send_handover_request(
        self,
        session: Session,
        target: int,
        cause: str,
        report: pb.MeasurementReport | None = None,
        suppressed_target: int | None = None,
    ) -> None:
        context = serialize_member(replace(session.member, held_against=suppressed_target))
        request = pb.HandoverRequest(
            subnode=session.id, source=self.cell, target=target, cause=cause, context=context, report=report
        )
        await self.backhaul.send(request)

    async def admit_handovers(self, requests: Sequence[pb.HandoverRequest]) -> None:
        """Step 3, at the target: acknowledge `requests` within cell capacity. Re-establishments always succeed."""
        capacity = self.scenario.federation.cell_capacity
        served_count = sum(member.absent_since is None for member in self.registry.members.values())
        for request in requests:
            acknowledgement = pb.HandoverAcknowledgement(subnode=request.subnode, target=self.cell)
            if capacity and served_count >= capacity and request.cause != REESTABLISHMENT:
                acknowledgement.refusal = f"cell {self.cell} serves {served_count} subnodes (federation.cell_capacity)"
            else:
                self.registry.adopt_member(deserialize_member(request.context), request.supervised)
                served_count += 1
            await self.backhaul.send(acknowledgement)

    async def send_handover_commands(
        self, acknowledgements: Sequence[pb.HandoverAcknowledgement], live_cells: Mapping[int, str]
    ) -> None:
        """Step 4, at the source: command each subnode in `acknowledgements` to its target's address in `live_cells`."""
        targets = {
            acknowledgement.subnode: acknowledgement.target
            for acknowledgement in acknowledgements
            if not acknowledgement.refusal
        }
        sessions = [self.registry.active[subnode_id] for subnode_id in targets if subnode_id in self.registry.active]
        self.registry.leaving_ids |= targets.keys()
        self.radio.update_link_conditions([session.radio_link for session in sessions])
        await run_for_sessions(sessions, partial(self._send_handover_command, targets, live_cells))
        for subnode_id in targets.keys() & self.registry.connected.keys():
            self.registry.connected[subnode_id].terminate_stream("it was handed over")

    async def _send_handover_command(
        self, targets: Mapping[str, int], live_cells: Mapping[int, str], session: Session
    ) -> None:
        cell = targets[session.id]
        await session.send(pb.HandoverCommand(cell=cell, address=live_cells.get(cell, "")), "", self.progress.round)

    async def await_handover_completion(self, timeout_s: float) -> None:
        """Steps 5 and 6, at the target: wait up to `timeout_s` for handed-over subnodes to join this cell."""
        registry = self.registry
        adopted_ids = registry.unblock_adopted_members()
        expected_ids = {subnode_id for subnode_id in adopted_ids if registry.members[subnode_id].absent_since is None}
        for subnode_id in sorted(filter(self.script.is_absent, expected_ids)):  # absences a crashed source omitted
            registry.mark_absent(subnode_id, SCRIPTED_LEAVE_REASON)
            expected_ids.remove(subnode_id)
        await self.arrivals.await_reconnections(expected_ids, timeout_s, ARRIVAL_TIMEOUT_REASON)
        await self.arrivals.admit_ready_subnodes()
        for subnode_id in sorted(expected_ids & registry.active.keys()):
            await self.backhaul.send(pb.HandoverComplete(subnode=subnode_id))

    def release_context(self, subnode_id: str) -> None:
        """Step 7, at the source: discard the record of `subnode_id`."""
        self.registry.evict_member(subnode_id)
