"""The gRPC client that connects to a node."""

import asyncio
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from cellfed_core.errors import CellfedError
from cellfed_core.security.keys import get_validity_error
from cellfed_core.transport.addresses import TLS_PREFIX, uses_tls
from cellfed_core.transport.grpc_link import CHANNEL_OPTIONS, GrpcLink, translate_grpc_error
from cellfed_core.transport.link import Link, LinkClosedError
from cellfed_core.transport.liveness import HEARTBEAT_INTERVAL_S

_CLIENT_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
# A TLS connection's first call takes four round trips, each of which may wait in a slow link's queue.
CALL_TIMEOUT_S = 20


class GrpcClient:
    """One connection, which carries a stream for each subnode of the process."""

    def __init__(self, address: str, server_name: str, authority: str, token: str) -> None:
        self._address, self._server_name, self._authority = address, server_name, authority
        self._uses_tls = uses_tls(address)
        self._metadata = (("authorization", f"Bearer {token}"),)
        self._channel: grpc.aio.Channel | None = None
        self._connect_task: asyncio.Task[grpc.aio.Channel] | None = None
        self._heartbeat_task: asyncio.Task[None] | None = None
        self.bulk_send_lock = asyncio.Lock()

    async def get_channel(self) -> grpc.aio.Channel:
        """Return a channel to a healthy server. Concurrent callers share one connection attempt."""
        if self._channel and self._channel.get_state() == grpc.ChannelConnectivity.READY:
            return self._channel
        if not self._connect_task or self._connect_task.done():
            self._connect_task = asyncio.create_task(self._connect_channel())
            self._connect_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._connect_task)

    async def _connect_channel(self) -> grpc.aio.Channel:
        await self.close()
        channel = self._open_channel()
        try:
            await _check_health(channel, CALL_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            await channel.close()
            raise self._build_connection_error(error.details() or "") from None
        self._channel, self._heartbeat_task = channel, asyncio.create_task(_send_heartbeats(channel))
        return channel

    def _open_channel(self) -> grpc.aio.Channel:
        target = self._address.removeprefix(TLS_PREFIX)
        if not self._uses_tls:
            return grpc.aio.insecure_channel(target, _CLIENT_OPTIONS)
        # The certificate names the role, so that it is valid for any address of the node.
        options = [*_CLIENT_OPTIONS, ("grpc.ssl_target_name_override", self._server_name)]
        return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(self._authority.encode()), options)

    def _build_connection_error(self, details: str) -> Exception:
        if "CERTIFICATE_VERIFY_FAILED" in details:
            key_mismatch_message = f"the node at {self._address} uses different keys; see `cellfed invite`"
            return CellfedError(get_validity_error(self._authority) or key_mismatch_message)
        may_require_tls = not self._uses_tls and not ("refused" in details or "Deadline" in details)
        hint = f" without TLS; try {TLS_PREFIX}{self._address}" if may_require_tls else ""
        return LinkClosedError(f"no node responds at {self._address}{hint}")

    async def open_link(self, method: str) -> Link:
        """Open a bidirectional stream to the gRPC path `method`."""
        call: Any = (await self.get_channel()).stream_stream(method)(metadata=self._metadata)

        async def write(frame: bytes) -> None:
            try:
                await call.write(frame)
            except (grpc.RpcError, asyncio.InvalidStateError):
                await call.read()  # raises the server's reason, if it gave one
                raise

        return GrpcLink(call.read, write, call.cancel, self.bulk_send_lock)

    async def call_unary(self, method: str, request: Message) -> bytes:
        """Send `request` to the unary gRPC path `method`, and return the serialized response."""
        try:
            unary: Any = (await self.get_channel()).unary_unary(method)
            return bytes(await unary(request.SerializeToString(), metadata=self._metadata, timeout=CALL_TIMEOUT_S))
        except LinkClosedError as error:
            raise CellfedError(str(error)) from None
        except grpc.aio.AioRpcError as error:
            raise CellfedError(str(translate_grpc_error(error))) from None

    async def close(self) -> None:
        channel, self._channel = self._channel, None
        if self._heartbeat_task:
            self._heartbeat_task.cancel()
        if channel:
            await channel.close()


async def _check_health(channel: grpc.aio.Channel, timeout_s: float) -> None:
    await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=timeout_s)


async def _send_heartbeats(channel: grpc.aio.Channel) -> None:
    """Send periodic health checks on `channel`.

    gRPC sends no pings while it receives, so a server whose data is buffered in a proxy would otherwise see no traffic.
    """
    while True:
        await asyncio.sleep(HEARTBEAT_INTERVAL_S)
        with suppress(grpc.aio.AioRpcError):
            await _check_health(channel, HEARTBEAT_INTERVAL_S)
