"""A central node's end of the stream to the management node."""

import asyncio

from google.protobuf.message import Message

from cellfed_core.coordination.backhaul import MAX_REPORT_BYTES, Command, MessageBatch
from cellfed_core.coordination.manager_client import (
    ManagerClient,
    ManagerDisconnectedError,
    ManagerRefusalError,
    run_shielded,
)
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import NO_PAYLOAD, BodyType, FramedMessage
from cellfed_core.tracing.writer import TraceWriter
from cellfed_core.transport.link import Link, LinkClosedError

RESPONSE_TYPES = (
    *(pb.DeliveryPlan, pb.FederatedModelDelivery, pb.AggregationResult, pb.ManagerReady, pb.ResourcePlan),
    *(pb.CampingAnswer, pb.OperatorAnswer, pb.BuildRequest, pb.Refusal),
)


class ManagerLink:
    """The central node's end of the backhaul stream. As a `Link`, it carries requests and responses."""

    def __init__(self, link: Link) -> None:
        self.send, self.limit_payload, self.close = link.send, link.limit_payload, link.close
        self.commands = asyncio.Queue[Command]()
        self._link, self._responses = link, asyncio.Queue[FramedMessage | None]()
        link.limit_payload(MAX_REPORT_BYTES)

    async def receive_messages(self) -> None:
        """Queue incoming responses and commands; raise `LinkClosedError` when the stream ends."""
        preceding: list[FramedMessage] = []
        try:
            while True:
                message = await self._link.receive_message()
                if isinstance(body := message.body, RESPONSE_TYPES):
                    self._responses.put_nowait(message)
                elif not isinstance(body, pb.CellCommand):
                    preceding.append(message)
                elif body.step == pb.CELL_STEP_DISMISS:
                    raise CellfedError(body.reason)
                else:
                    self.commands.put_nowait(MessageBatch(body, message.payload, preceding))
                    preceding = []
        finally:
            self._responses.put_nowait(None)

    async def receive_message(self) -> FramedMessage:
        if (response := await self._responses.get()) is None:
            self._responses.put_nowait(None)
            raise LinkClosedError("the stream ended")
        return response


class Backhaul(ManagerClient):
    """The central node's client of the management node, extended with untraced requests."""

    def __init__(self, link: ManagerLink, trace: TraceWriter) -> None:
        super().__init__(link, trace, is_relay=True)
        self._notification_tasks: set[asyncio.Task[None]] = set()

    async def send(self, body: Message, payload: memoryview = NO_PAYLOAD) -> None:
        """Send `body` and `payload` without awaiting a response."""
        try:
            await self._link.send(FramedMessage.from_body(body, payload))
        except LinkClosedError:
            raise ManagerDisconnectedError from None

    def send_notification(self, body: Message) -> None:
        """Send `body` in a background task, for a synchronous caller."""
        self._notification_tasks.add(notification_task := asyncio.create_task(self.send(body)))
        notification_task.add_done_callback(self._notification_tasks.discard)
        notification_task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def send_query(self, body: Message, message_type: type[BodyType]) -> BodyType:
        """Send `body` untraced and return the response, which must be a `message_type`."""

        async def send_and_receive() -> BodyType:
            async with self._request_lock:
                await self.send(body)
                try:
                    response = await self._link.receive_message()
                except LinkClosedError:
                    raise ManagerDisconnectedError from None
            if isinstance(response.body, pb.Refusal):
                raise ManagerRefusalError(response.body.reason)
            return response.expect_body_type(message_type).body

        return await run_shielded(send_and_receive())
