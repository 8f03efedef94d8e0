"""The central node's end of one subnode's stream. Only one procedure uses it at a time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto

from google.protobuf.message import Message

from cellfed_core.coordination.member import Member
from cellfed_core.errors import JoinRejectedError, escape_unprintable
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import NO_PAYLOAD, BodyType, FramedMessage, ProtocolError
from cellfed_core.radio.emulator import RadioEmulator, SubnodeLink
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter
from cellfed_core.transport.link import Link, LinkClosedError
from cellfed_core.transport.memory import VirtualTimeLoop
from central_node.link.deadline import SharedTimeout

log = logging.getLogger("cellfed")

MAX_UNEXPECTED_MESSAGES = 32
# Each concurrent procedure uses about 10 kB, which would dominate peak memory if few of many subnodes are selected.
MAX_CONCURRENT_PROCEDURES = 5000
MAX_REASON_LENGTH = 500
FINAL_MESSAGE_TIMEOUT_S = 2.0
BROKEN_STREAM_REASON = "its stream failed"
EMPTY_PROFILE = pb.DataProfile()


class IdInUseError(JoinRejectedError):
    """Another subnode holds the id in the JoinRequest."""


class EndCause(Enum):
    """The reason category for the end of a session."""

    PLANNED = auto()
    BROKEN = auto()
    TIMED_OUT = auto()
    REFUSED = auto()


class Session:
    """The connection state of one subnode, with traced and charged send and receive operations."""

    def __init__(self, link: Link, member: Member, radio: RadioEmulator, trace: TraceWriter, deadline_s: float) -> None:
        self.link, self.member, self.id = link, member, member.id
        self.radio_link = SubnodeLink(member.id)
        self.resources = pb.Resources()
        self.profile = EMPTY_PROFILE
        self.model_cache_change = pb.HOLDING_NOTHING
        """A change in the subnode's cached models that the management node has not been informed of yet."""
        self.delivered_versions: dict[str, int] = {}
        """The last delivered bundle version, by model type."""
        self.neighbours: dict[str, float] = {}
        """The weights of similar subnodes, by id, from the last delivery of trial models."""
        self.knows_test_period = False
        self.max_rows: int | None = None
        """The maximum aggregation weight, in rows, that the subnode's invitation allows."""
        self.opened_at = asyncio.get_running_loop().time()
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.end_cause = EndCause.PLANNED
        self.on_end: Callable[[Session], None] = lambda _: None
        self.background_task: asyncio.Task[None] | None = None
        """A procedure that may continue past its round. Other procedures wait for it."""
        self._radio, self._trace, self._deadline_s = radio, trace, deadline_s
        self._round, self._shared_timeout = 0, SharedTimeout()
        self._on_virtual_clock = isinstance(asyncio.get_running_loop(), VirtualTimeLoop)
        self._outbox: list[tuple[FramedMessage, str]] = []
        self._announcements: list[pb.Announcement] = []
        self._repairable_messages: dict[int, tuple[FramedMessage, str, bool]] = {}

    def cap_row_count(self, row_count: int) -> int:
        """Return `row_count`, limited to `max_rows`."""
        return min(row_count, self.max_rows or row_count)

    def enqueue_message(self, message: FramedMessage, step: str) -> None:
        """Queue `message` for unicast before the next message, traced under `step`."""
        self._radio.reserve_downlink((self.radio_link,), message.size)
        self._outbox.append((message, step))

    def announce_publication(self, message: FramedMessage, step: str, announcement: pb.Announcement) -> None:
        """Attach the `announcement` of the published `message` to the next message. Its `lost` emulates a loss."""
        is_lost = announcement.lost
        self._announcements.append(announcement)
        self._repairable_messages[message.digest] = message, step, is_lost
        if is_lost:
            self._radio.reserve_downlink((self.radio_link,), message.size)

    async def send(
        self, body: Message, step: str, round: int, is_counted: bool = True, payload: memoryview = NO_PAYLOAD
    ) -> None:
        """Send queued messages, then `body` with `payload`. If not `is_counted`, `body` is not charged or counted."""
        announcements, self._announcements, self._round = self._announcements, [], round
        message, queued, self._outbox = FramedMessage.from_body(body, payload, round, announcements), self._outbox, []
        # A simulated subnode receives its instruction before the airtime elapses, so that a round's subnodes can train
        # as one stack. Its response is read, timed and traced afterwards.
        is_delayed = self._on_virtual_clock and self.radio_link.conditions is not None
        if is_sent := is_delayed and isinstance(body, pb.TrainingInstruction):
            for queued_message in (*(queued_message for queued_message, _ in queued), message):
                await self.link.send(queued_message)
        for queued_message, queued_step in queued:
            await self._transmit_message(queued_message, queued_step, is_sent=is_sent)
        await self._transmit_message(message, step, is_counted, is_counted=is_counted, is_sent=is_sent)

    async def send_request(
        self, body: Message, step: str, round: int, response_type: type[BodyType], response_step: str = ""
    ) -> FramedMessage[BodyType]:
        """Send `body`, and return the response of `response_type`, traced under `response_step` or else `step`."""
        await self.send(body, step, round)
        response = await self.receive_message((response_type,))
        await self._radio.charge_uplink(self.radio_link, response, response_step or step)
        return response.expect_body_type(response_type)

    async def receive_message(self, message_types: tuple[type[Message], ...], modelled_s: float = 0.0) -> FramedMessage:
        """Return the next message of one of `message_types`, handling repairs and activations meanwhile.

        The caller traces and charges the message. `modelled_s` extends the timeout on a virtual clock.
        """
        # The deadline is in real time; a virtual clock also advances by the modelled training time.
        extra_s = modelled_s * self._on_virtual_clock
        unexpected_count = 0
        while unexpected_count < MAX_UNEXPECTED_MESSAGES:
            with self._shared_timeout.limit_duration(self._deadline_s + extra_s):
                message = await self.link.receive_message()
            body = message.body
            is_stale = isinstance(body, pb.LocalModelUpload) and message.envelope.round != self._round
            if isinstance(body, message_types) and not is_stale:
                self._repairable_messages.clear()
                return message
            if isinstance(body, pb.ActivationReport):
                await self._radio.charge_uplink(self.radio_link, message, "")
                self.member.record_activation(body)
                unexpected_count += 1  # bounds a subnode that sends nothing else
                continue
            if isinstance(body, pb.RepairRequest) and body.digest in self._repairable_messages:
                missed_message, step, is_lost = self._repairable_messages.pop(body.digest)
                await self._radio.charge_uplink(self.radio_link, message, step, is_charged=is_lost)
                await self._transmit_message(missed_message, step, is_charged=is_lost, repair=True)
                continue
            await self._radio.charge_uplink(self.radio_link, message, "", is_charged=False)
            if isinstance(body, pb.Refusal):
                raise JoinRejectedError(body.reason[:MAX_REASON_LENGTH])
            unexpected_count += 1
            stale_reason = f"a stale or repeated upload, of round {message.envelope.round}"
            self.record_rejection(
                stale_reason if isinstance(body, pb.LocalModelUpload) else f"an unexpected {type(body).__name__}"
            )
        raise ProtocolError("too many unexpected messages")

    def record_rejection(self, reason: str) -> None:
        """Trace a Rejected event with `reason`."""
        self._trace.record_event("Rejected", "", CENTRAL_NODE_NAME, [self.id], reason=reason)

    async def run_procedure(self, procedure: Callable[["Session"], Awaitable[object]]) -> None:
        """Run `procedure` on this session. A link, timeout or protocol error terminates only this session."""
        task = self.background_task
        if task and not task.done() and task is not asyncio.current_task():
            await asyncio.wait([task])
        try:
            await procedure(self)
        except LinkClosedError:
            self.terminate_stream(BROKEN_STREAM_REASON, EndCause.BROKEN)
        except TimeoutError:
            self.terminate_stream(f"no response within {self._deadline_s:g} s", EndCause.TIMED_OUT)
        except (JoinRejectedError, ProtocolError) as error:
            await self.reject_subnode(str(error))

    async def reject_subnode(self, reason: str) -> None:
        """Trace and log `reason`, send it in a Refusal, and terminate the session."""
        self.record_rejection(reason)
        log.warning("%s was rejected: %s", escape_unprintable(self.id), escape_unprintable(reason))
        await self.send_final_message(pb.Refusal(reason=reason))

    async def send_final_message(self, final_message: pb.Refusal | pb.Completion) -> None:
        """Try to send `final_message`, then terminate the session."""
        with suppress(LinkClosedError, TimeoutError):
            async with asyncio.timeout(FINAL_MESSAGE_TIMEOUT_S):
                framed_message = FramedMessage.from_body(final_message, round=self._round)
                await self._transmit_message(framed_message, "", is_charged=False)
        end_cause = EndCause.REFUSED if isinstance(final_message, pb.Refusal) else EndCause.PLANNED
        self.terminate_stream(final_message.reason, end_cause)

    def terminate_stream(self, reason: str, end_cause: EndCause = EndCause.PLANNED) -> None:
        """Close the link and record `reason` and `end_cause`. Later calls have no effect."""
        if not self.ended.done():
            self.end_cause = end_cause
            self.ended.set_result(reason)
            self._outbox.clear()
            self._repairable_messages.clear()
            self._shared_timeout.close()
            self.link.close()
            self.on_end(self)

    async def _transmit_message(
        self,
        message: FramedMessage,
        step: str,
        is_charged: bool = True,
        repair: bool = False,
        is_counted: bool = True,
        is_sent: bool = False,
    ) -> None:
        if self.ended.done():
            raise LinkClosedError
        self._radio.charge_downlink((self.radio_link,), message, step, is_charged, repair=repair, is_counted=is_counted)
        if is_charged and self.radio_link.conditions:
            await self._radio.sleep_charged_time(self.radio_link)
        if is_sent:
            return
        if self._on_virtual_clock:  # An in-memory link never blocks, so it needs no timeout.
            return await self.link.send(message)
        with self._shared_timeout.limit_duration(self._deadline_s):
            await self.link.send(message)


def filter_connected(sessions: Iterable[Session]) -> list[Session]:
    """Return those of `sessions` that have not ended."""
    return [session for session in sessions if not session.ended.done()]


async def run_for_sessions(sessions: Iterable[Session], procedure: Callable[[Session], Awaitable[object]]) -> None:
    """Run `procedure` concurrently on all connected `sessions`, until each has finished or disconnected."""
    tasks = [asyncio.create_task(session.run_procedure(procedure)) for session in filter_connected(sessions)]
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        raise


async def run_in_batches(sessions: Sequence[Session], procedure: Callable[[Session], Awaitable[object]]) -> None:
    """Like `run_for_sessions`, with at most MAX_CONCURRENT_PROCEDURES of `sessions` at a time."""
    for start in range(0, len(sessions), MAX_CONCURRENT_PROCEDURES):
        await run_for_sessions(sessions[start : start + MAX_CONCURRENT_PROCEDURES], procedure)
