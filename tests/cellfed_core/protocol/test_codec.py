from contextlib import suppress

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import COMPRESSIONS, EncodedPart, VersionedVector, decode, encode
from cellfed_core.protocol.framing import ProtocolError
from cellfed_core.protocol.layout import DTYPE_NAMES, PartLayout, iterate_typed_tensors
from tests.cellfed_core.protocol.messages import assert_bounded_memory, build_seeded_settings, mutate_message

SHAPES = st.lists(st.integers(0, 4), max_size=3) | st.just([300])
REAL_DTYPES = [name for name in DTYPE_NAMES if not name.startswith("complex")]


@st.composite
def draw_model(draw, trainable_dtypes=("float16", "bfloat16", "float32", "float64")):
    """Draw a layout and two vectors whose values are exactly representable in its dtypes."""
    trainable = draw(st.lists(st.tuples(st.sampled_from(trainable_dtypes), SHAPES, st.just(False)), max_size=3))
    buffers = draw(st.lists(st.tuples(st.sampled_from(REAL_DTYPES), SHAPES, st.just(True)), max_size=2))
    specs = [dict(zip(("dtype", "shape", "buffer"), spec_fields, strict=True)) for spec_fields in trainable + buffers]
    layout = PartLayout(pb.TensorList(tensors=[{"name": f"t{index}", **spec} for index, spec in enumerate(specs)]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return layout, *(
        layout.flatten_tensors(dict(iterate_typed_tensors(layout.slots, rng.uniform(0, 9, layout.size)))) for _ in "ab"
    )


def build_form(compression):
    return pb.UploadForm(part=pb.PART_WHOLE, compression=COMPRESSIONS[compression], keep=0.25)


@build_seeded_settings(100)
@given(draw_model())
def test_raw_weights_round_trip_exactly_in_their_dtypes(model):
    layout, vector, _ = model
    encoded = encode(layout, build_form("none"), vector)
    assert len(encoded.data) == sum(slot.size * slot.dtype.itemsize for slot in layout.slots)
    assert np.array_equal(decode(layout, encoded), vector)


@build_seeded_settings(150)
@given(draw_model(["float32"]), st.sampled_from(list(COMPRESSIONS)))
def test_compressed_difference_is_within_tolerance_and_buffers_are_exact(model, compression):
    layout, vector, base_vector = model
    base, split = VersionedVector(1, base_vector), layout.trainable_size
    decoded = decode(layout, encode(layout, build_form(compression), vector, 2, base), base)
    change = np.sort(np.abs(vector - base_vector)[:split])
    largest, dropped = change.max(initial=0), change[: split * 3 // 4].max(initial=0)
    tolerances = {"none": 0, "float16": largest / 2048, "int8": largest / 254, "topk": max(largest / 254, dropped)}
    assert np.abs(decoded - vector)[:split].max(initial=0) <= tolerances[compression] + 1e-5
    assert np.array_equal(decoded[split:], vector[split:])


@build_seeded_settings(300)
@given(draw_model(), st.sampled_from(list(COMPRESSIONS)), st.data())
def test_any_header_and_bytes_give_a_model_of_the_right_size_or_a_protocol_error(model, compression, data):
    layout, vector, base_vector = model
    header, payload = encode(layout, build_form(compression), vector, 2, base := VersionedVector(1, base_vector))
    header = data.draw(st.just(header) | mutate_message(header))
    noise = np.random.default_rng(data.draw(st.integers(0, 99))).bytes(len(payload))
    payload = data.draw(st.sampled_from([bytes(payload), noise, noise[1:]]))
    with assert_bounded_memory(), suppress(ProtocolError):
        decoded = decode(layout, EncodedPart(header, memoryview(payload)), base)
        assert (decoded.shape, decoded.dtype) == (vector.shape, vector.dtype)
