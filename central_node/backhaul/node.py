"""One central node of a multi-cell run. It accepts its cell's subnodes and executes the management node's commands."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from cellfed_core.config import Scenario
from cellfed_core.config.schema.federation import Limits
from cellfed_core.coordination.backhaul import MAX_REPORT_BYTES, Command
from cellfed_core.coordination.manager_client import (
    RECONNECT_INTERVAL_S,
    ManagerDisconnectedError,
    ManagerRefusalError,
    connect_to_manager,
)
from cellfed_core.coordination.member import INVITED_IDENTITY, serialize_member
from cellfed_core.coordination.progress import TuningState
from cellfed_core.coordination.replay import ReplayRequiredError
from cellfed_core.coordination.tiers import CellModel
from cellfed_core.errors import CellfedError, JoinRejectedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage, ProtocolError
from cellfed_core.protocol.version import PROTOCOL_VERSION
from cellfed_core.security.invitations import Invitation
from cellfed_core.tracing.merging import CellTrace
from cellfed_core.tracing.writer import format_central_name
from cellfed_core.transport.link import Link, LinkClosedError, LinkFactory, Transmitter
from central_node.backhaul.assembly import assemble_remote_cell
from central_node.backhaul.link import Backhaul, ManagerLink
from central_node.backhaul.steps import StepExecutor
from central_node.link.connection_acceptor import ConnectionAcceptor

log = logging.getLogger("cellfed")

# Seconds that a join waits at an offline central node before the subnode tries another address.
OFFLINE_JOIN_TIMEOUT_S = 1.0


@dataclass
class CellNode:
    """The central node of one cell. It reconnects to the management node until the run completes."""

    cell: int
    address: str
    """The address that subnodes connect to."""
    connect_to_manager: LinkFactory
    transmitter: Transmitter | None
    get_state_directory: Callable[[str], Path]
    """Maps a run id to the directory that stores the cell's model."""
    create_cell_model: Callable[[str, Scenario, Path], CellModel]
    """Takes the run id, the scenario and that directory."""
    live: bool = True

    def __post_init__(self) -> None:
        self._acceptor = ConnectionAcceptor(Limits().joins_per_second, OFFLINE_JOIN_TIMEOUT_S)
        self.accept_link = self._acceptor.accept_link
        self.connection: ManagerConnection | None = None
        self.run_id = ""

    async def run(self) -> None:
        """Serve the management node's commands, reconnecting after a lost link, until the run completes."""
        while not self._acceptor.is_run_finished:
            link = ManagerLink(await connect_to_manager(self.connect_to_manager))
            connection = self.connection = ManagerConnection(self, link, self._acceptor)
            tasks = [asyncio.create_task(connection.process_commands()), asyncio.create_task(link.receive_messages())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for error in (task.exception() for task in tasks if task in done):
                    if error and not isinstance(error, LinkClosedError | ManagerDisconnectedError):
                        raise error
            finally:
                for task in tasks:
                    task.cancel()
                self.connection = None
                connection.close()
            if not self._acceptor.is_run_finished:
                await asyncio.sleep(RECONNECT_INTERVAL_S)

    async def forward_order(self, order: pb.OperatorOrder) -> bytes:
        """Forward the operator's `order` to the management node, and return the serialized response."""
        with suppress(ManagerDisconnectedError):
            if self.connection:
                return (await self.connection.backhaul.send_query(order, pb.OperatorAnswer)).response
        raise CellfedError("the central node is waiting for the AI model management node")

    def is_private(self) -> bool:
        """Return True if the run has `[privacy]`, or is not known yet."""
        steps = self.connection and self.connection.steps
        return not steps or bool(steps.handovers.scenario.privacy.active_setting)

    def count_active_subnodes(self) -> int | None:
        """Return the number of subnodes that participate in this cell's rounds, or None while it is offline."""
        return len(self.connection.steps.registry.active) if self.connection and self.connection.steps else None

    def save_checkpoint(self, durable: bool) -> None:
        """Save the cell's state, and flush it to disk if `durable`."""
        if self.connection and self.connection.steps:
            self.connection.steps.save_checkpoint(durable)


class ManagerConnection:
    """The state whose lifetime is one stream to the management node."""

    def __init__(self, node: CellNode, link: ManagerLink, acceptor: ConnectionAcceptor) -> None:
        self._node, self._link, self._acceptor = node, link, acceptor
        self.trace = CellTrace(format_central_name(node.cell))
        self.backhaul = Backhaul(link, self.trace)
        self.steps: StepExecutor | None = None

    async def process_commands(self) -> None:
        node = self._node
        await self.backhaul.send(pb.CellHello(cell=node.cell, address=node.address, protocol_version=PROTOCOL_VERSION))
        command = await self._link.commands.get()
        if command.body.step == pb.CELL_STEP_COMPLETE:
            self._acceptor.is_run_finished = True
            return await self.backhaul.send(pb.CellReport())
        try:
            steps = self.steps = self._build_executor(*command.get_bodies(pb.CellSetup))
            with steps.registry.supervision.monitor_current_task():
                await self._run_steps(steps, command)
        except ReplayRequiredError as replay:
            await self.report_and_await_command(pb.CellReport(replay=str(replay), replay_before=replay.before_round))
        except CellfedError as error:
            await self._send_report(pb.CellReport(failure=str(error)))
            await asyncio.sleep(1)  # the management node closes the stream after reading the failure
            raise

    def close(self) -> None:
        self._acceptor.close()
        if self.steps:
            self.steps.registry.close()
        self._link.close()

    def _build_executor(self, setup: pb.CellSetup) -> StepExecutor:
        node = self._node
        try:
            scenario = Scenario.model_validate_json(setup.settings_json)
        except ValidationError:
            raise ProtocolError("a central node cannot read the settings; is it another version?") from None
        if not (setup.run.isalnum() and len(setup.run) <= 64):
            raise ProtocolError("a run id is up to 64 letters and digits")
        node.run_id, self._acceptor.joins_per_second = setup.run, scenario.limits.joins_per_second
        self._link.limit_payload(max(MAX_REPORT_BYTES, 8 * scenario.limits.payload_bytes))
        return assemble_remote_cell(node, self, setup, scenario)

    async def _run_steps(self, steps: StepExecutor, command: Command) -> None:
        self._apply_command_state(command)
        self._acceptor.start_accepting(partial(self._handle_join_request, steps), self.trace)
        while command.body.step != pb.CELL_STEP_COMPLETE:
            command = await self.report_and_await_command(await steps.execute_step(command) or pb.CellReport())
        self._acceptor.is_run_finished = True
        await steps.execute_step(command)
        await self._send_report(pb.CellReport())
        await asyncio.sleep(1)  # the management node closes the stream after reading the last trace lines

    async def report_and_await_command(self, report: pb.CellReport) -> Command:
        await self._send_report(report)
        command = await self._link.commands.get()
        self._apply_command_state(command)
        return command

    def _apply_command_state(self, batch: Command) -> None:
        assert self.steps
        progress, steps, command = self.steps.progress, self.steps, batch.body
        for registration in batch.get_messages(pb.VariantRegistration):
            steps.resources.joining.variants.store_variant(registration)
        progress.finished_rounds, progress.lost_rounds = command.finished_rounds, command.lost_rounds
        progress.planned_s, progress.emulated_s = command.planned_s, command.emulated_s
        progress.idle_rounds, progress.retraining_rounds_left = command.idle_rounds, command.retraining_rounds_left
        progress.tuning = TuningState(command.rate_factor, command.step_factor, command.weight_decay)
        self.trace.set_clock(command.trace_s, command.trace_round)
        steps.registry.command = command
        if network := self.steps.radio.network:
            network.links.set_active_cells(command.addresses.keys())
        self.steps.join_handler.joining.central_node_addresses.update(command.addresses)

    async def _send_report(self, report: pb.CellReport) -> None:
        contexts = []
        if steps := self.steps:
            registry = steps.registry
            for subnode_id, member in registry.members.items():
                if (context := serialize_member(member)) != registry.reported_contexts.get(subnode_id):
                    registry.reported_contexts[subnode_id] = context
                    contexts.append(context)
            measured, report.lacks_global = steps.resources.measurements.pop_measurements()
            report.measured.update(measured)
            report.unmeasured.update(
                {
                    unmeasured_id: reason
                    for unmeasured_id, reason in steps.cell.round.uploads.training.measurement_failures.items()
                    if unmeasured_id in registry.members
                }
            )
            report.tally.update(vars(steps.radio.pop_counters()))
            report.emulated_s = steps.radio.get_time_s()
        report.trace_size = len(trace_lines := self.trace.drain_lines())
        await self.backhaul.send(report, memoryview(b"".join((trace_lines, *contexts))))

    async def _handle_join_request(
        self, steps: StepExecutor, link: Link, request: FramedMessage[pb.JoinRequest], invitation: Invitation | None
    ) -> None:
        """S1101: ask the management node for the subnode's cell and id, then admit or redirect the subnode."""
        join_request, registry = request.body, steps.registry
        if join_request.settings_only:
            return await steps.join_handler.serve_session(link, request, invitation)
        invited_id = invitation.subnode if invitation else ""
        camping_request = pb.CampingRequest(
            subnode=invited_id or join_request.subnode,
            identity=INVITED_IDENTITY if invited_id else hashlib.sha256(join_request.identity).hexdigest(),
            private_data=join_request.private_data,
            invited_at=invitation.issued_at if invitation else None,
        )
        response = await self._request_camping(camping_request)
        if not (response.HasField("cell") and response.cell == self._node.cell):
            return await link.send(
                FramedMessage.from_body(pb.Redirection(subnode=response.subnode, address=response.address))
            )
        try:
            if response.subnode in registry.members or not response.is_member:
                registry.register_expected_subnode(response.subnode, not join_request.private_data, response.supervised)
                named_request = pb.JoinRequest(subnode=response.subnode)
                named_request.MergeFrom(join_request)
                await steps.join_handler.serve_session(link, FramedMessage.from_body(named_request), invitation)
        finally:
            self.backhaul.send_notification(pb.StreamEnded(subnode=response.subnode))

    async def _request_camping(self, request: pb.CampingRequest) -> pb.CampingAnswer:
        """Send the camping `request`. If the subnode disconnects before the response, release its shard."""

        def release_shard(future: asyncio.Future[pb.CampingAnswer]) -> None:
            if not (future.cancelled() or future.exception()) and future.result().address == self._node.address:
                self.backhaul.send_notification(pb.StreamEnded(subnode=future.result().subnode))

        query_task = asyncio.ensure_future(self.backhaul.send_query(request, pb.CampingAnswer))
        try:
            return await asyncio.shield(query_task)
        except ManagerRefusalError as refusal:
            raise JoinRejectedError(str(refusal)) from None
        except asyncio.CancelledError:
            query_task.add_done_callback(release_shard)
            raise
