"""The direct topology, in which the management node's handler is called inside the central node's process."""

from collections import deque

from ai_mgmt_node.service.node import ManagementNode
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.transport.link import Link


class DirectLink:
    """An in-process `Link` that passes each message to a `ManagementNode` and queues its responses."""

    def __init__(self, node: ManagementNode) -> None:
        self._node = node
        self._responses: deque[FramedMessage] = deque()

    async def open_link(self) -> Link:
        return self

    async def send(self, message: FramedMessage) -> None:
        self._responses.extend(self._node.handle_message(message))

    async def receive_message(self) -> FramedMessage:
        return self._responses.popleft()

    def limit_payload(self, max_bytes: int) -> None:
        """Ignore `max_bytes`: payloads are not copied, so no limit is needed."""

    def close(self) -> None:
        self._responses.clear()
