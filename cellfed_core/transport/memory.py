"""The in-memory back end, and the virtual clock that it runs on."""

import asyncio
import selectors
from typing import Any

from cellfed_core.protocol.framing import FramedMessage, ProtocolError
from cellfed_core.transport.link import BroadcastCache, Link, LinkClosedError, LinkHandler


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """An event loop that advances its clock to the next timer instead of sleeping."""

    def __init__(self) -> None:
        self._clock = _ClockSelector()
        super().__init__(self._clock)
        self._clock_resolution = 1e-7  # seconds; exceeds the float rounding error after years of virtual time

    def time(self) -> float:
        return self._clock.now


class _ClockSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("the simulation is deadlocked: every node is waiting for another")
        self.now += timeout
        return []


class MemoryLink:
    """One end of an in-memory `Link`."""

    peer: "MemoryLink"

    def __init__(self) -> None:
        self._inbox: list[FramedMessage] = []  # a list, since an empty deque takes 760 bytes
        self._waiter: asyncio.Future[None] | None = None
        self._max_payload_bytes = 0
        self._closed = False
        self._loop = asyncio.get_running_loop()

    async def send(self, message: FramedMessage) -> None:
        if self._closed:
            raise LinkClosedError("the link is closed")
        self.peer.enqueue_message(message)

    def enqueue_message(self, message: FramedMessage) -> None:
        """Add `message` to this end's receive queue."""
        self._inbox.append(message)
        self._wake_receiver()

    async def receive_message(self) -> FramedMessage:
        while not self._inbox:
            if self._closed:
                raise LinkClosedError("the link is closed")
            self._waiter = asyncio.Future(loop=self._loop)
            await self._waiter
        message = self._inbox.pop(0)
        if len(message.payload) > self._max_payload_bytes:
            raise ProtocolError(
                f"a payload of {len(message.payload)} bytes exceeds the limit of {self._max_payload_bytes}"
            )
        return message

    def limit_payload(self, max_bytes: int) -> None:
        self._max_payload_bytes = max_bytes

    def close(self) -> None:
        for link in (self, self.peer):
            link._closed = True
            link._wake_receiver()

    def _wake_receiver(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)


class MemoryServer:
    """The in-memory counterpart of a gRPC server: each new link starts a handler on its server end."""

    def __init__(self, accept: LinkHandler) -> None:
        self._accept = accept
        self._handlers: dict[asyncio.Future[Any], None] = {}

    async def open_link(self) -> Link:
        """Create a link pair, start the handler on the server end, and return the client end."""
        client_link, server_link = MemoryLink(), MemoryLink()
        client_link.peer, server_link.peer = server_link, client_link
        handler = asyncio.ensure_future(self._accept(server_link))
        self._handlers[handler] = None
        handler.add_done_callback(self._handlers.pop)
        handler.add_done_callback(lambda _: server_link.close())
        return client_link

    def stop(self) -> None:
        for handler in self._handlers:
            handler.cancel()


class MemoryBroadcastBus:
    """An in-memory `Transmitter` and `Receiver`."""

    def __init__(self) -> None:
        self._cache = BroadcastCache()

    async def grant_access(self, run_id: str, subnode_id: str) -> str:
        return "memory"

    async def revoke_access(self, run_id: str, subnode_id: str) -> None:
        pass

    async def publish_message(self, channel: str, message: FramedMessage) -> bool:
        self._cache.add(message)
        return True

    async def subscribe_to_channel(self, url: str, channel: str, max_payload_bytes: int) -> None:
        """Do nothing: every published message is already in the shared cache."""

    async def receive_message(self, digest: int) -> FramedMessage | None:
        return self._cache.get(digest)
