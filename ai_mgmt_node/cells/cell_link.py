"""The management node's end of the stream to one central node."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

from google.protobuf.message import Message

from cellfed_core.config import Scenario
from cellfed_core.coordination.backhaul import MAX_REPORT_BYTES, MessageBatch, Report
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import NO_PAYLOAD, FramedMessage, ProtocolError
from cellfed_core.tracing.writer import format_central_name
from cellfed_core.transport.link import Link, LinkClosedError

REPORT_PART_TYPES = (pb.HandoverRequest, pb.HandoverAcknowledgement, pb.HandoverComplete, pb.CellSum)
# Other message types only synchronize the nodes or fill the run directory, and are not charged.
CHARGED_MESSAGE_TYPES = (
    *(pb.ModelRequest, pb.DeliveryPlan, pb.FederatedModelDelivery, pb.LocalModelRelay, pb.AggregationResult),
    *(pb.VariantRegistration, pb.ManagerReady, pb.ResourceRequest, pb.ResourcePlan, pb.GlobalModel, pb.ContextRelease),
    *REPORT_PART_TYPES,
)


class CellLink:
    """The management node's end of the backhaul stream."""

    def __init__(self, link: Link, hello: pb.CellHello, scenario: Scenario) -> None:
        self.cell, self.name, self.address = hello.cell, format_central_name(hello.cell), hello.address
        self.loss_reason = ""
        self.variant_count = 0
        """The number of variants that this central node has been sent."""
        self.charged_bytes = 0
        """Bytes charged in both directions since the round loop last reset the counter."""
        self._link, self._queued_messages = link, list[FramedMessage]()
        self._uploads: list[FramedMessage] = []
        """The round's uploads. They are deferred until CELL_STEP_COLLECT, so that only acknowledged ones count."""
        self._reports = asyncio.Queue[Report | None]()
        link.limit_payload(max(MAX_REPORT_BYTES, 8 * scenario.limits.payload_bytes))

    async def receive_messages(
        self, handle_request: Callable[["CellLink", FramedMessage], Iterable[FramedMessage]]
    ) -> None:
        """Queue reports and answer requests with `handle_request` until the stream ends."""
        preceding: list[FramedMessage] = []
        try:
            with suppress(LinkClosedError, ProtocolError):
                while not self.loss_reason:
                    message = self._charge_bytes(await self._link.receive_message())
                    if isinstance(body := message.body, pb.CellReport):
                        self._reports.put_nowait(MessageBatch(body, message.payload, preceding))
                        preceding = []
                    elif isinstance(body, pb.LocalModelRelay) and not body.catch_up:
                        self._uploads.append(message)
                    elif isinstance(body, (*REPORT_PART_TYPES, pb.PublishedModel)) or (
                        isinstance(body, pb.SubnodeProfile) and body.is_applicant
                    ):
                        preceding.append(message)
                    elif not self.loss_reason:
                        for response in list(handle_request(self, message)):
                            await self._link.send(self._charge_bytes(response))
        finally:
            self.disconnect("its stream failed")

    def queue_message(self, body: Message, payload: memoryview = NO_PAYLOAD) -> FramedMessage:
        """Queue `body` and `payload` to be sent with the next command, and return the framed message."""
        self._queued_messages.append(message := self._charge_bytes(FramedMessage.from_body(body, payload)))
        return message

    async def send_command(self, command: pb.CellCommand, payload: memoryview = NO_PAYLOAD) -> Report | None:
        """Send the queued messages and `command` with `payload`; return the report, or None if the link is lost."""
        messages, self._queued_messages = [*self._queued_messages, FramedMessage.from_body(command, payload)], []
        try:
            for message in messages if not self.loss_reason else ():
                await self._link.send(message)
        except LinkClosedError:
            self.disconnect("its stream failed")
        report = None if self.loss_reason and self._reports.empty() else await self._reports.get()
        if report and command.step == pb.CELL_STEP_COLLECT:
            report.preceding, self._uploads = self._uploads + report.preceding, []
        if command.step == pb.CELL_STEP_EXCHANGE:
            self.charged_bytes += command.ByteSize() + (report.body.ByteSize() if report else 0)
        return report

    async def send_dismissal(self, reason: str) -> None:
        """Send CELL_STEP_DISMISS with `reason`, which makes the central node exit, then disconnect."""
        with suppress(LinkClosedError, TimeoutError):
            async with asyncio.timeout(1):
                await self._link.send(FramedMessage.from_body(pb.CellCommand(step=pb.CELL_STEP_DISMISS, reason=reason)))
        self.disconnect(reason)

    def disconnect(self, reason: str) -> None:
        """Close the link and record `reason`, unless the link is already lost."""
        if not self.loss_reason:
            self.loss_reason = reason
            self._reports.put_nowait(None)
            self._link.close()

    def _charge_bytes(self, message: FramedMessage) -> FramedMessage:
        self.charged_bytes += message.size if isinstance(message.body, CHARGED_MESSAGE_TYPES) else 0
        return message
