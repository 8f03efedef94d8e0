"""S1101, S1102: handles a JoinRequest as an initial join, an attach during training, or a member's return."""

import asyncio
import logging
from dataclasses import dataclass

from cellfed_core.coordination.member import INVITED_IDENTITY, find_id_error
from cellfed_core.coordination.revocations import Revocations
from cellfed_core.coordination.variants.profiles import describe_column_mismatch, extract_column_schema
from cellfed_core.data.validation.duplicate_labels import reject_near_duplicates
from cellfed_core.errors import CellfedError, JoinRejectedError, escape_unprintable
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.radio.emulator import RadioEmulator
from cellfed_core.security.invitations import Invitation
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter
from cellfed_core.transport.link import Link
from central_node.link.session import BROKEN_STREAM_REASON, EndCause, Session
from central_node.membership.attach import AttachProcedure
from central_node.membership.initialization import CellInitializer
from central_node.membership.joining import JoinProcedures
from central_node.membership.member_registry import MemberRegistry, SessionState
from central_node.membership.scripted_events import EventScriptRunner

log = logging.getLogger("cellfed")

REVOKED_REASON = "it was revoked"


@dataclass
class JoinHandler:
    """Runs the join procedure for each new stream, and revokes subnodes."""

    deadline_s: float
    registry: MemberRegistry
    script: EventScriptRunner
    joining: JoinProcedures
    start: CellInitializer
    attach: AttachProcedure
    radio: RadioEmulator
    revocations: Revocations
    trace: TraceWriter

    def __post_init__(self) -> None:
        """Mark revoked members absent: a checkpoint may predate a revocation, and a resume must not wait for them."""
        for member in self.registry.members.values():
            if member.identity != INVITED_IDENTITY and self.revocations.is_revoked(
                member.id, self.joining.run_id, None
            ):
                self.registry.supervision.subnodes.discard(member.id)
                if member.absent_since is None:
                    self.registry.mark_absent(member.id, REVOKED_REASON)

    async def serve_session(
        self, link: Link, request: FramedMessage[pb.JoinRequest], invitation: Invitation | None
    ) -> None:
        """Handle `request`, which arrived on `link` with an optional `invitation`, and return when its session ends."""
        invited_id = invitation.subnode if invitation else ""

        def is_revoked(subnode_id: str) -> bool:
            return self.revocations.is_revoked(subnode_id, self.joining.run_id, invitation)

        def require_not_revoked(subnode_id: str) -> None:
            if is_revoked(subnode_id):
                raise JoinRejectedError(f"the id {subnode_id!r} has been revoked")

        require_not_revoked(invited_id or request.body.subnode)
        if request.body.settings_only:
            settings = pb.ResourceConfiguration(settings_json=self.joining.scenario.dump_subnode_settings())
            return await link.send(FramedMessage.from_body(settings))
        member = await self.registry.lease_member(
            request.body,
            lambda shard_id: self.script.has_left_permanently(shard_id) or is_revoked(shard_id),
            invited_id,
        )
        require_not_revoked(member.id)  # the id may have been revoked while the lease was pending
        member.keeps_versions = request.body.keeps_versions
        session = Session(link, member, self.radio, self.trace, self.deadline_s)
        session.max_rows = invitation.max_rows if invitation else None
        self.registry.register_session(session)
        try:
            await session.run_procedure(lambda _: self._run_join_procedure(session, request))
            await asyncio.shield(session.ended)
        finally:
            session.terminate_stream(BROKEN_STREAM_REASON, EndCause.BROKEN)

    def revoke_subnode(self, subnode_id: str) -> pb.RevokeResponse:
        """Revoke `subnode_id` and end its session. The subnode receives the reason when it reconnects."""
        if id_error := find_id_error(subnode_id):
            raise CellfedError(id_error)
        self.revocations.add_revocation(subnode_id, self.joining.run_id)
        self.registry.supervision.subnodes.discard(subnode_id)
        self.trace.record_event("Revoked", "", CENTRAL_NODE_NAME, [subnode_id])
        session = self.registry.connected.get(subnode_id)
        member = session.member if session else self.registry.members.get(subnode_id)
        if session:
            session.terminate_stream(REVOKED_REASON, EndCause.REFUSED)
        return pb.RevokeResponse(
            is_known=bool(member), has_shared_token=bool(member and member.identity != INVITED_IDENTITY)
        )

    async def _run_join_procedure(self, session: Session, request: FramedMessage[pb.JoinRequest]) -> None:
        if not await self.script.await_scripted_attach(session):
            return
        self.joining.assign_cell_and_group(session, request.body)
        await self.radio.charge_uplink(session.radio_link, request, "S1101")
        try:
            await self.joining.configure_resources(session, "S1102" if self.start.is_initialized else "S501")
            if session.member.private_data:
                self._validate_spellings(session)
        except JoinRejectedError as reason:
            self.start.record_rejection(session, str(reason))
            raise
        if not self.start.is_initialized and await self.start.await_initialization(session):
            return
        if stored_member := self.registry.members.get(session.id):
            self._validate_returning_member(session)
        await self.joining.send_group_numbers([session], "S1102")
        if stored_member:
            await self.joining.send_structure(session, "S1103")
        else:
            await self.attach.attach_subnode(session)
        self.registry.set_state(session, SessionState.READY)

    def _validate_spellings(self, session: Session) -> None:
        """Reject `session` if its id or one of its labels is a variant spelling of another subnode's.

        No node reads all private files, so only the central node can detect this.
        """
        waiting_sessions = self.registry.get_sessions_in_state(SessionState.AWAITING_START)
        settings = self.joining.scenario.data
        class_lists = [variant.model.blueprint.classes for variant in self.joining.variants.values()]
        class_lists += [peer_session.profile.classes for peer_session in (*waiting_sessions.values(), session)]
        try:
            reject_near_duplicates([*self.registry.members, *waiting_sessions, session.id], "ids", settings)
            reject_near_duplicates(
                dict.fromkeys(label for labels in class_lists for label in labels), "labels", settings
            )
        except CellfedError as error:
            raise JoinRejectedError(str(error)) from None

    def _validate_returning_member(self, session: Session) -> None:
        """Reject a returning member whose columns changed, and record its state loss. Its row counts may change."""
        member, profile = session.member, session.profile
        if (columns := extract_column_schema(profile, self.joining.scenario)) != (
            expected_columns := self.joining.variants[member.variant].columns
        ):
            raise JoinRejectedError(describe_column_mismatch(columns, expected_columns))
        if profile.state_is_lost:
            reason = f"the state that {member.id} saved in round {member.last_upload_round} is damaged or missing"
            self.trace.record_event("StateLost", "", CENTRAL_NODE_NAME, [member.id], reason=reason)
            if member.id not in self.registry.supervision.subnodes:
                log.warning("%s, so it continues from its remaining state", escape_unprintable(reason))
            self.registry.supervision.handle_lost_state(member.id, reason, self.joining.progress.finished_rounds)
