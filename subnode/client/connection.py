"""Orders a subnode's incoming messages from the unicast stream and the broadcast bus."""

from google.protobuf.message import Message

from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import NO_PAYLOAD, FramedMessage
from cellfed_core.transport.link import Link, Receiver


class Connection:
    """A subnode's link to the central node, merged with the broadcasts that are announced on it."""

    def __init__(self, link: Link, receiver: Receiver) -> None:
        self.link = link
        self.round = 0
        self._receiver = receiver
        self._ready_messages: list[FramedMessage] = []
        self._deferred_messages: list[FramedMessage] = []

    async def send(self, body: Message, payload: memoryview = NO_PAYLOAD) -> None:
        """Send `body` and `payload`, tagged with the current round."""
        await self.link.send(FramedMessage.from_body(body, payload, self.round))

    async def receive_message(self) -> FramedMessage:
        """Return the next message. Announced broadcasts are returned before the message that announces them."""
        if not self._ready_messages:
            control_message = (
                self._deferred_messages.pop(0) if self._deferred_messages else await self.link.receive_message()
            )
            self.round = control_message.envelope.round
            for announcement in control_message.envelope.announcements:
                broadcast_message = (
                    None if announcement.lost else await self._receiver.receive_message(announcement.digest)
                )
                self._ready_messages.append(broadcast_message or await self._request_repair(announcement.digest))
            self._ready_messages.append(control_message)
        return self._ready_messages.pop(0)

    async def _request_repair(self, digest: int) -> FramedMessage:
        await self.send(pb.RepairRequest(digest=digest))
        while (message := await self.link.receive_message()).digest != digest and not isinstance(
            message.body, pb.Completion | pb.Refusal
        ):
            self._deferred_messages.append(message)
        return message
