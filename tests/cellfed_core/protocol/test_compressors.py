"""Built-in and custom compressors, alone and in runs."""

import shutil

import numpy as np
import pytest
import torch
from pytest import approx

import cellfed
from cellfed_core.config.schema.federation import Uplink
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import build_upload_form, decode, encode
from cellfed_core.protocol.layout import PartLayout
from tests.cellfed.methods.closed_form import build_linear, load_model_weights, make_rows, simulate_method
from tests.cellfed.runtime.commands import run_to_completion
from tests.cluster import read_model_bytes
from tests.paths import ROOT
from tests.requirements import skip_unless

EXAMPLE = ROOT / "examples/own-compressor/ternary.toml"


@pytest.fixture
def register(request):
    def register_class(registry, base, **attributes):
        request.addfinalizer(lambda: registry.entries.pop("custom"))
        registry(type("Custom", (base,), attributes | {"__module__": __name__}))
        return "custom"

    return register_class


def run_round_trip(values, seed=0, **settings):
    layout = PartLayout(pb.TensorList(tensors=[{"name": "w", "dtype": "float32", "shape": values.shape}]))
    encoded = encode(layout, build_upload_form(Uplink(**settings), pb.PART_WHOLE), values, seed=seed)
    return len(encoded.data), decode(layout, encoded)


def encode_float32(self, values, rng):
    return values.astype(np.float32)


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_qsgd_packs_its_bits_and_is_unbiased(bits):
    values = np.random.default_rng(0).uniform(-1, 1, 296).astype(np.float32)
    sizes, samples = zip(
        *(run_round_trip(values, seed, compression="qsgd", bits=bits) for seed in range(400)), strict=True
    )
    assert set(sizes) == {2 * 4 + 37 * bits}
    assert np.mean(samples, axis=0) == approx(values, abs=0.11 / (2 ** (bits - 1) - 1))
    assert np.array_equal(samples[7], run_round_trip(values, 7, compression="qsgd", bits=bits)[1])


@pytest.mark.parametrize("count", [1, 256, 257, 513])
def test_topk_derives_its_value_count_from_the_size(count):
    values = np.arange(1, count + 1, dtype=np.float32)
    assert run_round_trip(values, compression="topk", keep=1)[1] == approx(values, abs=count / 250)


def test_sign_sends_one_bit_per_value_and_does_not_hide_nan():
    size, decoded = run_round_trip(np.tile(np.float32([1, -3]), 40), compression="sign")
    assert (size, decoded.tolist()) == (4 + 10, [2, -2] * 40)
    assert np.isnan(run_round_trip(np.float32([1, np.nan]), compression="sign")[1][1])


def test_sign_steps_by_the_median_magnitude_in_the_direction_of_the_majority():
    """The updates are 1, 2 and -50, and the last has most of the rows."""
    data = {"a": make_rows(42), "b": make_rows(44), "c": make_rows(-60, 9)}
    result = simulate_method("fedavg", data, lambda: build_linear(40.0), uplink__compression="sign")
    assert load_model_weights(result) == approx(42)


def test_a_custom_compressor_gets_error_feedback(register):
    """The update of 0.75 is sent as 0 in round 1 and, with its residual, as 1 in round 2."""
    name = register(
        cellfed.compressor,
        cellfed.Compressor,
        encode=lambda self, values, rng: values.astype(np.int8),
        decode=lambda self, data, count: np.frombuffer(data, np.int8),
    )
    assert load_model_weights(simulate_method("fedavg", {"a": make_rows(1.5)}, rounds=2, uplink__compression=name)) == 1


@pytest.mark.parametrize("error_feedback", [True, False])
def test_undecodable_bytes_exclude_only_their_subnode(register, error_feedback):
    def decode_small_values(self, data, count):
        return [] if (values := np.frombuffer(data, np.float32))[0] == 4 else values

    attributes = {"encode": encode_float32, "decode": decode_small_values, "error_feedback": error_feedback}
    name = register(cellfed.compressor, cellfed.Compressor, **attributes)
    result = simulate_method("fedavg", uplink__compression=name)
    assert load_model_weights(result) == 2
    assert "'custom' cannot decode: it returned 0 values" in str(list(result.trace()))


def test_a_broken_or_unknown_compressor_fails_before_training(register):
    name = register(cellfed.compressor, cellfed.Compressor, encode=encode_float32, decode=lambda *_: 1 / 0)
    with pytest.raises(cellfed.CellfedError, match="compressor 'custom' cannot decode: ZeroDivisionError"):
        simulate_method("fedavg", downlink__compression=name)
    with pytest.raises(cellfed.CellfedError, match="unknown compressor 'qsdg'; did you mean 'qsgd'"):
        simulate_method("fedavg", tests__trial_compression="qsdg")


def test_part_of_a_model_is_compressed_and_other_arrays_are_exact(register):
    """From (8, 8) the step is (-1, -1.25). Top-k sends the second value, then the first with its residual."""
    uploaded, delivered, counts = [], [], np.array([0.1, 2**40 + 1])

    def build_model():
        layer = torch.nn.Linear(2, 1)
        layer.load_state_dict({"weight": torch.full((1, 2), 8.0), "bias": torch.zeros(1)})
        return layer

    def train(self, local, received):
        delivered.append(received["head"]["weight"])
        return {"head": {"counts": counts, "weight": local.fit(received["model"])["weight"]}}

    name = register(
        cellfed.method,
        cellfed.Method,
        send=lambda self, server, subnode: {"model": server.model, "head": {"weight": np.float32([[127, 0.6]])}},
        train=train,
        aggregate=lambda self, server, uploads: uploaded.append(uploads[0]["head"]),
    )
    data, uplink = {"a": ([[1.0, 0], [0, 1]], [[4.0], [3]])}, {"compression": "topk", "keep": 0.5}
    simulate_method(name, data, build_model, rounds=2, uplink=uplink, downlink__compression="topk")
    assert [head["weight"][0].tolist() for head in uploaded[-2:]] == [approx([8, 6.75]), approx([6, 8])]
    assert list(uploaded[-1]) == ["counts", "weight"] and np.array_equal(uploaded[-1]["counts"], counts)
    assert delivered[-1].tolist() == [[127, 1]]


def test_the_example_learns_with_a_tenth_of_the_bytes():
    plain, result = (
        cellfed.simulate(EXAMPLE, set=settings)
        for settings in ({"uplink.compression": "none", "downlink.compression": "none"}, {})
    )
    assert result.summary["metric"]["mean"] == approx(plain.summary["metric"]["mean"], rel=0.1)
    assert 10 * result.rounds[5]["uplink_bytes"] < plain.rounds[5]["uplink_bytes"]
    assert len({row["uplink_bytes"] for row in result.rounds[2:-1]}) > 1


@pytest.mark.thorough
@pytest.mark.parametrize("uplink", ["ternary", "qsgd", "sign"])
def test_a_resumed_live_run_ends_with_the_simulated_models(tmp_path, uplink):
    skip_unless(shutil.which("redis-server"), "needs redis-server")
    settings = {"uplink.compression": uplink, "downlink.compression": "qsgd" if uplink == "sign" else "ternary"}
    settings |= {"training.schedule": "constant"}
    cellfed.simulate(EXAMPLE, set=settings | {"rounds": 6}, out=tmp_path / "simulated")
    run_to_completion(tmp_path / "live", settings | {"rounds": 3}, scenario=EXAMPLE)
    run_to_completion(tmp_path / "live", settings | {"rounds": 6}, "--resume", scenario=EXAMPLE)
    assert read_model_bytes(tmp_path / "live") == read_model_bytes(tmp_path / "simulated")


def test_huffman_rounds_to_its_levels_and_codes_them_in_fewer_bits():
    values = np.random.default_rng(0).standard_normal(4096).astype(np.float32)
    size, decoded = run_round_trip(values, compression="huffman", bits=4)
    assert size < 4096 * 3.7 / 8
    assert decoded == approx(values, abs=float(np.abs(values).max()) / 13.99)


@pytest.mark.parametrize(("bits", "encoding", "wait_limit"), [(3, "huffman", 3), (8, "COMPRESSION_INT8", None)])
def test_adaptive_under_int8_codes_its_updates_and_bounds_the_wait(bits, encoding, wait_limit):
    settings = {"uplink.compression": "int8", "downlink.compression": "int8", "uplink.bits": bits, "rounds": 3}
    settings |= {"federation.subnodes": 4, "selection.policy": "paoi", "radio.resource_blocks": 2, "tests.every": 2}
    result = cellfed.simulate("clusters", set=settings)
    trials = [record for record in result.trace("FederatedModelDelivery") if "trial_own" in str(record)]
    assert trials and all(encoding in str(record) for record in [*trials, next(iter(result.trace("LocalModelUpload")))])
    assert {record["fields"].get("max_wait_rounds") for record in result.trace("Selection")} == {wait_limit}
