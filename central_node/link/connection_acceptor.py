"""Accepts a subnode's stream and validates its JoinRequest."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cellfed_core.coordination.manager_client import ManagerDisconnectedError
from cellfed_core.errors import JoinRejectedError, escape_unprintable
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage, ProtocolError
from cellfed_core.protocol.version import describe_protocol_mismatch
from cellfed_core.security.invitations import Invitation
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter
from cellfed_core.transport.link import JOIN_REQUEST_TIMEOUT_S, Link, LinkClosedError
from central_node.link.session import MAX_REASON_LENGTH, IdInUseError

log = logging.getLogger("cellfed")

TRAINING_ENDED_REASON = "training has ended"

JoinCallback = Callable[[Link, FramedMessage[pb.JoinRequest], Invitation | None], Awaitable[None]]


class ConnectionAcceptor:
    """Rate-limits incoming streams and passes valid JoinRequests to the join callback."""

    def __init__(self, joins_per_second: int, timeout_s: float | None = None) -> None:
        """`timeout_s` bounds how long a stream waits while the acceptor is closed."""
        self.joins_per_second, self._timeout_s = joins_per_second, timeout_s
        self.is_run_finished = False
        self._join_callback: JoinCallback | None = None
        self._trace: TraceWriter | None = None
        self._opened_event = asyncio.Event()
        self._join_second = self._join_count = 0

    def start_accepting(self, join_callback: JoinCallback, trace: TraceWriter | None = None) -> None:
        """Start passing streams to `join_callback`, and recording refusals in `trace`."""
        self._join_callback, self._trace = join_callback, trace
        self._opened_event.set()

    def close(self) -> None:
        """Block new streams until the next `start_accepting`, or send them a Completion if the run has finished."""
        self._join_callback = None
        if not self.is_run_finished:
            self._opened_event.clear()

    async def accept_link(self, link: Link, invitation: Invitation | None = None) -> None:
        """Serve the stream `link`, authenticated by `invitation`. A subnode reconnects if it closes without a reply."""
        subnode_id = invitation.subnode if invitation else ""
        with suppress(LinkClosedError, TimeoutError, ManagerDisconnectedError):
            try:
                if self._is_join_rate_allowed():
                    async with asyncio.timeout(JOIN_REQUEST_TIMEOUT_S):
                        first_message = await link.receive_message()
                    async with asyncio.timeout(self._timeout_s):
                        await self._opened_event.wait()
                    subnode_id = subnode_id or getattr(first_message.body, "subnode", "")
                    request = _validate_join_request(first_message)
                    if self.is_run_finished:
                        await link.send(FramedMessage.from_body(pb.Completion(reason=TRAINING_ENDED_REASON)))
                    elif self._join_callback:
                        await self._join_callback(link, request, invitation)
            except (JoinRejectedError, ProtocolError) as error:
                log.warning("a subnode was rejected: %s", escape_unprintable(str(error)))
                self._record_refusal(subnode_id, str(error))
                refusal = pb.Refusal(reason=str(error), id_in_use=isinstance(error, IdInUseError))
                await link.send(FramedMessage.from_body(refusal))

    def _record_refusal(self, subnode_id: str, reason: str) -> None:
        """Trace a JoinRefused event. `subnode_id` is unvalidated, so it is a field and not a destination."""
        if self._trace:
            fields = {"subnode": subnode_id[:MAX_REASON_LENGTH], "reason": reason[:MAX_REASON_LENGTH]}
            self._trace.record_event("JoinRefused", "S1101", CENTRAL_NODE_NAME, (), **fields)

    def _is_join_rate_allowed(self) -> bool:
        second = int(asyncio.get_running_loop().time())
        self._join_count = 1 + (self._join_count if second == self._join_second else 0)
        self._join_second = second
        return self._join_count <= self.joins_per_second


def _validate_join_request(first_message: FramedMessage) -> FramedMessage[pb.JoinRequest]:
    if not isinstance(first_message.body, pb.JoinRequest):
        raise ProtocolError("a stream begins with a JoinRequest")
    if mismatch := describe_protocol_mismatch(first_message.body.protocol_version, "the subnode", "the central node"):
        raise JoinRejectedError(mismatch)
    return first_message.expect_body_type(pb.JoinRequest)
