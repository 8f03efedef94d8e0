"""Messages, each an envelope with a payload, and their serialization as frames."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Generic, cast

import numpy as np
import xxhash
from google.protobuf.message import DecodeError, Message
from typing_extensions import TypeVar

from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb

CHUNK_BYTES = 1 << 20
MAX_FRAME_BYTES = 16 << 20
NO_PAYLOAD = memoryview(b"")

# Large chunks are framed and read in place, which saves two copies each way. Their protobuf prefix is the field's tag
# and a three-byte varint, so the data is aligned for float32.
_MIN_LARGE_CHUNK_BYTES, _LARGE_PREFIX_BYTES = 1 << 14, 4
_CHUNK_TAG = pb.RawFrame(chunk=b"-").SerializeToString()[0]
_BODY_FIELDS = {
    getattr(pb, field.message_type.name): field.name
    for field in pb.Envelope.DESCRIPTOR.oneofs_by_name["body"].fields
    if field.message_type
}


Body = TypeVar("Body", bound=Message, default=Message, covariant=True)
BodyType = TypeVar("BodyType", bound=Message)


class ProtocolError(CellfedError):
    """The peer sent a message that violates the protocol."""


class FramedMessage(Generic[Body]):
    """An envelope with its payload. Neither may be modified, since sender and receiver share them in a simulation."""

    def __init__(self, envelope: pb.Envelope, payload: memoryview = NO_PAYLOAD, header: bytes | None = None) -> None:
        field = envelope.WhichOneof("body")
        if field is None:
            raise ProtocolError("an envelope has no body")
        self.envelope = envelope
        self.body: Body = getattr(envelope, field)
        self.payload = payload
        self.header = envelope.SerializeToString() if header is None else header
        self.size = _compute_frames_size(len(self.header), len(payload))
        """The total size of all frames, in bytes."""

    @staticmethod
    def from_body(
        body: BodyType, payload: memoryview = NO_PAYLOAD, round: int = 0, announcements: Sequence[pb.Announcement] = ()
    ) -> "FramedMessage[BodyType]":
        """Wrap `body` and `payload` in an envelope for `round`, with `announcements` attached."""
        envelope = pb.Envelope()
        envelope.round, envelope.payload_size = round, len(payload)
        getattr(envelope, _BODY_FIELDS[type(body)]).CopyFrom(body)
        if announcements:
            envelope.announcements.extend(announcements)
        return FramedMessage(envelope, payload)

    def expect_body_type(self, body_type: type[BodyType]) -> "FramedMessage[BodyType]":
        """Return this message, or raise ProtocolError if its body is not a `body_type`."""
        if not isinstance(self.body, body_type):
            raise ProtocolError(f"received a {type(self.body).__name__} instead of a {body_type.__name__}")
        return cast("FramedMessage[BodyType]", self)

    @cached_property
    def digest(self) -> int:
        hasher = xxhash.xxh3_64(self.header)
        hasher.update(self.payload)
        return hasher.intdigest()

    def iterate_frames(self) -> Iterator[bytes]:
        """Yield the serialized `Frame`s of this message."""
        for start in range(0, max(len(self.payload), 1), CHUNK_BYTES):
            chunk, header = self.payload[start : start + CHUNK_BYTES], b"" if start else self.header
            if (size := len(chunk)) >= _MIN_LARGE_CHUNK_BYTES:
                prefix = bytes((_CHUNK_TAG, size & 0x7F | 0x80, size >> 7 & 0x7F | 0x80, size >> 14))
                yield b"".join((prefix, chunk, pb.RawFrame(envelope=header).SerializeToString()))
            else:
                yield pb.RawFrame(chunk=bytes(chunk), envelope=header).SerializeToString()


class FrameAssembler:
    """Reassembles a stream of frames into messages."""

    def __init__(self, max_payload_bytes: int) -> None:
        self.max_payload_bytes = max_payload_bytes
        self._partial_message: FramedMessage | None = None
        self._received_bytes = 0

    def feed_frame(self, frame: bytes) -> FramedMessage | None:
        """Consume `frame`, and return the message if it is now complete, or else None."""
        chunk, envelope, header = _parse_frame(frame)
        if envelope is not None:
            # A new envelope discards an incomplete message, whose sender may have restarted.
            self._partial_message, size = None, envelope.payload_size
            if size > self.max_payload_bytes:
                raise ProtocolError(f"a payload of {size} bytes exceeds the limit of {self.max_payload_bytes}")
            if len(chunk) == size:
                return FramedMessage(envelope, chunk, header)
            self._partial_message = FramedMessage(envelope, np.empty(size, np.uint8).data, header)
            self._received_bytes = 0
        message, end = self._partial_message, self._received_bytes + len(chunk)
        if message is None or end > len(message.payload):
            raise ProtocolError("a chunk lies outside any announced payload")
        message.payload[self._received_bytes : end] = chunk
        self._received_bytes = end
        if end < len(message.payload):
            return None
        self._partial_message = None
        return message


def join_payloads(payloads: Sequence[memoryview]) -> memoryview:
    """Concatenate `payloads`, without a copy if there is only one."""
    return payloads[0] if len(payloads) == 1 else memoryview(b"".join(payloads))


@lru_cache(maxsize=1024)
def _compute_frames_size(header_bytes: int, payload_bytes: int) -> int:
    full_chunk_count, remainder_bytes = divmod(payload_bytes, CHUNK_BYTES)
    full_chunk_bytes = full_chunk_count * _compute_field_size(CHUNK_BYTES)
    return _compute_field_size(header_bytes) + full_chunk_bytes + _compute_field_size(remainder_bytes)


def _compute_field_size(length: int) -> int:
    """Return the encoded size of a protobuf bytes field of `length`: tag, varint length and data; 0 if empty."""
    return length and 1 + (length.bit_length() + 6) // 7 + length


def _parse_frame(frame: bytes) -> tuple[memoryview, pb.Envelope | None, bytes]:
    end = 0
    if len(frame) > _MIN_LARGE_CHUNK_BYTES and frame[0] == _CHUNK_TAG and frame[1] & frame[2] & ~frame[3] & 0x80:
        end = _LARGE_PREFIX_BYTES + (frame[1] & 0x7F | (frame[2] & 0x7F) << 7 | frame[3] << 14)
    is_large_chunk = 0 < end <= len(frame)
    try:
        parsed = pb.RawFrame.FromString(frame[end:] if is_large_chunk else frame)
        chunk = memoryview(frame)[_LARGE_PREFIX_BYTES:end] if is_large_chunk else memoryview(parsed.chunk)
        return chunk, pb.Envelope.FromString(header) if (header := parsed.envelope) else None, header
    except DecodeError:
        raise ProtocolError("a frame is not valid protobuf") from None
