"""Admits newcomers and reconnecting members to the rounds, always at a round boundary."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from cellfed_core.coordination.manager_client import ManagerClient
from cellfed_core.coordination.member import RECONNECT_TIMEOUT_S, SUPERVISED_RECONNECT_TIMEOUT_S
from cellfed_core.coordination.progress import Progress
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import TraceWriter
from central_node.link.session import Session
from central_node.membership.catch_ups import CatchUpStore
from central_node.membership.member_registry import MemberRegistry, SessionState

ATTACH_GRACE_S = 0.25


@dataclass
class CatchUp:
    """A newcomer's catch-up training and, once it has finished, its upload."""

    due_s: float
    """The planned time at which the catch-up is due."""
    round: int
    upload: tuple[pb.LocalModelRelay, memoryview] | None = None


@dataclass
class AdmissionController:
    """Waits for joining and reconnecting subnodes, and admits those that are ready."""

    scripted_subnodes: Collection[str]
    """Subnodes admitted exactly when their catch-up is due, so that results do not depend on machine speed."""
    registry: MemberRegistry
    manager: ManagerClient
    progress: Progress
    trace: TraceWriter
    catch_up_store: CatchUpStore

    def __post_init__(self) -> None:
        self.catch_ups = WeakKeyDictionary[Session, CatchUp]()
        self.expected_absences: dict[str, str] = {}
        """The reason, by subnode id, why a member is not expected to reconnect after a restart."""

    async def admit_ready_subnodes(self, ignore_due_time: bool = False) -> None:
        """Admit ready subnodes and relay their catch-up uploads. `ignore_due_time` includes those not yet due."""
        for subnode, session in sorted(self.registry.get_sessions_in_state(SessionState.READY).items()):
            if session.ended.done() or (self._is_early(session) and not ignore_due_time):
                continue
            self.registry.admit_session(session)
            if subnode in self.scripted_subnodes:
                self.catch_up_store.record_end(subnode)
            if (catch_up := self.catch_ups.pop(session, None)) and catch_up.upload:
                relay, payload = catch_up.upload
                result = await self.manager.send_request(relay, "S22", pb.AggregationResult, payload)
                if result.aggregated:
                    session.member.last_upload_round = catch_up.round
                else:
                    self.trace.record_event(
                        "Rejected", "S23", self.manager.name, [subnode], reason=result.rejected[subnode]
                    )

    async def await_due_catch_ups(self) -> None:
        """Wait until all due catch-ups of scripted subnodes have finished."""
        catching_up = self.registry.get_sessions_in_state(SessionState.CATCHING_UP)
        due_sessions = [
            session
            for session in catching_up.values()
            if session.id in self.scripted_subnodes and not self._is_early(session)
        ]
        await self.registry.wait_until(
            lambda: not any(catching_up.get(session.id) is session for session in due_sessions)
        )

    async def await_newcomers(self) -> None:
        """Wait up to ATTACH_GRACE_S for joining subnodes, which would otherwise miss fast rounds. Exclude catch-ups."""
        joining = self.registry.get_sessions_in_state(SessionState.JOINING)
        if not (awaited_ids := set(joining)):
            return
        deadline = max(session.opened_at for session in joining.values()) + ATTACH_GRACE_S
        if (remaining_s := deadline - asyncio.get_running_loop().time()) > 0:
            await self.registry.wait_until(lambda: awaited_ids.isdisjoint(joining), remaining_s)

    async def await_members(self, report_waiting: Callable[[str], None]) -> None:
        """Wait for the members after a restart, so that the replayed round gives the same models.

        `report_waiting` receives a description of the wait.
        """
        expected = {subnode for subnode, member in self.registry.members.items() if member.absent_since is None}
        report_waiting(f"{len(expected)} subnodes to reconnect")
        await self.await_reconnections(expected, RECONNECT_TIMEOUT_S, "it did not reconnect after the restart")
        for subnode, session in sorted(self.registry.get_sessions_in_state(SessionState.READY).items()):
            if subnode in self.registry.members:  # Newcomers enter after the next round's events.
                self.registry.admit_session(session)

    async def await_reconnections(self, expected: set[str], timeout_s: float, absence_reason: str) -> None:
        """Wait until the `expected` members are ready. Mark those missing after `timeout_s` with `absence_reason`."""
        registry, ready = self.registry, self.registry.get_sessions_in_state(SessionState.READY)
        await registry.wait_until(lambda: registry.connected.keys() >= expected, timeout_s)
        supervised = (expected & registry.supervision.subnodes) - self.expected_absences.keys()
        await registry.wait_until(
            lambda: registry.connected.keys() >= supervised, SUPERVISED_RECONNECT_TIMEOUT_S - timeout_s
        )
        if missing := supervised - registry.connected.keys():
            raise CellfedError(
                f"{min(missing)} did not reconnect in {SUPERVISED_RECONNECT_TIMEOUT_S:g} s; continue with --resume"
            )
        await registry.wait_until(lambda: ready.keys() >= expected & registry.connected.keys())
        for subnode in sorted(expected - ready.keys()):
            registry.mark_absent(subnode, self.expected_absences.get(subnode, absence_reason))

    async def await_restarting_members(self) -> None:
        """Wait for recently disconnected members before finalization, since each may hold its model's only copy."""
        registry, now = self.registry, asyncio.get_running_loop().time()
        recently_disconnected = {
            subnode
            for subnode, disconnected_at in registry.disconnect_times.items()
            if disconnected_at + RECONNECT_TIMEOUT_S > now
        }
        await registry.wait_until(lambda: registry.connected.keys() >= recently_disconnected, RECONNECT_TIMEOUT_S)
        await registry.wait_until(
            lambda: (
                registry.get_sessions_in_state(SessionState.READY).keys()
                >= recently_disconnected & registry.connected.keys()
            )
        )

    def _is_early(self, session: Session) -> bool:
        catch_up = self.catch_ups.get(session)
        return bool(catch_up and session.id in self.scripted_subnodes and catch_up.due_s > self.progress.planned_s)
