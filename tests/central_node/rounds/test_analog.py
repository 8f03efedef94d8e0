"""Analog sums, checked against closed-form expressions and in complete runs."""

import math

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.integrate import quad

import cellfed
from cellfed_core.config.loading import build_scenario
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.radio.analog import create_scheme
from cellfed_core.radio.analog.superposition import Superposition
from cellfed_core.radio.network import RadioNetwork
from tests.cluster import LINEAR, Cluster, InterceptedLink, make_linear_data

VALUE_COUNT = 200_000
WEIGHTS, GAIN, LIMIT_W = np.array([0.5, 0.3, 0.2]), np.array([1e-9, 1e-12, 1e-10]), np.array([0.2, 0.1, 0.2])
ANALOG = {"uplink.access": "analog", "radio": {}, "federation.method": "fedavg"}
IDEAL_CHANNEL = {"radio": {"fading": False, "subnode_power_dbm": 90, "radius_m": 1, "bandwidth_hz": 1e3}}


def build_superposition(updates, weights, gains, limit_w, noise_w, cutoff, estimate_error=0.0, branches=1):
    """Return a truncated inversion over enough subchannels for their means to approach the closed forms."""
    radio = {"fading": cutoff is not None, "fading_branches": branches}
    scenario = build_scenario({"data": {}, "radio": radio, "uplink": {"cutoff": cutoff or 0.1}}, {})
    network = RadioNetwork(scenario.radio, 0)
    keys, blocks = network.get_keys(list("abc")[: len(updates)]), np.arange(VALUE_COUNT)[None, :]
    fading = network.fading.compute_complex_gains(keys, "analog", 1, 0.0, blocks)[:, :, None]
    return Superposition(create_scheme(scenario), updates, weights, fading, gains, limit_w, noise_w, estimate_error)


@pytest.mark.parametrize(
    ("cutoff", "estimate_error", "noise_w", "repetitions"),
    [(0.1, 0, 0, 1), (0.5, 0, 1e-12, 1), (0.1, 0.2, 0, 1), (0.3, 0.1, 1e-12, 4), (None, 0, 1e-12, 1)],
)
def test_the_error_and_the_cut_off_match_their_closed_forms(cutoff, estimate_error, noise_w, repetitions):
    rng = np.random.default_rng(0)
    updates = [(size * rng.standard_normal(VALUE_COUNT)).astype(np.float32) for size in (1, 2, 3)]
    superposition = build_superposition(updates, WEIGHTS, GAIN, LIMIT_W, noise_w, cutoff, estimate_error)
    received = superposition.simulate_reception(rng, repetitions)

    powers = (WEIGHTS * [1, 2, 3]) ** 2
    transmit_probability = math.exp(-cutoff) if cutoff else 1
    inversion = quad(lambda fade: math.exp(-fade) / fade, cutoff, math.inf)[0] if cutoff else 1
    rho = min(LIMIT_W * GAIN / inversion / powers)
    relative_variance = (
        transmit_probability + inversion * estimate_error / (2 * (1 - estimate_error))
    ) / transmit_probability**2 - 1
    expected = (powers.sum() * relative_variance + noise_w / (2 * rho * transmit_probability**2)) / repetitions
    exact = sum(weight * update for weight, update in zip(WEIGHTS, updates, strict=True))
    assert np.mean((received.sum - exact) ** 2) == pytest.approx(received.error, rel=1e-4)
    assert received.error == pytest.approx(expected, rel=0.03) == superposition.compute_expected_error(repetitions)
    assert superposition.truncated_fraction == pytest.approx(
        1 - transmit_probability,
        abs=4 * math.sqrt(transmit_probability * (1 - transmit_probability) / (3 * VALUE_COUNT)),
    )
    assert received.sum @ exact / (exact @ exact) == pytest.approx(1, abs=0.02)
    assert (
        superposition.limiting_index == 1
        and superposition.power_w[1] == pytest.approx(0.1)
        and (superposition.power_w <= LIMIT_W * 1.0001).all()
    )


def test_inverting_a_complex_estimate_gives_the_error_of_the_closed_form():
    rng, estimate_error, cutoff = np.random.default_rng(1), 0.2, 0.2
    estimate, error = (rng.standard_normal((2, VALUE_COUNT, 2)) @ [1, 1j]) * np.sqrt(
        [[(1 - estimate_error) / 2], [estimate_error / 2]]
    )
    is_sent = abs(estimate) ** 2 >= cutoff * (1 - estimate_error)
    factors = ((estimate + error) / estimate).real * is_sent / math.exp(-cutoff)
    superposition = build_superposition([np.ones(8)], np.ones(1), np.ones(1), np.ones(1), 0.0, cutoff, estimate_error)
    assert np.mean((factors - 1) ** 2) == pytest.approx(superposition.compute_expected_error(1), rel=0.03)


def test_zero_updates_use_no_power_and_receive_no_noise():
    superposition = build_superposition([np.zeros(9)] * 3, WEIGHTS, GAIN, LIMIT_W, 1e-12, 0.1)
    assert (
        not superposition.simulate_reception(np.random.default_rng(0), superposition.compute_repetitions(10)).sum.any()
        and not superposition.power_w.any()
    )


def test_ideal_analog_sum_equals_digital_sum_including_buffers():
    import torch

    def build_network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))

    data = make_linear_data({"a": 1, "b": 2}) | make_linear_data({"c": -1}, row_count=200)
    settings = {"rounds": 3, "data": {"task": "regression"}, "federation": {"method": "fedavgm"}} | IDEAL_CHANNEL
    runs = [
        cellfed.simulate(
            settings, model=build_network, data=data, set={"uplink.access": access, "training.optimizer": "sgd"}
        )
        for access in ("orthogonal", "analog")
    ]
    digital, analog = (load_file(run.directory.get_model_path(None)) for run in runs)
    assert any("running_var" in name for name in digital)
    for name in digital:
        np.testing.assert_allclose(analog[name], digital[name], rtol=1e-4, atol=1e-5)


def test_the_sum_is_charged_once_and_is_all_that_the_management_node_gets():
    settings = ANALOG | {"rounds": 2, "federation.subnodes": 8, "radio.resource_blocks": 2, "uplink.repetitions": 2}
    result = cellfed.simulate("echo", set=settings)
    (record,) = result.trace("AnalogSum", round=2)
    assert len(record["sources"]) == 8 and record["airtime_s"] == pytest.approx(2 * 25_000 / 1e6)
    assert record["fields"]["mean_squared_error"] == pytest.approx(record["fields"]["expected_error"], rel=0.1)
    assert max(record["bytes"] for record in result.trace("LocalModelUpload")) < 400
    assert not list(result.trace("LocalModelRelay")) and len(list(result.trace("SummedUpdate"))) == 2
    airtime_s = sum(record.get("airtime_s", 0) for record in result.trace())
    assert result.summary["totals"]["airtime_s"] == pytest.approx(airtime_s)


def test_repetition_compensates_for_a_weak_link():
    settings = ANALOG | {"rounds": 1, "radio.subnode_power_dbm": 0, "radio.line_of_sight": False}
    single_transmission, auto_repeated = (
        next(cellfed.simulate("echo", set=settings | overrides).trace("AnalogSum"))["fields"]
        for overrides in ({"uplink.repetitions": 1}, {})
    )
    assert (
        auto_repeated["repetitions"] > 1
        and single_transmission["snr_db"] < -3
        and auto_repeated["snr_db"] > single_transmission["snr_db"] + 3
    )


SMALL_RUN = ANALOG | {"rounds": 2, "model.megabytes": 0.001, "federation.subnodes": 3}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"radio.subnode_power_dbm": -50}, r"repetitions = 64, .* ue-\d+ has the weakest link"),
        ({"radio.subnode_power_dbm": -50, "uplink.repetitions": 1}, "repetitions = 1, .* weakest link"),
        ({"radio.subnode_power_dbm": 90, "uplink.cutoff": 5, "uplink.repetitions": 1}, "lower uplink.cutoff"),
    ],
)
def test_repeated_low_snr_sums_fail_the_run_with_the_cause(settings, cause):
    with pytest.raises(cellfed.CellfedError, match=f"every round was lost .*: the analog sum's SNR is -.*{cause}"):
        cellfed.simulate("echo", set=SMALL_RUN | settings)


def test_sum_slightly_below_min_snr_is_used_with_one_warning(caplog):
    result = cellfed.simulate("echo", set=SMALL_RUN | {"uplink.min_snr_db": 100})
    assert len(list(result.trace("SummedUpdate"))) == 2 and caplog.text.count("uplink.min_snr_db is 100") == 1


def test_unusable_sum_is_charged_but_not_aggregated(tmp_path):
    (tmp_path / "logs").mkdir()
    for subnode, rsrp_dbm in (("a", -156), ("b", -31), ("c", -31)):
        (tmp_path / "logs" / f"{subnode}.csv").write_text(f"time_s,RSRP\n0,{rsrp_dbm}\n1,{rsrp_dbm}\n")
    radio = {"drive_test": str(tmp_path / "logs"), "subnode_power_dbm": -10}
    settings = ANALOG | {"rounds": 8, "radio": radio, "selection.policy": "random"}
    result = cellfed.simulate(LINEAR, data=make_linear_data({"a": 1, "b": 1, "c": 1}), set=settings)
    unusable_sums = [record for record in result.trace("AnalogSum") if "a" in record["sources"]]
    lost_rounds = [
        record for record in result.trace("RoundLost") if "a has the weakest link" in record["fields"]["reason"]
    ]
    assert len(unusable_sums) == len(lost_rounds) > 0 and all(record["airtime_s"] for record in unusable_sums)
    assert [record["destinations"] for record in result.trace("Aggregation")] == [["b", "c"]] * (8 - len(unusable_sums))
    assert result.summary["metric"]["worst"] < 0.5


@pytest.mark.parametrize(("value", "reason"), [(np.nan, "non-finite"), (1e9, "an oversized update")])
def test_invalid_update_is_excluded_from_the_sum(tmp_path, value, reason):
    def corrupt_upload(message):
        if not isinstance(message.body, pb.LocalModelUpload):
            return [message]
        return [
            FramedMessage(message.envelope, np.full(len(message.payload) // 4, value, np.float32).view(np.uint8).data)
        ]

    async def start_corrupt_subnode(cluster):
        cluster.start_subnode("c", lambda link: InterceptedLink(link, corrupt_upload))

    result = Cluster(tmp_path, LINEAR, ANALOG, make_linear_data({"a": 1, "b": 1, "c": 1})).run(
        start_corrupt_subnode, start=["a", "b"]
    )
    assert all(record["sources"] == ["a", "b"] for record in result.trace("AnalogSum"))
    assert [reason in record["fields"]["reason"] for record in result.trace("Rejected")] == [True] * 3


def test_adaptive_personalizes_on_the_subnodes():
    settings = ANALOG | {"rounds": 12, "federation.method": "adaptive", "tests.every": 3}
    result = cellfed.simulate(LINEAR, data=make_linear_data({"a": 1, "b": 1, "c": 1, "z": -1}), set=settings)
    assert result.summary["subnodes"]["z"]["type"] == "individualized" and result.summary["metric"]["worst"] < 0.5


@pytest.mark.parametrize("branches", [2, 8])
def test_fading_branches_match_the_mean_of_rayleigh_fades(branches):
    rng, cutoff = np.random.default_rng(2), 0.5
    fades = rng.standard_exponential((branches, VALUE_COUNT)).mean(axis=0)
    superposition = build_superposition(
        [np.ones(VALUE_COUNT)], np.ones(1), np.ones(1), np.ones(1), 0.1, cutoff, 0.1, branches
    )
    received = superposition.simulate_reception(rng)
    assert superposition.truncated_fraction == pytest.approx(np.mean(fades < cutoff), abs=0.01)
    assert superposition.noise_error / 0.05 * np.mean(fades >= cutoff) ** 2 == pytest.approx(
        np.mean((fades >= cutoff) / fades), rel=0.02
    )
    assert received.error == pytest.approx(superposition.compute_expected_error(1), rel=0.03)


@pytest.mark.parametrize(("branches", "expected"), [(1, 1 - math.exp(-0.5)), (2, 1 - 2 * math.exp(-1))])
def test_fading_branches_apply_to_the_sums_of_a_run(branches, expected):
    settings = {"rounds": 1, "federation.subnodes": 2, "federation.method": "fedavg", "training.iterations": 1}
    settings |= {"uplink.access": "analog", "uplink.cutoff": 0.5, "radio.fading_branches": branches}
    (record,) = cellfed.simulate("beam", set=settings).trace("AnalogSum")
    assert record["fields"]["cut_off"] == pytest.approx(expected, abs=0.015)
