"""Hypothesis strategies for arbitrary protocol messages, and for real messages with mutated fields."""

import math
import tracemalloc
from contextlib import contextmanager

from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage

MAX_BYTES = 32 << 20


def build_seeded_settings(example_count):
    """Return deterministic settings without shrinking, which would take minutes if each example is a whole run."""
    return settings(
        phases=[Phase.generate],
        max_examples=example_count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@contextmanager
def assert_bounded_memory():
    """Assert that peak memory stays below MAX_BYTES. tracemalloc includes NumPy's untouched pages."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
    finally:
        tracemalloc.stop()


def _build_unsigned_strategy(bits):
    return st.integers(0, 9) | st.sampled_from([2**24, 2**30, 2**bits - 1, 2 ** (bits - 1), 2 ** (bits // 2)])


_TEXT = st.sampled_from(["", "a", "ue-001", "float16", "bool", "complex64", "../x", "\0", "x" * 300, "{}", "rmse"])
_SCALARS = {
    Field.CPPTYPE_STRING: _TEXT,
    Field.CPPTYPE_UINT32: _build_unsigned_strategy(32),
    Field.CPPTYPE_UINT64: _build_unsigned_strategy(64),
    Field.CPPTYPE_DOUBLE: st.sampled_from([math.nan, math.inf, -math.inf, 1e308, -1.0, 0.0]) | st.floats(),
    Field.CPPTYPE_FLOAT: st.floats(width=32),
    Field.CPPTYPE_INT32: st.integers(-(2**31), 2**31 - 1),
    Field.CPPTYPE_INT64: st.integers(-(2**63), 2**63 - 1),
    Field.CPPTYPE_BOOL: st.booleans(),
    Field.CPPTYPE_ENUM: st.integers(-1, 7),
}


def _build_scalar_strategy(field):
    return st.binary(max_size=17) if field.type == Field.TYPE_BYTES else _SCALARS[field.cpp_type]


def _mutate_field(draw, message):
    field = draw(st.sampled_from(list(message.DESCRIPTOR.fields))) if message.DESCRIPTOR.fields else None
    if field is None:
        return
    field_value, message_type = getattr(message, field.name), field.message_type
    if draw(st.integers(0, 9)) == 9:
        message.ClearField(field.name)
    elif message_type and message_type.GetOptions().map_entry:
        key, value = (
            draw(_build_scalar_strategy(message_type.fields_by_name["key"])),
            message_type.fields_by_name["value"],
        )
        if value.message_type:
            _mutate_field(draw, field_value[key])
        else:
            field_value[key] = draw(_build_scalar_strategy(value))
    elif message_type and field.is_repeated:
        index = draw(st.integers(0, len(field_value)))
        _mutate_field(draw, field_value[index] if index < len(field_value) else field_value.add())
    elif message_type:
        _mutate_field(draw, field_value)
    elif field.is_repeated:
        field_value[:] = draw(st.lists(_build_scalar_strategy(field), max_size=4))
    else:
        setattr(message, field.name, draw(_build_scalar_strategy(field)))


@st.composite
def mutate_message(draw, message):
    copy = type(message)()
    copy.CopyFrom(message)
    for _ in range(draw(st.integers(1, 3))):
        _mutate_field(draw, copy)
    return copy


BODIES = st.sampled_from(
    [getattr(pb, field.message_type.name)() for field in pb.Envelope.DESCRIPTOR.oneofs_by_name["body"].fields]
).flatmap(mutate_message)


def build_replacement_strategy(message):
    """Return a strategy for replacements of `message`: a mutated copy, or an arbitrary message followed by it."""
    round_number, announcements = message.envelope.round, message.envelope.announcements
    payloads = st.just(bytes(message.payload)) | st.binary(min_size=len(message.payload), max_size=len(message.payload))

    def build_message(body, payload):
        return FramedMessage.from_body(body, memoryview(payload), round_number, announcements)

    altered = st.builds(build_message, mutate_message(message.body), payloads).map(lambda replacement: [replacement])
    preceded = st.builds(build_message, BODIES, st.binary(max_size=8)).map(lambda replacement: [replacement, message])
    return st.integers(0, 4).flatmap(lambda choice: altered if choice < 4 else preceded)
