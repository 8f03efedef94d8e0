"""A central node's side of each step that the management node commands."""

from collections.abc import Sequence
from dataclasses import dataclass

from cellfed_core.coordination.backhaul import Command, compute_backhaul_delay_s
from cellfed_core.coordination.tiers import is_global_round
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.storage.snapshots import Snapshot, SnapshotStore
from cellfed_core.transport.link import Transmitter
from central_node.assembly import CellResources
from central_node.backhaul.procedures import CellMemberRegistry, FinalModels
from central_node.handover.procedure import HandoverProcedure
from central_node.link.session import EndCause
from central_node.membership.join_handler import JoinHandler
from central_node.rounds.cell import Cell
from central_node.rounds.pending import restore_pending_uploads

# The steps that continue a round, during which the cell's clock runs independently.
MID_ROUND_STEPS = (
    pb.CELL_STEP_EXCHANGE,
    pb.CELL_STEP_PLAY,
    pb.CELL_STEP_ACCEPT,
    pb.CELL_STEP_COLLECT,
    pb.CELL_STEP_CONCLUDE,
    pb.CELL_STEP_PUBLISH,
)
# The fields of `Progress` that a cell adapts if it decodes its own private sums.
SUM_STATE_FIELDS = ("clip_norms", "update_exponents", "update_rms")


@dataclass
class StepExecutor:
    """Dispatches the management node's commands to this cell's procedures."""

    setup: pb.CellSetup
    resources: CellResources
    cell: Cell
    join_handler: JoinHandler
    registry: CellMemberRegistry
    handovers: HandoverProcedure
    files: FinalModels
    transmitter: Transmitter | None

    def __post_init__(self) -> None:
        self.radio, self.progress, self._tier = self.cell.round.radio, self.cell.round.progress, self.resources.tier
        self._pending_snapshots = SnapshotStore(self.resources.state_directory / "pending")
        self._sum_snapshots = SnapshotStore(self.resources.state_directory / "sums")
        self._concluded_round, self._lacks_bases = 0, self.setup.resumes

    def save_checkpoint(self, durable: bool) -> None:
        """Save the cell's model and its uploads in flight, if any, and flush them to disk if `durable`."""
        if self._tier:
            self._tier.save_checkpoint(durable)
        if self._tier and self.handovers.scenario.privacy.active_setting:
            sum_state = {name: getattr(self.progress, name) for name in SUM_STATE_FIELDS}
            self._sum_snapshots.save_snapshot(self._concluded_round, Snapshot(sum_state, {}), durable)
        if self.cell.round.uploads.pending or self._pending_snapshots.list_rounds():
            self._pending_snapshots.save_snapshot(
                self._concluded_round, self.cell.round.uploads.create_snapshot(), durable
            )

    async def execute_step(self, command: Command) -> pb.CellReport | None:
        """Execute `command`, and return the step-specific report fields, if any."""
        cell, body = self.cell, command.body
        if body.step not in MID_ROUND_STEPS:
            self.radio.set_clock(body.emulated_s)
        for release in command.get_bodies(pb.ContextRelease):
            self.handovers.release_context(release.subnode)
            if self._tier:
                self._tier.evict_subnode(release.subnode)
        match body.step:
            case pb.CELL_STEP_START:
                self._load_state(command)
                return await self._execute_cell_step(command)
            case pb.CELL_STEP_BOUNDARY:
                await self._run_round_boundary(command)
            case pb.CELL_STEP_ADMIT:
                await self.handovers.admit_handovers(command.get_bodies(pb.HandoverRequest))
            case pb.CELL_STEP_HAND_OVER:
                acknowledgements = command.get_bodies(pb.HandoverAcknowledgement)
                await self.handovers.send_handover_commands(acknowledgements, body.addresses)
            case pb.CELL_STEP_RECEIVE:
                await self.handovers.await_handover_completion(body.patience_s)
            case pb.CELL_STEP_END_ROUNDS:
                await cell.end_rounds()
            case pb.CELL_STEP_SUM if self._tier:
                await self._send_messages(self._tier.export_aggregate().to_messages())
            case pb.CELL_STEP_CLOSE:
                await self._close_run(command)
            case pb.CELL_STEP_COMPLETE:
                await cell.dismiss_subnodes()
            case _:
                return await self._execute_cell_step(command)
        return None

    async def _execute_cell_step(self, command: Command) -> pb.CellReport:
        report, body = await self.cell.execute_step(command), command.body
        await self._send_messages(report.preceding)
        if body.step == pb.CELL_STEP_COLLECT:
            report.body.length_s += compute_backhaul_delay_s(self.handovers.scenario, self._estimate_backhaul_bits())
        if body.result.aggregated or body.result.round_lost:
            self._concluded_round = self.progress.round
            if self.setup.checkpoints:
                self.save_checkpoint(body.durable)
        return report.body

    def _estimate_backhaul_bits(self) -> float:
        """Return the round's nominal backhaul traffic. That of a sum must not reveal the selection."""
        scenario, variants = self.handovers.scenario, self.resources.joining.variants
        if self._tier or scenario.sum_only_setting:
            variant = next(iter(variants.values()))
            model_bytes = sum(variant.layout[part].raw_size for part in variant.federated_parts)
            return 2 * 8 * model_bytes * is_global_round(scenario, self.progress.round)
        members = [session.member for session in self.cell.round.plan.selected]
        delivered = [*{member.variant for member in members}]  # One global model per variant.
        delivered += [member.variant for member in members if member.individualized]
        downlink_bits = sum(variants[variant_id].downlink_bits for variant_id in delivered)
        return downlink_bits + sum(member.uplink_load * variants[member.variant].uplink_bits for member in members)

    async def _send_messages(self, messages: Sequence[FramedMessage]) -> None:
        for message in messages:
            await self.handovers.backhaul.send(message.body, message.payload)

    def _load_state(self, command: Command) -> None:
        """A cell that rejoins, or has no checkpoint, starts from the global model with no upload in flight."""
        self._concluded_round = finished_rounds = self.progress.finished_rounds
        if self.setup.resumes and (snapshot := self._sum_snapshots.load_snapshot(finished_rounds)):
            for name in SUM_STATE_FIELDS:
                setattr(self.progress, name, snapshot.metadata[name])
        variant = next(iter(self.resources.joining.variants.values()))
        if self._tier and not self._tier.load_state(variant, finished_rounds, self.setup.resumes):
            self._tier.apply_global_model(command)
        elif self.setup.resumes and (snapshot := self._pending_snapshots.load_snapshot(finished_rounds)):
            self.cell.round.uploads.pending = restore_pending_uploads(snapshot)

    async def _run_round_boundary(self, command: Command) -> None:
        cell, body, orders = self.cell, command.body, command.get_bodies(pb.OperatorOrder)
        if self._lacks_bases:
            self._lacks_bases = False
            await cell.round.delivery.restore_bases(self.registry.list_active_sessions())
        for subnode_id in (
            revoked_id for order in orders if order.kind == pb.ORDER_KIND_REVOKE for revoked_id in order.subnodes
        ):
            if session := self.registry.connected.get(subnode_id):
                session.terminate_stream("it was revoked", EndCause.REFUSED)
            if self.transmitter:
                await self.transmitter.revoke_access(self.setup.run, subnode_id)
        for order in (order for order in orders if order.kind == pb.ORDER_KIND_TEST):
            cell.round.type_assigner.request_tests(
                self.registry.members[tested_id] for tested_id in order.subnodes if tested_id in self.registry.members
            )
        if body.opens_round:
            await cell.open_round(set(body.subnodes))
        await cell.arrivals.admit_ready_subnodes(body.at_once)
        if body.opens_round:
            handover_orders = [
                order for order in orders if order.kind in (pb.ORDER_KIND_HANDOVER, pb.ORDER_KIND_RETURN)
            ]
            await self.handovers.send_handover_requests(handover_orders, body.addresses, cell.round.uploads.pending)

    async def _close_run(self, command: Command) -> None:
        if self._tier and self._tier.apply_global_model(command):
            for session in self.registry.connected.values():
                session.delivered_versions, session.model_cache_change = {}, pb.HOLDING_NOTHING
        self.radio.record_arrivals([session.id for session in self.registry.list_active_sessions()])
        await self.cell.finalizer.close()
        await self.files.send_models(self.handovers.backhaul)
