"""No message contains a feature or label row. Every message of every node is checked in serialized form."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import cellfed
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.protocol.model_specs import scale_values
from cellfed_core.storage.model_files import read_model_spec
from tests.cellfed.api.federations import make_classification_data, make_regression_data

SETTINGS = {
    "rounds": 4,
    "model.hidden": [4],
    "tests.every": 1,
    "personalization.similarity_of": "outputs",
    "events": [{"round": 2, "subnode": "d", "action": "attach"}],
}
ROW_COUNTS = (1, 5, 100, 100)


@pytest.fixture
def messages(monkeypatch):
    recorded, original_init = [], FramedMessage.__init__

    def init_and_record(message, *arguments, **options):
        original_init(message, *arguments, **options)
        recorded.append(message)

    monkeypatch.setattr(FramedMessage, "__init__", init_and_record)
    return recorded


def serialize_messages(result, messages):
    kinds = {type(message.body).__name__ for message in messages}
    assert kinds >= {record["message"] for record in result.trace() if record["kind"] == "message"}
    wire = b"".join(frame for message in messages for frame in message.iterate_frames())
    assert load_file(result.directory.get_model_path("c"))["0.weight"].tobytes() in wire, (
        "the search must find what was sent"
    )
    return wire


def generate_encodings(values, scaling):
    """Yield each of `values` in binary and text form, and each row as raw and scaled float32 bytes."""
    for value in values.ravel():
        yield from (value.tobytes(), value.byteswap().tobytes(), str(value)[:10].encode())
    for row in (*values.astype(np.float32), *scale_values(values, scaling)):
        yield row.tobytes()


@pytest.mark.parametrize("method", ["adaptive", "ditto"])
def test_no_features_or_targets_are_transmitted(messages, method):
    data = {name: (x, np.c_[y, y**2]) for name, (x, y) in make_regression_data(ROW_COUNTS).items()}
    result = cellfed.simulate(data=data, set=SETTINGS | {"federation.method": method})
    wire, model_spec = serialize_messages(result, messages), read_model_spec(result.directory.get_model_path())
    for features, targets in data.values():
        encodings = [
            *generate_encodings(features, model_spec.features),
            *generate_encodings(targets, model_spec.targets),
        ]
        assert [encoding for encoding in encodings if encoding in wire] == []


def test_class_names_are_sent_as_a_set_and_never_per_row(messages):
    result = cellfed.simulate(data=make_classification_data(ROW_COUNTS), set=SETTINGS)
    serialize_messages(result, messages)
    assert max(b"".join(message.iterate_frames()).count(b"nlos") for message in messages) == 1


def test_message_size_is_independent_of_row_count(messages):
    """This also detects rows in encodings that `generate_encodings` does not cover."""

    def measure_max_sizes(rows):
        messages.clear()
        cellfed.simulate(data=make_classification_data((rows,) * 4), set=SETTINGS | {"training.iterations": 1})
        return {
            type(message.body).__name__: message.size for message in sorted(messages, key=lambda message: message.size)
        }

    small_run_sizes, large_run_sizes = measure_max_sizes(20), measure_max_sizes(20_000)
    # One bit for each of 3,000 validation rows would be 375 bytes.
    assert {kind: size for kind, size in large_run_sizes.items() if size > small_run_sizes.get(kind, 0) + 150} == {}
