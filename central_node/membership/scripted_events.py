"""Applies a scenario's [[events]], each exactly at its round, so that `run` and `simulate` agree."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial

from cellfed_core.config import Scenario
from cellfed_core.config.schema.federation import ALL_SUBNODES, Event
from cellfed_core.coordination.member import has_left_permanently, split_membership_actions
from cellfed_core.coordination.progress import Progress
from cellfed_core.protocol import pb
from cellfed_core.radio.emulator import RadioEmulator
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter
from central_node.link.session import Session, run_for_sessions
from central_node.membership.arrivals import AdmissionController
from central_node.membership.joining import JoinProcedures
from central_node.membership.member_registry import MemberRegistry, SessionState

# Maximum wait of a scripted attach for its subnode to connect.
CONNECT_TIMEOUT_S = 30.0
SCRIPTED_LEAVE_REASON = "it left, as the scenario says"


def list_scripted_newcomers(scenario: Scenario) -> list[str]:
    """Return the ids of the subnodes in `scenario` whose first event is an attach."""
    first_actions = {event.subnode: event.action for event in sorted(scenario.events, key=lambda event: -event.round)}
    return sorted(subnode for subnode, action in first_actions.items() if action == "attach")


@dataclass
class EventScriptRunner:
    """Applies scripted attach, leave and move events at round boundaries."""

    events: Sequence[Event]
    registry: MemberRegistry
    join_procedures: JoinProcedures
    admission_controller: AdmissionController
    radio: RadioEmulator
    progress: Progress
    trace: TraceWriter

    def __post_init__(self) -> None:
        self._last_opened_round = 0
        # If this round is replayed, subnodes that left permanently in it have already exited.
        leaving = (event.subnode for event in self.events if event.round == self.progress.round)
        self.admission_controller.expected_absences = {
            subnode_id: SCRIPTED_LEAVE_REASON
            for subnode_id in leaving
            if self._split_membership_actions(subnode_id)[1] == ["leave"]
        }

    @property
    def _last_started_round(self) -> int:
        """The last round whose events started. With several central nodes, `progress` is set after construction."""
        return max(self._last_opened_round, self.progress.finished_rounds)

    def has_left_permanently(self, subnode: str) -> bool:
        """Return True if `subnode` has left and has no later attach event."""
        return has_left_permanently(self.events, subnode, self._last_started_round)

    def is_absent(self, subnode: str) -> bool:
        """Return True if the latest attach or leave event of `subnode` is a leave."""
        return self._split_membership_actions(subnode)[0][-1:] == ["leave"]

    async def await_scripted_attach(self, session: Session) -> bool:
        """Wait until the attach event of `session` is due. Return False if the session ended instead."""
        await self.registry.wait_until(
            lambda: session.ended.done() or self._split_membership_actions(session.id)[1][:1] != ["attach"]
        )
        if self.has_left_permanently(session.id):
            await session.send_final_message(pb.Completion(reason=SCRIPTED_LEAVE_REASON))
        return not session.ended.done()

    async def apply_round_events(self, remote_subnodes: Container[str] = ()) -> None:
        """Apply this round's events before admitting newcomers. Skip `remote_subnodes`, of other central nodes."""
        is_first_round, self._last_opened_round = not self._last_opened_round, self.progress.round
        if is_first_round:
            await self._await_unfinished_newcomers()
        for event in (
            event
            for event in self.events
            if event.round == self._last_started_round and event.subnode not in remote_subnodes
        ):
            session = self.registry.active.get(event.subnode)
            if event.action == "attach":
                await self._apply_attach(event.subnode)
            elif event.action == "leave":
                await self._apply_leave(event.subnode)
            elif event.subnode == ALL_SUBNODES:
                await run_for_sessions(self.registry.list_active_sessions(), partial(self._apply_move, event))
            elif session:
                await run_for_sessions([session], partial(self._apply_move, event))
        await self.admission_controller.await_due_catch_ups()

    async def await_final_catch_ups(self) -> None:
        """After the last round, wait for due catch-ups, so that machine speed does not affect the membership."""
        if not self._last_opened_round:
            await self._await_unfinished_newcomers()
        await self.admission_controller.await_due_catch_ups()

    async def _await_unfinished_newcomers(self) -> None:
        """After a resume, wait until the newcomers that were catching up have restarted their jobs."""
        for subnode in sorted({event.subnode for event in self.events}):
            if not self.is_absent(subnode) and self.admission_controller.catch_up_store.load_unfinished_job(subnode):
                await self._apply_attach(subnode)

    async def _apply_leave(self, subnode: str) -> None:
        """Disconnect `subnode`, even if it is a newcomer that is still catching up."""
        self.admission_controller.catch_up_store.record_end(subnode)
        if (session := self.registry.connected.get(subnode)) and self.has_left_permanently(subnode):
            await session.send_final_message(pb.Completion(reason=SCRIPTED_LEAVE_REASON))
        elif session:
            # The subnode reconnects and waits for its next attach event.
            session.terminate_stream(SCRIPTED_LEAVE_REASON)

    def _split_membership_actions(self, subnode: str) -> tuple[list[str], list[str]]:
        return split_membership_actions(self.events, subnode, self._last_started_round)

    async def _apply_attach(self, subnode: str) -> None:
        registry = self.registry
        registry.notify_change()
        await registry.wait_until(lambda: subnode in registry.connected, CONNECT_TIMEOUT_S)
        await registry.wait_until(
            lambda: registry.get_state(subnode) not in (SessionState.JOINING, SessionState.AWAITING_START)
        )

    async def _apply_move(self, event: Event, session: Session) -> None:
        duration = {"over_rounds": event.over_rounds} if event.over_rounds > 1 else {}
        self.trace.record_event(
            "Moved", "", CENTRAL_NODE_NAME, [session.id], surroundings=event.surroundings, **duration
        )
        if self.join_procedures.scenario.streams_generated_rows:  # Each MonitoringRequest lists the moves.
            return
        session.member.surroundings, session.member.has_untested_move = event.surroundings, True
        self.radio.update_link_conditions([session.radio_link])
        await self.join_procedures.configure_resources(session, "")
        await self.join_procedures.choose_variant(session)  # The new data may contain a new class.
        await self.join_procedures.send_structure(session, "")
