"""A link over one gRPC stream, and the options that both ends share."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

import grpc

from cellfed_core.errors import CellfedError
from cellfed_core.protocol.framing import CHUNK_BYTES, MAX_FRAME_BYTES, FrameAssembler, FramedMessage
from cellfed_core.transport.link import LinkClosedError
from cellfed_core.transport.liveness import HEARTBEAT_INTERVAL_S

# gRPC's threads answer pings even while Python is training. The timeouts are only a fallback, since a reply may be
# queued behind megabytes of payload; liveness.py detects dead peers.
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
    ("grpc.keepalive_time_ms", HEARTBEAT_INTERVAL_S * 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.ping_timeout_ms", 600_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.max_frame_size", 2 << 20),
    ("grpc.http2.lookahead_bytes", 2 << 20),
    ("grpc.enable_channelz", 0),
]
_STREAM_ERRORS = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


def translate_grpc_error(error: Exception) -> Exception:
    """Convert the stream `error` to CellfedError if the call was rejected, or else to LinkClosedError."""
    if not isinstance(error, grpc.aio.AioRpcError):
        return LinkClosedError("the stream ended")
    is_rejected = error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED)
    return (CellfedError if is_rejected else LinkClosedError)(error.details())


class GrpcLink:
    """A `Link` that sends and receives frames over a gRPC stream."""

    def __init__(
        self,
        read: Callable[[], Awaitable[Any]],
        write: Callable[[bytes], Awaitable[None]],
        close: Callable[[], Any],
        bulk_send_lock: asyncio.Lock | None = None,
        backpressure_lock: asyncio.Lock | None = None,
    ) -> None:
        """Wrap a stream's `read`, `write` and `close` functions.

        Large payloads are sent one at a time under `bulk_send_lock`, and are not read while `backpressure_lock` is
        held. Both limit the number of models buffered in the relay.
        """
        self._read, self._write, self._close = read, write, close
        self._assembler = FrameAssembler(max_payload_bytes=0)
        self._send_lock = asyncio.Lock()
        self._bulk_send_lock, self._backpressure_lock = bulk_send_lock, backpressure_lock

    async def send(self, message: FramedMessage) -> None:
        is_bulk = len(message.payload) > CHUNK_BYTES
        async with self._send_lock, (is_bulk and self._bulk_send_lock) or nullcontext():
            try:
                for frame in message.iterate_frames():
                    await self._write(frame)
            except _STREAM_ERRORS as error:
                raise translate_grpc_error(error) from None
            except asyncio.CancelledError:
                _raise_if_only_the_call_was_cancelled()
                raise

    async def receive_message(self) -> FramedMessage:
        while True:
            try:
                frame = await self._read()
            except _STREAM_ERRORS as error:
                raise translate_grpc_error(error) from None
            except asyncio.CancelledError:
                _raise_if_only_the_call_was_cancelled()
                raise
            if not isinstance(frame, bytes):
                raise LinkClosedError("the stream ended")
            if message := self._assembler.feed_frame(frame):
                return message
            async with self._backpressure_lock or nullcontext():
                pass

    def limit_payload(self, max_bytes: int) -> None:
        self._assembler.max_payload_bytes = max_bytes

    def close(self) -> None:
        self._close()


def _raise_if_only_the_call_was_cancelled() -> None:
    """grpc.aio reports a closed call as if the calling task had been cancelled."""
    task = asyncio.current_task()
    if task and not task.cancelling():
        raise LinkClosedError("the stream was closed") from None
