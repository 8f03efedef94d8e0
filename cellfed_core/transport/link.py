"""The interfaces between the nodes and the message transports."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeAlias

from cellfed_core.protocol.framing import FramedMessage


class LinkClosedError(Exception):
    """The peer disconnected or is unreachable. It may reconnect."""


class Link(Protocol):
    """An ordered, bidirectional stream of messages."""

    async def send(self, message: FramedMessage) -> None: ...

    async def receive_message(self) -> FramedMessage: ...

    def limit_payload(self, max_bytes: int) -> None:
        """Reject payloads above `max_bytes` before allocating memory for them. The initial limit is 0."""

    def close(self) -> None: ...


LinkFactory: TypeAlias = Callable[[], Awaitable[Link]]
LinkHandler: TypeAlias = Callable[[Link], "Awaitable[Any]"]


class Transmitter(Protocol):
    """The central node's side of broadcast and multicast."""

    async def grant_access(self, run_id: str, subnode_id: str) -> str:
        """Return the URL with which only `subnode_id` can subscribe to the channels of `run_id`."""

    async def revoke_access(self, run_id: str, subnode_id: str) -> None: ...

    async def publish_message(self, channel: str, message: FramedMessage) -> bool:
        """Publish `message` on `channel`, and return whether it was sent. True does not imply reception."""


class Receiver(Protocol):
    """The subnodes' side of broadcast and multicast. One instance serves every subnode in a process."""

    async def subscribe_to_channel(self, url: str, channel: str, max_payload_bytes: int) -> None: ...

    async def receive_message(self, digest: int) -> FramedMessage | None:
        """Return the announced message with `digest`, or None if it was missed."""


class BroadcastCache:
    """Recent broadcast messages by digest. Several subnodes may read each one, so eviction is by age only."""

    MAX_MESSAGES = 256
    MAX_BYTES = 64 << 20

    def __init__(self) -> None:
        self._messages: dict[int, FramedMessage] = {}
        self.get = self._messages.get

    def add(self, message: FramedMessage) -> None:
        """Cache `message`, and evict stale messages and those over the size limits."""
        round_number = message.envelope.round
        for digest in [
            digest for digest, cached in self._messages.items() if not 0 <= round_number - cached.envelope.round <= 1
        ]:
            del self._messages[digest]
        self._messages[message.digest] = message
        while len(self._messages) > self.MAX_MESSAGES or self._exceeds_byte_limit(round_number):
            del self._messages[next(iter(self._messages))]

    def _exceeds_byte_limit(self, round_number: int) -> bool:
        return (
            sum(len(cached.payload) for cached in self._messages.values() if cached.envelope.round != round_number)
            > self.MAX_BYTES
        )


JOIN_REQUEST_TIMEOUT_S = 10.0
