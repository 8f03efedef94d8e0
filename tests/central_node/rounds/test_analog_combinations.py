"""Analog sums with several cells, compression and differential privacy."""

import numpy as np
import pytest
from scipy.stats import chi2

import cellfed
from cellfed_core.config.schema.radio import Radio
from cellfed_core.privacy import secure_random
from cellfed_core.radio.network import RadioNetwork
from central_node.rounds.accumulators.analog import AnalogAccumulator
from tests.cellfed.runtime.commands import run_to_completion
from tests.central_node.privacy.audit import CanaryMethod, estimate_epsilon_lower_bound
from tests.central_node.privacy.runs import (
    FixedUpdateMethod,
    RecordingCluster,
    compute_fixed_update,
    list_subnode_ids,
    load_global_vector,
)
from tests.central_node.privacy.test_differential_privacy import (
    compute_reference_epsilon,
    list_noise_records,
    model_changes,  # noqa: F401
)
from tests.cluster import read_trace_records
from tests.system.cells.network import MultiCellCluster, compute_max_model_difference

ANALOG = {"uplink.access": "analog", "radio.environment": "umi", "federation.method": "fixed", "rounds": 1}
ANALOG |= {"federation.subnodes": 9, "federation.measure_every": 0, "model.megabytes": 0.02, "seed": 0}
IDEAL_CHANNEL = {"radio.fading": False, "radio.subnode_power_dbm": 90, "radio.radius_m": 1, "radio.bandwidth_hz": 1e3}
PRIVATE = {"privacy.epsilon": 8}
ONE_NODE, THREE_NODES = {"radio.cells": 3}, {"radio.cells": 3, "federation.central_nodes": 3}


@pytest.fixture(autouse=True)
def register_methods(monkeypatch):
    monkeypatch.setitem(cellfed.method.entries, "fixed", FixedUpdateMethod)
    monkeypatch.setitem(cellfed.method.entries, "canaries", CanaryMethod)


@pytest.fixture
def changes(request):
    return request.getfixturevalue("model_changes")


def run_echo(settings):
    return cellfed.simulate("echo", set=ANALOG | settings)


def list_sums(result):
    records = [record for record in read_trace_records(result.directory.path) if record["message"] == "AnalogSum"]
    return sorted(records, key=lambda record: (record["round"], record["sources"]))


def test_interference_is_the_other_cells_power_at_their_cross_gains():
    """With one sender in each cell, each transmits at its power limit."""
    result = run_echo(THREE_NODES | {"selection.policy": "random", "selection.fraction": 0.01})
    network, records = RadioNetwork(Radio(cells=3, environment="umi"), 0), list_sums(result)
    ids = [subnode for record in records for subnode in record["sources"]]
    powers_w = np.array([record["energy_j"] / record["airtime_s"] for record in records])
    gains = 10 ** ((network.compute_received_dbm(ids, 0.0) - network.settings.central_power_dbm) / 10)
    assert len(ids) == 3
    for index, (record, cell) in enumerate(zip(records, gains.argmax(axis=1), strict=True)):
        expected_w = np.delete(powers_w * gains[:, cell], index).sum()
        assert record["fields"]["interference_w"] == pytest.approx(expected_w, rel=1e-3, abs=0)


def test_error_includes_interference_and_is_equal_for_one_central_node_and_several():
    settings = {"radio.fading": False, "uplink.repetitions": 1, "uplink.min_snr_db": -100}
    settings |= {"radio.shadowing": False, "radio.line_of_sight": True, "federation.subnodes": 5}  # same serving cells
    results = [run_echo(settings | cells) for cells in (ONE_NODE, THREE_NODES)]
    local_sums, remote_sums = ([record["fields"] for record in list_sums(result)] for result in results)
    noise_w = RadioNetwork(Radio(), 0).noise_w
    assert len(local_sums) == 2 and max(fields["interference_w"] for fields in local_sums) > noise_w
    for local, remote in zip(local_sums, remote_sums, strict=True):
        assert local["mean_squared_error"] == pytest.approx(local["expected_error"], rel=0.08)
        assert local["expected_error"] == pytest.approx(remote["expected_error"])
    assert len({round(fields["mean_squared_error"] / fields["expected_error"], 5) for fields in local_sums}) == 2
    np.testing.assert_allclose(*map(load_global_vector, results), atol=1e-5)


@pytest.mark.parametrize("cells", [ONE_NODE, THREE_NODES, THREE_NODES | {"federation.cell_rounds": 2, "rounds": 2}])
def test_unusable_sum_loses_only_the_uploads_of_its_cell(monkeypatch, changes, cells):
    """Under `cell_rounds`, the cell still contributes the model of its first round."""
    last_round, receive_sum = cells.get("rounds", 1), AnalogAccumulator._receive_sum

    async def receive_with_interference(self, cell, updates):
        self.radio.interference_w = {1: 1e30} if self.progress.round == last_round else {}
        return await receive_sum(self, cell, updates)

    monkeypatch.setattr(AnalogAccumulator, "_receive_sum", receive_with_interference)
    result = run_echo(IDEAL_CHANNEL | cells | {"radio.radius_m": 20, "radio.shadowing": False})
    (lost_ids,) = [record["sources"] for record in list_sums(result) if record["fields"].get("discarded")]
    ids = list_subnode_ids(9)
    counts = np.array([last_round - (subnode in lost_ids) for subnode in ids])
    updates = [count * compute_fixed_update(subnode, 5000) for subnode, count in zip(ids, counts, strict=True)]
    assert len(lost_ids) < 9 and not list(result.trace("RoundLost"))
    np.testing.assert_allclose(changes[-1], np.average(updates, axis=0, weights=counts), atol=1e-5)


@pytest.mark.parametrize(
    "compression", ["sign", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("int8", "float16", "qsgd"))]
)
def test_compressed_sum_on_an_ideal_channel_equals_the_digital_one(compression):
    settings = IDEAL_CHANNEL | {"uplink.compression": compression, "rounds": 2}
    analog, digital = (
        run_echo(settings),
        run_echo(settings | {"uplink.access": "orthogonal", "uplink.form": "difference"}),
    )
    np.testing.assert_allclose(load_global_vector(analog), load_global_vector(digital), atol=1e-5)
    assert [record["airtime_s"] for record in list_sums(analog)] == [5000 / 1e3] * 2
    assert max(record["bytes"] for record in analog.trace("LocalModelUpload")) < 400


@pytest.mark.parametrize(
    "settings", [{}, {"uplink.compression": "int8"}, THREE_NODES, THREE_NODES | {"federation.cell_rounds": 2}]
)
def test_private_sum_on_an_ideal_channel_equals_the_digital_one(monkeypatch, settings):
    monkeypatch.setattr(secure_random, "draw_normal", np.ones)
    settings = IDEAL_CHANNEL | PRIVATE | settings | {"rounds": 2}
    analog, digital = run_echo(settings), run_echo(settings | {"uplink.access": "orthogonal"})
    np.testing.assert_allclose(load_global_vector(analog), load_global_vector(digital), atol=1e-5)


def test_private_noise_covers_the_channel_gain_and_sampling_is_not_credited(changes):
    settings = {"uplink.cutoff": 1, "radio.fading_branches": 1, "radio.subnode_power_dbm": 90, "privacy.epsilon": 1}
    result = run_echo(settings | {"selection.policy": "random", "selection.fraction": 0.5})
    (release,), (record,) = list_noise_records(result), list_sums(result)
    assert release["sampling_rate"] == 1
    assert result.summary["privacy"]["epsilon"] == pytest.approx(compute_reference_epsilon([release]), abs=0.01)
    deviation = np.e * release["noise_multiplier"] * release["clip_norms"][0] / np.sqrt(0.98) / len(record["sources"])
    assert chi2.ppf(1e-9, 5000) < np.sum(changes[0] ** 2) / deviation**2 < chi2.isf(1e-9, 5000)


def test_private_transmission_does_not_depend_on_the_updates():
    settings = PRIVATE | ONE_NODE | {"radio.subnode_power_dbm": 0}
    first, second = (
        [
            (record["sources"], record["fields"], record["energy_j"])
            for record in list_sums(run_echo(settings | {"federation.method": method}))
        ]
        for method in ("fixed", "canaries")
    )
    assert first == second and len(first) == 3 and not any(fields.get("interference_w") for _, fields, _ in first)


def test_epsilon_refuses_a_channel_estimation_error():
    with pytest.raises(cellfed.CellfedError, match=r"privacy.epsilon needs .* bounded gain.*uplink.estimate_error"):
        run_echo(PRIVATE | {"uplink.estimate_error": 0.1})


@pytest.mark.thorough
@pytest.mark.parametrize("settings", [ONE_NODE, ONE_NODE | {"uplink.compression": "sign"}, ONE_NODE | PRIVATE])
def test_resumed_run_equals_an_uninterrupted_one(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(secure_random, "draw_normal", np.zeros)
    cluster = RecordingCluster(tmp_path, "echo", ANALOG | settings | {"rounds": 4})
    resumed = cluster.run(lambda cluster: cluster.crash_in_aggregation("central", 2))
    assert resumed.summary["rounds"] == 4
    if "privacy.epsilon" in settings:
        expected_epsilon = compute_reference_epsilon(list_noise_records(resumed))
        assert resumed.summary["privacy"]["epsilon"] == pytest.approx(expected_epsilon, abs=0.01)
    else:
        np.testing.assert_array_equal(
            load_global_vector(resumed), load_global_vector(run_echo(settings | {"rounds": 4}))
        )


@pytest.mark.thorough
@pytest.mark.parametrize("settings", [{}, {"federation.cell_rounds": 2, "uplink.compression": "sign"}])
def test_several_central_nodes_resume_with_the_same_models(tmp_path, settings):
    async def restart_manager(cells):
        await cells.wait_for_round(3)
        await cells.crash_manager()
        cells.start_manager()

    settings = ANALOG | THREE_NODES | settings | {"rounds": 6}
    expected = MultiCellCluster(tmp_path / "uninterrupted", "echo", settings).run()
    resumed = MultiCellCluster(tmp_path / "resumed", "echo", settings).run(restart_manager)
    assert compute_max_model_difference(expected.directory.path, resumed.directory.path) == 0


@pytest.mark.slow
def test_live_run_with_several_central_nodes_equals_its_simulation(tmp_path):
    settings = ANALOG | THREE_NODES | {"federation.method": "fedavg", "rounds": 3, "radio.time_scale": 0}
    cellfed.simulate("echo", set=settings, out=tmp_path / "simulated")
    run_to_completion(tmp_path / "live", settings, scenario="echo")
    assert compute_max_model_difference(tmp_path / "simulated", tmp_path / "live") == 0


@pytest.mark.slow
def test_audit_of_an_analog_sum_finds_no_more_than_the_claimed_epsilon(changes):
    count, rounds = 250, 4
    settings = {"federation.method": "canaries", "federation.subnodes": count, "rounds": rounds, "privacy.epsilon": 12}
    result = run_echo(settings | {"radio.subnode_power_dbm": 90, "uplink.cutoff": 0.2})
    releases, claimed = list_noise_records(result), result.summary["privacy"]["epsilon"]
    scores = np.array(
        [change * count / entry["clip_norms"][0] for change, entry in zip(changes, releases, strict=True)]
    )
    assert (
        claimed / 4 < estimate_epsilon_lower_bound(scores[:, :count], scores[:, count:], 0.5, rounds, 1e-5) <= claimed
    )
