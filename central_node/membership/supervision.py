"""Replays a round if continuing without a subnode would change the result or lose its model."""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from cellfed_core.coordination.member import Member
from cellfed_core.coordination.replay import MAX_REPLAYS, ReplayRequiredError
from cellfed_core.errors import CellfedError
from central_node.link.session import EndCause, Session

log = logging.getLogger("cellfed")

MAX_FINALIZATION_REPLAYS = 3


class SubnodeSupervisor:
    """Interrupts the round loop when a required subnode disconnects or loses its state."""

    def __init__(self, subnodes: Collection[str]) -> None:
        self.subnodes = set(subnodes)
        """Ids of the subnodes that were launched with the run and are restarted if they exit."""
        self.collects_models = False
        """True during finalization if only the subnodes hold their final models."""
        self._replay_counts = Counter[int]()
        self._round_task: asyncio.Task[None] | None = None
        self._cause: Exception | None = None

    @contextmanager
    def monitor_current_task(self) -> Iterator[None]:
        """Raise a subnode failure as an exception in the current task, at whichever await it is suspended."""
        task = self._round_task = asyncio.current_task()
        self._cause, self.collects_models = None, False
        try:
            yield
        except asyncio.CancelledError:
            if self._cause and task and not task.uncancel():
                raise self._cause from None
            raise
        finally:
            self._round_task = None

    def handle_session_end(
        self, session: Session, registered_member: Member | None, was_active: bool, finished_rounds: int
    ) -> None:
        """Replay or fail the round if the ended `session` is required. `registered_member` is not yet marked absent."""
        is_supervised, replay_count = session.id in self.subnodes, self._replay_counts[finished_rounds]
        is_returning = registered_member and registered_member.absent_since is None and not was_active
        if session.end_cause is EndCause.REFUSED and is_supervised and is_returning:
            self._interrupt_rounds(
                CellfedError(f"the run cannot continue without {session.id}: {session.ended.result()}")
            )
        elif session.end_cause is not EndCause.BROKEN or self._cause:
            return
        elif is_supervised and replay_count >= MAX_REPLAYS:
            self._interrupt_rounds(
                CellfedError(f"the stream of {session.id} fails repeatedly in round {finished_rounds + 1}")
            )
        elif is_supervised or (self.collects_models and was_active and replay_count < MAX_FINALIZATION_REPLAYS):
            self._replay_counts[finished_rounds] += 1
            self._interrupt_rounds(ReplayRequiredError(f"{session.id} disconnected"))

    def handle_lost_state(self, subnode: str, reason: str, finished_rounds: int) -> None:
        """If `subnode` is supervised, roll back to a checkpoint before `finished_rounds`, reporting `reason`."""
        if subnode in self.subnodes:
            self._interrupt_rounds(ReplayRequiredError(reason, before_round=finished_rounds))

    def _interrupt_rounds(self, cause: Exception) -> None:
        if self._round_task and not self._cause:
            self._cause = cause
            self._round_task.cancel()
