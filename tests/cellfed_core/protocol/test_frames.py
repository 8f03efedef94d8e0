from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import CHUNK_BYTES, FrameAssembler, FramedMessage, ProtocolError
from tests.cellfed_core.protocol.messages import BODIES, assert_bounded_memory, build_seeded_settings

MAX_PAYLOAD_BYTES = 3 * CHUNK_BYTES
SIZES = st.sampled_from(
    [0, 1, 127, 128, 16383, 16384, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, MAX_PAYLOAD_BYTES]
)
RANDOM_BYTES = memoryview(np.random.default_rng(0).bytes(MAX_PAYLOAD_BYTES))


@build_seeded_settings(60)
@given(BODIES, SIZES)
def test_message_round_trips_through_plain_protobuf_frames(body, size):
    message, assembler = FramedMessage.from_body(body, RANDOM_BYTES[:size], round=3), FrameAssembler(MAX_PAYLOAD_BYTES)
    frames = list(message.iterate_frames())
    *partial_results, received = map(assembler.feed_frame, frames)
    assert not any(partial_results)
    assert (received.header, bytes(received.payload), received.digest) == (
        message.header,
        bytes(RANDOM_BYTES[:size]),
        message.digest,
    )
    assert message.size == sum(map(len, frames))
    assert b"".join(pb.Frame.FromString(frame).chunk for frame in frames) == bytes(RANDOM_BYTES[:size])
    assert pb.Frame.FromString(frames[0]).envelope.payload_size == size


def build_frame(chunk, size):
    return pb.Frame(
        chunk=chunk, envelope=None if size is None else {"ready": {}, "payload_size": size}
    ).SerializeToString()


FRAMES = st.builds(build_frame, st.binary(max_size=9), st.none() | st.integers(0, 20) | st.integers(0, 2**64 - 1))
CORRUPTED_FRAMES = st.builds(
    lambda valid_frame, offset, random_bytes: valid_frame[:offset] + random_bytes + valid_frame[offset + 1 :],
    FRAMES,
    st.integers(0, 20),
    st.binary(max_size=6),
)


@build_seeded_settings(200)
@given(st.lists(FRAMES | CORRUPTED_FRAMES | st.binary(max_size=30), max_size=8))
def test_arbitrary_frames_give_complete_messages_or_protocol_errors_and_the_assembler_recovers(frames):
    assembler = FrameAssembler(MAX_PAYLOAD_BYTES)
    with assert_bounded_memory():
        for frame_bytes in frames:
            with suppress(ProtocolError):
                if message := assembler.feed_frame(frame_bytes):
                    assert len(message.payload) == message.envelope.payload_size <= MAX_PAYLOAD_BYTES
    assert bytes(assembler.feed_frame(build_frame(b"good", 4)).payload) == b"good"


@pytest.mark.parametrize("size", [1, 16_383, 16_384, 16_385, 100_000, CHUNK_BYTES - 1, CHUNK_BYTES + 16_384])
def test_frames_built_in_place_equal_protobufs_serialization(size):
    payload = np.random.default_rng(size).bytes(size)
    message = FramedMessage.from_body(pb.Ready(), memoryview(payload))
    frames, assembler = list(message.iterate_frames()), FrameAssembler(size)
    assert frames == [pb.RawFrame.FromString(frame).SerializeToString() for frame in frames]
    assert sum(map(len, frames)) == message.size
    assert [assembler.feed_frame(frame) for frame in frames][-1].payload == payload
    with pytest.raises(ProtocolError, match="not valid protobuf"):
        assembler.feed_frame(frames[0][: -len(message.header) - 3])
