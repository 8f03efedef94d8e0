"""The run's members, the state of each connected subnode, and the shard leases.

    JOINING -> AWAITING_START -> STARTING ------> ACTIVE      an initial subnode
    JOINING -> CATCHING_UP -> READY ------------> ACTIVE      a newcomer; CATCHING_UP is optional
    JOINING -> READY ---------------------------> ACTIVE      a returning member

A subnode can disconnect in any state. A member is then marked absent, and any other subnode's record is discarded.
"""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from itertools import chain

from cellfed_core.config import Scenario
from cellfed_core.coordination.member import (
    INVITED_IDENTITY,
    MAX_ID_LENGTH,
    RECLAIM_TIMEOUT_S,
    Member,
    compute_census,
    compute_median_loss,
    find_id_error,
)
from cellfed_core.coordination.progress import Progress
from cellfed_core.errors import JoinRejectedError, escape_unprintable, suggest_choice
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter
from central_node.link.session import EndCause, IdInUseError, Session
from central_node.membership.supervision import SubnodeSupervisor

log = logging.getLogger("cellfed")

MIN_CREDENTIAL_BYTES = 16
ROW_COUNT_FIELDS = ("training_rows", "validation_rows", "test_rows")


class SessionState(Enum):
    """The stage of a connected subnode in the join procedure."""

    JOINING = auto()
    AWAITING_START = auto()
    """The subnode waits for the other initial subnodes."""
    STARTING = auto()
    CATCHING_UP = auto()
    READY = auto()
    """The subnode becomes active at the next round boundary."""
    ACTIVE = auto()


class MemberRegistry:
    """Tracks the members and their sessions, and leases the `shards` to them."""

    def __init__(
        self,
        members: dict[str, Member],
        shards: Sequence[str],
        scenario: Scenario,
        supervision: SubnodeSupervisor,
        progress: Progress,
        trace: TraceWriter,
    ) -> None:
        self._members, self._connected = members, dict[str, Session]()
        self._states: dict[str, SessionState] = {}
        self._by_state: dict[SessionState, dict[str, Session]] = {state: {} for state in SessionState}
        self.members: Mapping[str, Member] = members
        """Every subnode that was ever admitted, by id."""
        self.connected: Mapping[str, Session] = self._connected
        self.active = self.get_sessions_in_state(SessionState.ACTIVE)
        self.shards = {shard: index for index, shard in enumerate(shards)}
        self.supervision = supervision
        self.disconnect_times: dict[str, float] = {}
        """The event loop time at which the stream broke, for each member that is absent for that reason."""
        self._max_members, self._progress, self._trace = scenario.limits.subnodes, progress, trace
        self._privacy, self._is_continuous = scenario.privacy, scenario.is_continuous
        self._change_event = asyncio.Event()
        self._reclaim_deadline = asyncio.get_running_loop().time() + RECLAIM_TIMEOUT_S
        self._is_closed = False
        self._active_lists: tuple[list[Session], list[Member]] | None = None

    def get_sessions_in_state(self, state: SessionState) -> Mapping[str, Session]:
        """Return a live view of the sessions in `state`, by subnode id."""
        return self._by_state[state]

    def get_state(self, subnode_id: str) -> SessionState | None:
        """Return the session state of `subnode_id`, or None if it is not connected."""
        return self._states.get(subnode_id)

    def list_active_sessions(self) -> list[Session]:
        """Return the active sessions, sorted by subnode id. The list is cached and must not be modified."""
        return self._get_active_lists()[0]

    def list_active_members(self) -> list[Member]:
        """Return the members of `list_active_sessions`. The list is cached and must not be modified."""
        return self._get_active_lists()[1]

    def _get_active_lists(self) -> tuple[list[Session], list[Member]]:
        if self._active_lists is None:
            sessions = [self.active[subnode_id] for subnode_id in sorted(self.active)]
            self._active_lists = sessions, [session.member for session in sessions]
        return self._active_lists

    def compute_active_census(self) -> pb.Census:
        return compute_census(self.list_active_members(), self._privacy)

    def compute_active_median_loss(self) -> float | None:
        return compute_median_loss(self.list_active_members(), self._privacy)

    def notify_change(self) -> None:
        """Wake all tasks in `wait_for_change` and `wait_until`."""
        self._change_event.set()
        self._change_event.clear()

    async def wait_for_change(self) -> None:
        await self._change_event.wait()

    async def wait_until(self, condition: Callable[[], object], timeout_s: float | None = None) -> None:
        """Wait until `condition()` is true after a registry change, or return silently after `timeout_s` seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self.wait_for_change()

    async def lease_member(
        self, request: pb.JoinRequest, is_excluded: Callable[[str], bool], invited_id: str = ""
    ) -> Member:
        """Authenticate `request` and return a member record for its session.

        For a returning member it is a copy, so the stored record is unchanged until `admit_session`.

        Args:
            is_excluded: Returns True for a shard id that must not be leased.
            invited_id: The id in the subnode's personal invitation, or "".
        """
        for name, secret in (("a credential", request.credential), ("an identity", request.identity)):
            if len(secret) < MIN_CREDENTIAL_BYTES:
                raise JoinRejectedError(f"a join request needs {name} of at least {MIN_CREDENTIAL_BYTES} random bytes")
        credential, identity = (hashlib.sha256(secret).hexdigest() for secret in (request.credential, request.identity))
        if invited_id:
            if request.subnode not in ("", invited_id):
                raise JoinRejectedError(
                    f"its invitation is for the id {invited_id!r}, not {request.subnode[:MAX_ID_LENGTH]!r}"
                )
            identity = INVITED_IDENTITY
        subnode_id = invited_id or request.subnode or await self._find_free_shard(request, identity, is_excluded)
        if id_error := find_id_error(subnode_id):
            raise JoinRejectedError(id_error)
        if not request.private_data and subnode_id not in self.shards:
            raise JoinRejectedError(
                f"the data has no subnode {subnode_id!r}; {suggest_choice(subnode_id, self.shards)}"
            )
        if (existing_session := self.connected.get(subnode_id)) and existing_session.member.credential == credential:
            existing_session.terminate_stream("it opened a new stream", EndCause.BROKEN)
        await self.wait_until(lambda: subnode_id not in self.connected, RECLAIM_TIMEOUT_S)
        if subnode_id in self.connected:
            raise IdInUseError(f"another subnode is connected as {subnode_id!r}")
        if stored_member := self.members.get(subnode_id):
            if stored_member.identity == INVITED_IDENTITY and not invited_id:
                raise IdInUseError(
                    f"the id {subnode_id!r} belongs to the holder of its invitation; choose another --id"
                )
            if stored_member.identity not in ("", identity) and not invited_id:
                raise IdInUseError(
                    f"the id {subnode_id!r} belongs to a subnode with another $CELLFED_STATE; choose another --id"
                )
            return replace(stored_member, credential=credential, identity=identity)
        max_member_count = len(self.members) + len(self.connected) - len(self.active)
        if (
            max_member_count >= self._max_members
            and len(self.members.keys() | self.connected.keys()) >= self._max_members
        ):
            raise JoinRejectedError(f"the run already has {self._max_members} subnodes, which is limits.subnodes")
        return Member(subnode_id, credential, request.private_data, identity=identity)

    def register_session(self, session: Session) -> None:
        """Add `session` in the state JOINING, or end it if the registry is closed."""
        self._connected[session.id] = session
        session.on_end = self._unregister_session
        self.set_state(session, SessionState.JOINING)
        if self._is_closed:
            session.terminate_stream("the run is being reloaded")

    def set_state(self, session: Session, state: SessionState) -> None:
        """Move `session` to `state`, unless the session has ended."""
        if self._connected.get(session.id) is session:
            if previous_state := self._states.get(session.id):
                del self._by_state[previous_state][session.id]
            self._states[session.id], self._by_state[state][session.id] = state, session
            self._active_lists = None
            self.notify_change()

    def admit_session(self, session: Session) -> None:
        """Make `session` active. A returning member retains its record; a newcomer gets the largest active `age_s`."""
        if stored_member := self._members.get(session.id):
            reported_fields = {
                name: getattr(session.member, name) for name in ("credential", "identity", *ROW_COUNT_FIELDS)
            }
            if self._is_continuous and stored_member.period:  # It loads its current rows only at the next check.
                reported_fields |= {name: getattr(stored_member, name) for name in ROW_COUNT_FIELDS}
            session.member = replace(stored_member, **reported_fields, absent_since=None)
            self.disconnect_times.pop(session.id, None)
            if stored_member.absent_since is not None:
                self._trace.record_event("Returned", "", CENTRAL_NODE_NAME, [session.id])
                log.info("%s reconnected", escape_unprintable(session.id))
            if any(reported_fields[name] != getattr(stored_member, name) for name in ROW_COUNT_FIELDS):
                row_counts = {name: reported_fields[name] for name in ROW_COUNT_FIELDS}
                self._trace.record_event("RowsChanged", "", CENTRAL_NODE_NAME, [session.id], **row_counts)
                log.info("%s now has %d training rows", escape_unprintable(session.id), session.member.training_rows)
        elif self._states[session.id] is not SessionState.STARTING:
            active_ages_s = (active_session.member.age_s for active_session in self.active.values())
            session.member.age_s = max(active_ages_s, default=1.0)
        self._members[session.id] = session.member
        self.set_state(session, SessionState.ACTIVE)

    def mark_absent(self, subnode_id: str, reason: str) -> None:
        """Mark `subnode_id` absent from the current round, and trace a Left event with `reason`."""
        self._members[subnode_id].absent_since = self._progress.round
        self._trace.record_event("Left", "", CENTRAL_NODE_NAME, [subnode_id], reason=reason)

    def stop_recording_absences(self) -> None:
        self._is_closed = True

    def close(self) -> None:
        """End every session without a Completion message, so that the subnodes reconnect."""
        self._is_closed = True
        for session in list(self.connected.values()):
            session.terminate_stream("the run is being reloaded")

    async def _find_free_shard(self, request: pb.JoinRequest, identity: str, is_excluded: Callable[[str], bool]) -> str:
        if request.private_data:
            raise JoinRejectedError("a subnode with a private data file needs an id")
        remaining_s = self._reclaim_deadline - asyncio.get_running_loop().time()
        if remaining_s > 0:
            await self.wait_until(lambda: self.members.keys() <= self.connected.keys(), remaining_s)
        # Prefer a shard that was previously leased to this identity to one that was never leased.
        previous_shards = (
            member.id
            for member in self.members.values()
            if member.identity in ("", identity) and not member.private_data
        )
        unleased_shards = (shard for shard in self.shards if shard not in self.members)
        for shard in chain(previous_shards, unleased_shards):
            if shard not in self.connected and not is_excluded(shard):
                return shard
        cause = f"all {len(self.shards)} shards are leased" if self.shards else "the scenario has no data.path"
        raise JoinRejectedError(f"{cause}; provide a file with --data")

    def _unregister_session(self, session: Session) -> None:
        state = self._states.pop(session.id)
        del self._connected[session.id], self._by_state[state][session.id]
        self._active_lists = None
        if not self._is_closed:
            self.record_session_end(session, state)
        self.notify_change()

    def record_session_end(self, session: Session, state: SessionState) -> None:
        subnode_id, reason, was_active = session.id, session.ended.result(), state is SessionState.ACTIVE
        self.supervision.handle_session_end(
            session, self._members.get(subnode_id), was_active, self._progress.finished_rounds
        )
        if was_active:
            self.mark_absent(subnode_id, reason)
            log.info("%s left: %s", escape_unprintable(subnode_id), escape_unprintable(reason))
        elif session.end_cause in (EndCause.BROKEN, EndCause.TIMED_OUT):
            self._trace.record_event("JoinFailed", "", CENTRAL_NODE_NAME, [subnode_id], reason=reason)
            log.info("%s did not finish joining: %s", escape_unprintable(subnode_id), escape_unprintable(reason))
        if session.end_cause is EndCause.BROKEN and subnode_id in self._members:
            self.disconnect_times.setdefault(subnode_id, asyncio.get_running_loop().time())
