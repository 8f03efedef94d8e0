"""Tests that multi-process runs and virtual-clock simulations produce the same results."""

import shutil

import numpy as np
import pytest

import cellfed
from tests.cellfed.runtime.commands import RunProcess, run_to_completion
from tests.cluster import read_model_bytes
from tests.requirements import get_measured_data_path, skip_unless

SCENARIO_TOML = """
rounds = 8
[data]
source = "positioning"
task = "position"
generated = { rows = 60 }
[model]
hidden = [8]
[training]
iterations = 3
[federation]
subnodes = 6
[personalization]
first_type = "individualized"
[tests]
every = 2
[attach]
threshold = 0.0
catch_up_cap = 3
[selection]
policy = "paoi"
[radio]
resource_blocks = 4
broadcast_loss = 0.2
time_scale = 0.001
[[events]]
round = 3
subnode = "ue-007"
action = "attach"
"""


@pytest.fixture(scope="module")
def scenario_path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("parity") / "scenario.toml").write_text(SCENARIO_TOML)
    return path


@pytest.fixture(scope="module")
def simulated_result(scenario_path):
    result = cellfed.simulate(scenario_path, out=scenario_path.parent / "simulated")
    deliveries = list(result.trace("FederatedModelDelivery", node="ue-007"))
    assert {record["mode"] for record in deliveries} == {"unicast", "multicast"}
    assert {"S904", "S1107"} <= {record["step"] for record in result.trace()}
    return result


def test_the_direct_topology_simulates_to_the_same_models(scenario_path, simulated_result, tmp_path):
    cellfed.simulate(scenario_path, set={"federation.topology": "direct"}, out=tmp_path)
    assert read_model_bytes(tmp_path) == read_model_bytes(simulated_result.directory.path)


@pytest.mark.parametrize(("topology", "arguments"), [("relay", ["--tls"]), ("direct", ["--hosts", 2])])
def test_a_run_ends_with_the_simulated_models(scenario_path, simulated_result, tmp_path, topology, arguments):
    skip_unless(shutil.which("redis-server"), "needs redis-server")
    run_to_completion(tmp_path, {"federation.topology": topology}, *arguments, scenario=scenario_path)
    live_result = cellfed.Result(tmp_path)
    assert read_model_bytes(tmp_path) == read_model_bytes(simulated_result.directory.path)
    assert live_result.subnodes == simulated_result.subnodes
    assert any(record["mode"] == "multicast" for record in live_result.trace())


@pytest.mark.slow
def test_round_times_agree_when_the_radio_dominates(tmp_path):
    settings = {"rounds": 8, "radio.resource_blocks": 4, "radio.time_scale": 3, "selection.policy": "paoi"}
    expected = np.diff([row["emulated_s"] for row in cellfed.simulate("echo", set=settings).rounds], prepend=0) * 3
    run_to_completion(tmp_path, settings)
    actual = np.diff([row["wall_s"] for row in cellfed.Result(tmp_path).rounds], prepend=0)
    print(f"rounds of {expected.min():.2f} to {expected.max():.2f} s, off by {abs(actual / expected - 1).max():.1%}")
    assert actual == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_adaptive_beats_fedavg_on_ujiindoorloc_with_default_settings(tmp_path):
    skip_unless(shutil.which("redis-server"), "needs redis-server")
    settings = {"data.path": str(get_measured_data_path("ujiindoorloc/trainingData.csv.gz"))}
    with RunProcess(tmp_path, settings, scenario="ujiindoorloc") as run:
        run.wait_for_exit(timeout_s=600)
    adaptive = cellfed.Result(tmp_path)
    fedavg = cellfed.simulate("ujiindoorloc", set=settings | {"federation.method": "fedavg"})
    print(f"adaptive {adaptive.mean:.2f} m, fedavg {fedavg.mean:.2f} m")
    assert (adaptive.summary["rounds"], len(adaptive.subnodes)) == (60, 16)
    assert adaptive.mean <= min(12, 0.8 * fedavg.mean)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"federation.timing": "buffered", "rounds": 24, "radio.packet_errors": True, "selection.policy": "joint"},
        {"uplink.access": "analog", "federation.method": "fedavgm"},
        {"uplink.access": "analog", "federation.method": "fedavgm", "uplink.analog_scheme": "beamforming"}
        | {"radio.fading_model": "jakes", "radio.mobility_m_per_s": 3, "rounds": 4},
    ],
    ids=["buffered with packet errors", "analog", "beamforming under jakes"],
)
def test_buffered_rounds_and_analog_sums_end_with_the_simulated_models(scenario_path, tmp_path, settings):
    skip_unless(shutil.which("redis-server"), "needs redis-server")
    expected = cellfed.simulate(scenario_path, set=settings, out=tmp_path / "simulated")
    run_to_completion(tmp_path / "live", settings, scenario=scenario_path)
    assert read_model_bytes(tmp_path / "live") == read_model_bytes(expected.path)
    assert cellfed.Result(tmp_path / "live").summary["emulated_s"] == pytest.approx(expected.summary["emulated_s"])


@pytest.mark.slow
def test_live_buffered_run_without_a_radio_aggregates_uploads_on_arrival(tmp_path):
    run_to_completion(tmp_path, {"federation.timing": "buffered", "federation.buffer": 2, "rounds": 20})
    upload_counts = [record["fields"]["uploads"] for record in cellfed.Result(tmp_path).trace("Aggregation")]
    assert len(upload_counts) == 20 and min(upload_counts) == 2
