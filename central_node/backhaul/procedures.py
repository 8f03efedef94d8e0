"""The central node procedures that differ in a multi-cell run."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from cellfed_core.config import Scenario
from cellfed_core.coordination.backhaul import Command, encode_model
from cellfed_core.coordination.manager_client import ManagerRefusalError
from cellfed_core.coordination.member import Member, deserialize_members
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.reports.models import ModelFileWriter
from cellfed_core.coordination.variants.registry import Variant
from cellfed_core.errors import JoinRejectedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.protocol.layout import Vectors
from cellfed_core.protocol.model_specs import has_local_scaling
from cellfed_core.tracing.writer import TraceWriter
from cellfed_core.transport.link import LinkClosedError, Transmitter
from central_node.backhaul.link import Backhaul
from central_node.evaluation.decisions import OtherCells, SubnodeTest
from central_node.link.session import Session
from central_node.membership.joining import JoinProcedures
from central_node.membership.member_registry import MemberRegistry, SessionState
from central_node.membership.supervision import SubnodeSupervisor

SynchronizeCells = Callable[[pb.CellReport], Awaitable[Command]]
"""Sends a report in the middle of a step, and returns the next command once every cell has reported."""


class CellMemberRegistry(MemberRegistry):
    """The members of one cell. Statistics over all cells come from the management node's commands."""

    def __init__(self, cell: int, scenario: Scenario, progress: Progress, trace: TraceWriter) -> None:
        super().__init__({}, (), scenario, SubnodeSupervisor(()), progress, trace)
        self.cell, self.command = cell, pb.CellCommand()
        self.leaving_ids: set[str] = set()
        """Members that a target cell has acknowledged but that are not yet released."""
        self.reported_contexts: dict[str, bytes] = {}
        """Each member's serialized record, as last sent to the management node."""
        self._adopted_ids: set[str] = set()

    def compute_active_census(self) -> pb.Census:
        return self.command.census

    def compute_active_median_loss(self) -> float | None:
        return self.command.median_loss if self.command.HasField("median_loss") else None

    def register_expected_subnode(self, subnode_id: str, has_shard: bool, is_supervised: bool) -> None:
        """Allow `subnode_id` to join, with a shard if `has_shard`, and under supervision if `is_supervised`."""
        if has_shard:
            self.shards[subnode_id] = 0
        if is_supervised:
            self.supervision.subnodes.add(subnode_id)

    def adopt_member(self, member: Member, is_supervised: bool) -> None:
        """Add the handed-over `member`, supervised if `is_supervised`. Its join blocks until it is unblocked."""
        self.evict_member(member.id)
        member.cell, self._members[member.id] = self.cell, member
        self._adopted_ids.add(member.id)
        self.register_expected_subnode(member.id, not member.private_data, is_supervised)

    def unblock_adopted_members(self) -> set[str]:
        """Unblock and return the adopted ids. Blocking orders handover commands before arrivals in the trace."""
        adopted_ids, self._adopted_ids = self._adopted_ids, set()
        self.notify_change()
        return adopted_ids

    def close(self) -> None:
        """Close all sessions, and unblock pending joins so that those subnodes also reconnect."""
        super().close()
        self.unblock_adopted_members()

    def evict_member(self, subnode_id: str) -> None:
        """End the session of `subnode_id` and discard its state in this cell."""
        self.leaving_ids.add(subnode_id)
        if session := self.connected.get(subnode_id):
            session.terminate_stream("it belongs to another cell")
        for mapping in (self._members, self.shards, self.reported_contexts, self.disconnect_times):
            mapping.pop(subnode_id, None)
        for ids in (self.leaving_ids, self._adopted_ids, self.supervision.subnodes):
            ids.discard(subnode_id)

    async def lease_member(
        self, request: pb.JoinRequest, is_excluded: Callable[[str], bool], invited_id: str = ""
    ) -> Member:
        """Lease an id for `request`; raise `LinkClosedError`, forcing a reconnect, if the subnode was handed over."""
        was_member = request.subnode in self.members
        await self.wait_until(lambda: request.subnode not in self._adopted_ids)
        member = (
            await super().lease_member(request, is_excluded, invited_id)
            if self._is_still_served(request.subnode, was_member)
            else None
        )
        if member is None or not self._is_still_served(member.id, was_member):
            raise LinkClosedError
        member.cell = self.cell
        return member

    def admit_session(self, session: Session) -> None:
        if existing_member := self._members.get(session.id):
            existing_member.group = session.member.group
        super().admit_session(session)

    def _is_still_served(self, subnode_id: str, was_member: bool) -> bool:
        return subnode_id not in self.leaving_ids and (subnode_id in self.members or not was_member)

    def record_session_end(self, session: Session, state: SessionState) -> None:
        if session.id not in self.leaving_ids:
            super().record_session_end(session, state)


@dataclass
class CellJoining(JoinProcedures):
    """The join procedure of one cell. The management node chooses the model specs, so that class indices agree."""

    backhaul: Backhaul = field(kw_only=True)

    async def choose_model_spec(self, session: Session) -> pb.Blueprint:
        request = pb.SubnodeProfile(subnode=session.id, profile=session.profile, is_newcomer=True)
        try:
            return (await self.backhaul.send_query(request, pb.BuildRequest)).blueprint
        except ManagerRefusalError as refusal:
            raise JoinRejectedError(str(refusal)) from None

    def save_profile(self, session: Session, variant: Variant) -> None:
        if has_local_scaling(variant.model.blueprint):
            self.backhaul.send_notification(pb.SubnodeProfile(subnode=session.id, profile=session.profile))


@dataclass
class RemoteCells(OtherCells):
    """Exchanges test results with the other cells, through the management node."""

    synchronize_cells: SynchronizeCells
    has_neighbours: bool

    async def fetch_members(self, members: Mapping[str, Member], tests: Sequence[SubnodeTest]) -> Mapping[str, Member]:
        if not self.has_neighbours:
            return members
        neighbour_ids = {neighbour for test in tests for neighbour in test.session.neighbours} - members.keys()
        command = await self.synchronize_cells(pb.CellReport(subnodes=sorted(neighbour_ids), awaits_decision=True))
        return {member.id: member for member in deserialize_members(command.payload)} | dict(members)

    async def grant_switches(self, priorities: Mapping[str, float], max_count: int | None) -> Collection[str]:
        if max_count is None:
            return priorities
        return (
            await self.synchronize_cells(pb.CellReport(switch_priorities=priorities, awaits_decision=True))
        ).body.subnodes


class FinalModels(ModelFileWriter):
    """Collects final models for the management node, which writes the run directory. Shared models are sent once."""

    def __init__(self) -> None:
        self._models: dict[tuple[object, ...], tuple[Variant, Vectors, pb.FinalModel]] = {}

    def delete_partial_files(self) -> None:
        self._models.clear()

    def save_model_file(self, variant: Variant, subnode_id: str | None, model: Vectors, state: pb.SavedState) -> None:
        key = variant.id, *map(id, model.values()), state.SerializeToString()
        empty_message = pb.FinalModel(variant=variant.id, saved_state=state if state.ByteSize() else None)
        *_, final_model = self._models.setdefault(key, (variant, model, empty_message))
        if subnode_id is None:
            final_model.is_global = True
        else:
            final_model.subnodes.append(subnode_id)

    async def send_models(self, backhaul: Backhaul) -> None:
        """Send and discard all collected models over `backhaul`."""
        while self._models:
            _, (variant, model, final_model) = self._models.popitem()
            headers, payload = encode_model(variant.layout, model)
            final_model.parts.extend(headers)
            await backhaul.send(final_model, payload)


@dataclass
class CellTransmitter:
    """Prefixes Redis user names with the cell, so that no cell modifies another cell's users."""

    transmitter: Transmitter
    cell: int

    async def grant_access(self, run_id: str, subnode_id: str) -> str:
        return await self.transmitter.grant_access(run_id, f"{self.cell}/{subnode_id}")

    async def revoke_access(self, run_id: str, subnode_id: str) -> None:
        await self.transmitter.revoke_access(run_id, f"{self.cell}/{subnode_id}")

    async def publish_message(self, channel: str, message: FramedMessage) -> bool:
        return await self.transmitter.publish_message(channel, message)
