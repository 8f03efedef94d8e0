"""S22: receives the uploads of one cell, and passes the valid ones to its accumulator."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from cellfed_core.protocol import pb
from cellfed_core.storage.snapshots import Snapshot
from central_node.link.session import Session, run_for_sessions
from central_node.membership.member_registry import MemberRegistry
from central_node.rounds.accumulators.base import Accumulator
from central_node.rounds.instructions import InstructionBuilder
from central_node.rounds.pending import PendingUpload, snapshot_pending_uploads
from central_node.rounds.planning import ResourceGrant, RoundPlan
from central_node.rounds.training import TrainingExchange, TrainingResult, validate_upload

InstructSubnode = Callable[[Session], Awaitable[pb.TrainingInstruction | None]]


@dataclass
class ReceivedUploads:
    """The accepted, rejected and lost uploads of a round, by subnode id."""

    uploads: dict[str, pb.LocalModelUpload] = field(default_factory=dict)
    rates_bps: dict[str, float] = field(default_factory=dict)
    staleness: dict[str, int] = field(default_factory=dict)
    """The staleness of each upload that is part of the cell's aggregate."""
    rejected: dict[str, str] = field(default_factory=dict)
    lost_count: int = 0


@dataclass
class UploadReceiver:
    """Accepts each upload on arrival, in the round that requested it. `buffered.py` lets uploads span rounds."""

    registry: MemberRegistry
    training: TrainingExchange
    instructions: InstructionBuilder
    accumulator: Accumulator
    received: ReceivedUploads = field(default_factory=ReceivedUploads)
    pending: dict[str, PendingUpload] = field(default_factory=dict)
    """The uploads in flight, by subnode id."""

    def begin_round(self) -> dict[str, ResourceGrant | None]:
        """Reset `received`, and return the grant of each subnode that is still training."""
        self.received = ReceivedUploads()
        return {upload.subnode: self.pending[upload.subnode].grant for upload in self.list_in_flight()}

    def restore_downlink_queues(self, plan: RoundPlan, busy: Sequence[Session]) -> None:
        """Queue the transmissions of `plan` after the models that are still being sent to `busy` subnodes."""
        downlinks = {session.member.cell: session.radio_link.downlink for session in plan.members} if busy else {}
        for session in busy:
            if downlink := downlinks.get(session.member.cell):
                downlink.free_at_s = max(downlink.free_at_s, self.pending[session.id].downlink_free_s)

    def schedule_training(self, plan: RoundPlan) -> float:
        """Schedule the training of `plan` after the tests. Return the seconds until an upload in flight, or 0."""
        self._synchronize_links(plan)
        return 0.0

    async def start_training(
        self, plan: RoundPlan, sessions: Sequence[Session], instruct: InstructSubnode, next_arrival_s: float
    ) -> None:
        """Send each of `sessions` the instruction from `instruct`. No upload arrives within `next_arrival_s`."""

        async def train_subnode(session: Session) -> None:
            if instruction := await instruct(session):
                round, count_bytes = instruction.version + 1, self.accumulator.count_dedicated_bytes
                result = await self.training.request_upload(session, instruction, "S24", round, count_bytes)
                await self._accept_upload(session, result, instruction)

        await run_for_sessions(sessions, train_subnode)
        self._synchronize_links(plan)

    def _synchronize_links(self, plan: RoundPlan) -> None:
        if self.training.radio.network:
            self.training.radio.synchronize_links([session.radio_link for session in plan.members])

    def list_in_flight(self) -> list[pb.UploadInFlight]:
        """Discard the uploads of subnodes that have disconnected, and return the others."""
        for upload in self.pending.values():
            if upload.exchange and upload.exchange.done():
                upload.exchange.result()  # Propagate errors that the subnode did not cause.
        self.pending = {
            subnode: upload
            for subnode, upload in self.pending.items()
            if subnode in self.registry.active and (upload.training_result or not upload.has_response)
        }
        return [
            pb.UploadInFlight(
                subnode=subnode,
                version=upload.instruction.version,
                arrival_s=(upload.planned_arrival_s or upload.arrival_s) if upload.has_response else None,
            )
            for subnode, upload in self.pending.items()
        ]

    async def accept_arrivals(self, subnodes: Sequence[str]) -> None:
        """Accept the uploads in flight of `subnodes`, in order. If it is empty, wait briefly for a response."""

    def get_executed_plan(self, plan: RoundPlan) -> RoundPlan:
        """Return `plan` with the subnodes whose uploads belong to this round."""
        return plan

    async def finish_rounds(self) -> None:
        """Drop the unacknowledged uploads in flight. The final models exclude them; the checkpoint retains them."""
        await asyncio.gather(*(upload.exchange for upload in self.pending.values() if upload.exchange))
        self.pending = {}

    def create_snapshot(self) -> Snapshot:
        return snapshot_pending_uploads(self.pending)

    async def _accept_upload(
        self, session: Session, result: TrainingResult, instruction: pb.TrainingInstruction, has_elapsed: bool = False
    ) -> None:
        """Transmit and validate the upload in `result`. If `has_elapsed`, its airtime has already been waited for."""
        member, (upload, transmission), received = session.member, result, self.received
        if not await self.training.transmit_upload(session, result, has_elapsed):
            received.lost_count += 1
        elif reason := validate_upload(member, upload.body) or await self.accumulator.add_upload(
            session, upload, instruction
        ):
            received.rejected[member.id] = reason
            session.record_rejection(reason)
        else:
            member.uplink_load = 8 * len(upload.payload) / (self.instructions.variants[member.variant].uplink_bits or 1)
            received.uploads[member.id], received.rates_bps[member.id] = upload.body, transmission.rate_bps
            received.staleness[member.id] = self.instructions.progress.finished_rounds - instruction.version
