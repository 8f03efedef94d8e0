"""One cell's procedures, and the coordinator's client for them if it runs in the same central node."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from cellfed_core.aggregation.sum_decoder import SumDecoder
from cellfed_core.coordination.backhaul import Command, MessageBatch, Report
from cellfed_core.coordination.cells import WaitingCallback, format_quorum_shortfall
from cellfed_core.coordination.initialization import FederationInitializer
from cellfed_core.coordination.manager_client import ManagerClient, ManagerDisconnectedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import NO_PAYLOAD
from central_node.handover.roaming import LocalHandoverHandler
from central_node.link.connection_acceptor import TRAINING_ENDED_REASON
from central_node.membership.arrivals import AdmissionController
from central_node.membership.initialization import INITIALIZATION_STEPS, CellInitializer
from central_node.membership.member_registry import MemberRegistry, SessionState
from central_node.membership.scripted_events import EventScriptRunner
from central_node.rounds.finalization import RunFinalizer
from central_node.rounds.monitoring import CellMonitor
from central_node.rounds.publication import collect_published_models
from central_node.rounds.round import Round


@dataclass
class Cell:
    """The procedures that the coordinator's steps call."""

    registry: MemberRegistry
    initializer: CellInitializer
    arrivals: AdmissionController
    script: EventScriptRunner
    round: Round
    finalizer: RunFinalizer
    is_live: bool

    async def execute_step(self, command: Command) -> Report:
        """Execute `command`, a step of the initialization or of a round."""
        if command.body.step in INITIALIZATION_STEPS:
            return await self.initializer.execute_step(command.body)
        if command.body.step == pb.CELL_STEP_MONITOR:
            monitor = CellMonitor(self.round.instructions.scenario, self.round)
            return MessageBatch(await monitor.execute_step(command.body), NO_PAYLOAD, [])
        if command.body.step == pb.CELL_STEP_PUBLISH:
            return await collect_published_models(command.body, self.registry, self.round.radio)
        return await self.round.execute_step(command)

    async def open_round(self, remote_subnodes: Collection[str] = ()) -> None:
        """Apply the round's membership events, except those of the `remote_subnodes` in other cells."""
        if self.is_live:
            await self.arrivals.await_newcomers()
        await self.script.apply_round_events(remote_subnodes)

    async def end_rounds(self) -> None:
        await self.round.uploads.finish_rounds()
        await self.script.await_final_catch_ups()
        if self.finalizer.collects_models:
            await self.arrivals.await_restarting_members()
            self.registry.supervision.collects_models = True

    async def dismiss_subnodes(self) -> None:
        """Notify every connected subnode that the run is complete."""
        self.registry.stop_recording_absences()
        completion, sessions = pb.Completion(reason=TRAINING_ENDED_REASON), self.registry.connected.values()
        await asyncio.gather(*(session.send_final_message(completion) for session in sessions))


@dataclass
class LocalCellClient:
    """The `CellClient` of a single central node: a list of one cell, reached by calls."""

    cell: Cell
    initial_subnode_count: int
    decoder: SumDecoder
    manager: ManagerClient
    stop_event: asyncio.Event
    roaming: LocalHandoverHandler | None

    @property
    def measurement_failures(self) -> Mapping[str, str]:
        return self.cell.round.uploads.training.measurement_failures

    async def start_federation(self, report_waiting: WaitingCallback) -> bool:
        cell, report_waiting = self.cell, partial(self._report_if_connected, report_waiting)
        if not cell.initializer.is_initialized:
            registry, variants = cell.registry, cell.initializer.variants
            await FederationInitializer(
                self.run_step,
                registry.wait_for_change,
                self.initial_subnode_count,
                registry.shards,
                variants,
                self.decoder,
            ).initialize_federation(report_waiting)
            return True
        await cell.arrivals.await_members(report_waiting)
        await cell.round.delivery.restore_bases(cell.registry.list_active_sessions())
        if not cell.round.progress.finished_rounds:
            await cell.initializer.relay_previous_models()
        return False

    async def open_round(self) -> None:
        await self.cell.open_round()

    async def await_quorum(self, quorum: int, report_waiting: WaitingCallback) -> bool:
        registry, ready = self.cell.registry, self.cell.registry.get_sessions_in_state(SessionState.READY)
        await self.cell.arrivals.admit_ready_subnodes()
        while (missing_count := quorum - len(registry.active)) > 0:
            if self.stop_event.is_set():
                return False
            self._report_if_connected(report_waiting, format_quorum_shortfall(missing_count, quorum))
            await registry.wait_until(lambda: ready or self.manager.is_disconnected or self.stop_event.is_set())
            await self.cell.arrivals.admit_ready_subnodes(ignore_due_time=True)
        return True

    async def run_step(
        self,
        step: pb.CellStep.ValueType,
        *,
        fields_by_cell: Mapping[int, Mapping[str, Any]] | None = None,
        **fields: Any,
    ) -> dict[int, Report]:
        if self.roaming and step == pb.CELL_STEP_SELECT:
            await self.roaming.perform_handovers(self.cell.round.uploads.pending)
        command = pb.CellCommand(step=step, **fields, **(fields_by_cell or {}).get(0, {}))
        return {0: await self.cell.execute_step(MessageBatch(command, NO_PAYLOAD, []))}

    async def end_rounds(self) -> None:
        await self.cell.end_rounds()

    async def close(self) -> None:
        await self.cell.finalizer.close()

    def _report_if_connected(self, report_waiting: WaitingCallback, description: str) -> None:
        # A join attempt may have set `is_disconnected`; no subnode can join until the manager reconnects.
        if self.manager.is_disconnected:
            raise ManagerDisconnectedError
        report_waiting(description)
