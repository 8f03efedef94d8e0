"""Black-box tests of the guarantees of `privacy.epsilon`."""

import json

import numpy as np
import pytest
from prv_accountant import GaussianMechanism, PoissonSubsampledGaussianMechanism, PRVAccountant
from scipy.stats import binomtest, chi2
from torch import nn

import cellfed
from ai_mgmt_node.federation.method_runner import Federation
from cellfed_core.aggregation.transforms import fixed_point
from cellfed_core.privacy import secure_random
from cellfed_core.privacy.updates import ClippedUpdate
from cellfed_core.protocol import pb
from cellfed_core.storage.model_files import read_model_spec, read_privacy_releases
from central_node.rounds.accumulators import word_sum
from tests.central_node.privacy.audit import CanaryMethod, estimate_epsilon_lower_bound
from tests.central_node.privacy.runs import MASKED, SMALL_ECHO, RecordingCluster, load_global_vector, zero_subnode_terms
from tests.cluster import LINEAR, make_linear_data, read_trace_records

PRIVATE = {"privacy.epsilon": 8}
SAMPLED = {"selection.policy": "random", "selection.fraction": 0.25}


def list_noise_records(result):
    return [record["fields"] for record in read_trace_records(result.directory.path) if record["message"] == "Noise"]


def compute_reference_epsilon(releases):
    parameter_pairs = [(entry["noise_multiplier"], entry["sampling_rate"]) for entry in releases]
    counts = [parameter_pairs.count(pair) for pair in dict.fromkeys(parameter_pairs)]
    mechanisms = [
        GaussianMechanism(noise) if rate == 1 else PoissonSubsampledGaussianMechanism(rate, noise)
        for noise, rate in dict.fromkeys(parameter_pairs)
    ]
    return PRVAccountant(mechanisms, 0.02, 1e-8, counts).compute_epsilon(1e-5, counts)[1]


@pytest.fixture
def model_changes(monkeypatch):
    """Record each round's change of the global model, which every subnode observes."""
    recorded_changes, aggregate = [], Federation.aggregate

    def record_change(self, request):
        previous_vector, result = self.server.model.flat(), aggregate(self, request)
        recorded_changes.append(self.server.model.flat().astype(float) - previous_vector)
        return result

    monkeypatch.setattr(Federation, "aggregate", record_change)
    return recorded_changes


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        (SAMPLED, 0.25),
        ({"selection.policy": "paoi", "radio.resource_blocks": 4}, 1),
        pytest.param(SAMPLED | MASKED, 1, marks=pytest.mark.slow),
    ],
    ids=["poisson", "paoi", "masked"],
)
def test_reported_epsilon_matches_an_independent_accountant(settings, rate):
    data = make_linear_data(dict.fromkeys("abcdefghijklmnop", 1), row_count=20)
    result = cellfed.simulate(LINEAR, data=data, set=PRIVATE | settings | {"rounds": 5, "federation.method": "fedavg"})
    spent, releases = result.summary["privacy"]["epsilon"], list_noise_records(result)
    assert [entry["sampling_rate"] for entry in releases] == [1] * 6 + [rate] * 5
    assert spent == pytest.approx(compute_reference_epsilon(releases), abs=0.01) and 7.95 < spent <= 8
    assert json.loads(result.directory.status.read_text())["privacy"]["epsilon"] == releases[-1]["epsilon"] == spent
    assert read_privacy_releases(result.directory.get_model_path()) == result.summary["privacy"]["releases"]


@pytest.mark.thorough
def test_noise_has_the_reported_scale_in_empty_rounds_and_sampling_is_secret(model_changes):
    scenario = SMALL_ECHO | PRIVATE | SAMPLED | {"model.megabytes": 0.2, "rounds": 30, "federation.subnodes": 4}
    first, second = (cellfed.simulate("echo", set=scenario) for _ in range(2))
    samples = [[entry["destinations"] for entry in result.trace("Selection")] for result in (first, second)]
    assert samples[0] != samples[1] and [] in samples[0] + samples[1]
    assert binomtest(sum(map(len, samples[0] + samples[1])), 240, 0.25).pvalue > 1e-6
    assert abs(np.corrcoef(model_changes[0], model_changes[30])[0, 1]) < 0.03
    for change, noise in zip(model_changes, list_noise_records(first) + list_noise_records(second), strict=True):
        deviation = noise["noise_multiplier"] * noise["clip_norms"][0] / np.sqrt(0.98)  # over one expected subnode
        squares = np.sum((change - change.mean()) ** 2) / deviation**2  # every echo moves all values alike
        assert chi2.ppf(1e-9, 49_999) < squares < chi2.isf(1e-9, 49_999)


@pytest.mark.slow
@pytest.mark.parametrize("defect", ["none", "half the noise", "no clipping"])
def test_an_audit_finds_no_more_than_the_claimed_epsilon_and_catches_a_broken_version(
    monkeypatch, model_changes, defect
):
    monkeypatch.setitem(cellfed.method.entries, "canaries", CanaryMethod)
    if defect == "half the noise":
        normal = secure_random.draw_normal
        monkeypatch.setattr(secure_random, "draw_normal", lambda count: normal(count) / 2)
    if defect == "no clipping":
        monkeypatch.setattr(
            ClippedUpdate, "build_clipped_vector", lambda _, update, norms: np.r_[np.minimum(update, 5), 0]
        )
        monkeypatch.setattr(
            fixed_point, "encode_bounded_term", lambda vector, weight: (vector * weight * 2**30).astype("u4")
        )
        monkeypatch.setattr(word_sum, "exceeds_bound", lambda *_: False)
    count, rounds = 250, 4
    scenario = {"federation.method": "canaries", "federation.subnodes": count, "rounds": rounds, "privacy.epsilon": 12}
    result = cellfed.simulate("echo", set=SMALL_ECHO | scenario | {"model.megabytes": 0.02})
    scores = np.array(
        [
            change * count / entry["clip_norms"][0]
            for change, entry in zip(model_changes, list_noise_records(result), strict=True)
        ]
    )
    epsilon_lower_bound, claimed = (
        estimate_epsilon_lower_bound(scores[:, :count], scores[:, count:], 0.5, rounds, 1e-5),
        result.summary["privacy"],
    )
    assert (
        epsilon_lower_bound > claimed["epsilon"]
        if defect != "none"
        else claimed["epsilon"] / 3 < epsilon_lower_bound <= claimed["epsilon"]
    )


def test_one_subnodes_rows_reach_other_subnodes_only_through_the_noisy_model(tmp_path, monkeypatch):
    """With zero noise and a zero term from one subnode, the other subnodes' messages must not depend on its rows."""
    monkeypatch.setattr(secure_random, "draw_normal", np.zeros)
    zero_subnode_terms(monkeypatch, "z")
    base_data = make_linear_data(dict.fromkeys("abcde", 1))
    scenario = {"privacy.epsilon": 400, "rounds": 5, "tests.every": 1, "tests.threshold": None, "training.epochs": 1}
    scenario |= {"tests.anomaly_factor": 3, "radio.resource_blocks": 3, "selection.policy": "efficiency"}
    scenario["selection.max_wait_rounds"] = 2

    def record_other_subnodes_view(name, rows):
        cluster = RecordingCluster(tmp_path / name, LINEAR, scenario, base_data | {"z": rows})
        result = cluster.run()
        assert result.summary["subnodes"]["z"]["rounds_selected"]
        sent = [(id, message) for id, message in cluster.sent if id != "z"]
        observed_messages = [
            (id, p.header, bytes(p.payload)) for id, p in sent if not isinstance(p.body, pb.ResourceConfiguration)
        ]
        return sorted(observed_messages), load_global_vector(result).tolist()

    features, targets = make_linear_data({"z": -5}, row_count=900)["z"]
    assert record_other_subnodes_view("alike", base_data["a"]) == record_other_subnodes_view(
        "apart", (features * 1e3 + 7, targets)
    )


def test_buffers_get_noise_and_a_separate_clip_norm_and_counters_are_unchanged():
    def build_module():
        return nn.Sequential(nn.Linear(2, 200), nn.BatchNorm1d(200), nn.Linear(200, 1))

    def train_batch_norm():
        scenario = PRIVATE | {"rounds": 1, "federation.method": "fedavg", "training.learning_rate": 0.001}
        result = cellfed.simulate(model=build_module, data=make_linear_data(dict.fromkeys("abc", 1)), set=scenario)
        assert len(list_noise_records(result)[-1]["clip_norms"]) == 2
        multipliers.append(list_noise_records(result)[-1]["noise_multiplier"])
        return result.model().module[1]

    multipliers = []
    first, second = train_batch_norm(), train_batch_norm()
    # The noise on a scale-free coordinate, times the gain, in each of two runs; 3 subnodes and 400 coordinates.
    noise = multipliers[0] / 3 * np.sqrt(400 / 0.3)
    expected_deviation = np.sqrt(2) * 0.7 * noise * 1.5 / (1 + noise**2)
    assert (first.running_mean - second.running_mean).std() == pytest.approx(expected_deviation, rel=0.3)
    assert first.running_var.min() > 0 and first.num_batches_tracked == 0


def test_training_failure_is_not_revealed(monkeypatch, caplog):
    class FailingMethod(cellfed.Method):
        def train(self, local, received):
            return {"model": received["model"] * (np.nan if local.id == "ue-002" else 1)}

    monkeypatch.setitem(cellfed.method.entries, "fragile", FailingMethod)
    for overrides in ({}, MASKED):
        result = cellfed.simulate("echo", set=SMALL_ECHO | PRIVATE | overrides | {"federation.method": "fragile"})
        assert next(result.trace("Aggregation"))["fields"]["uploads"] == 16 and not list(result.trace("Rejected"))
    assert "ue-002 failed in round 1: non-finite values" in caplog.text


def test_per_subnode_scaling_spends_no_budget(caplog):
    rng = np.random.default_rng(0)
    data = {
        f"s{index}": (rng.normal([500 * index, 5e-9], [20, 1e-9], (80, 2)), rng.normal(90, 8, 80)) for index in range(3)
    }
    scenario = PRIVATE | {"data.scaling": "subnode", "rounds": 1, "federation.method": "fedavg"}
    result = cellfed.simulate(LINEAR, data=data, set=scenario)
    assert "S501" not in {record["step"] for record in result.trace("Noise")}
    assert "unscaled" not in caplog.text
    features = read_model_spec(result.directory.get_model_path("s2")).features
    assert np.allclose(np.frombuffer(features.centre), [1000, 5e-9], rtol=0.1, atol=0)
    assert np.allclose(np.frombuffer(features.scale), [20, 1e-9], rtol=0.3, atol=0)


@pytest.mark.thorough
def test_scaling_is_noisy_and_rare_classes_are_excluded():
    rng = np.random.default_rng(0)
    data = {f"s{index}": (rng.normal(500, 20, (20, 2)), rng.choice(["in", "out"], 20)) for index in range(100)}
    data["s0"][1][:10] = "own"
    scenario = PRIVATE | {"data.task": "classification", "rounds": 1, "federation.method": "fedavg"}
    results = [cellfed.simulate(LINEAR, data=data, set=scenario) for _ in range(2)]
    first, second = (read_model_spec(result.directory.get_model_path()) for result in results)
    assert first.classes == ["in", "out"] and first.features.centre != second.features.centre
    assert np.abs(np.frombuffer(first.features.centre) - 500).max() < 60
    assert results[0].summary["subnodes"]["s0"]["present"]
    with pytest.raises(cellfed.CellfedError, match="too few subnodes have each class"):
        cellfed.simulate(LINEAR, data=dict(list(data.items())[:3]), set=scenario)
    listed = cellfed.simulate(
        LINEAR, data=dict(list(data.items())[:3]), set=scenario | {"privacy.classes": ["in", "out"]}
    )
    assert listed.model().classes == ["in", "out"]


@pytest.mark.parametrize("round", [2, 6])
def test_a_replayed_round_is_charged_again_and_the_run_stays_within_its_budget(tmp_path, round):
    cluster = RecordingCluster(tmp_path, "echo", SMALL_ECHO | PRIVATE | {"rounds": 6, "federation.subnodes": 4})
    result = cluster.run(lambda cluster: cluster.crash_in_aggregation("central", round))
    summary, releases = result.summary, list_noise_records(result)
    assert (summary["rounds"], summary["stopped_by"]) == ((6, "rounds") if round == 2 else (5, "budget"))
    assert len(releases) == summary["rounds"] + 1
    assert compute_reference_epsilon(releases) == pytest.approx(summary["privacy"]["epsilon"], abs=0.01)
    assert summary["privacy"]["epsilon"] <= 8


def test_sampled_subnode_learns_nothing_about_other_samples(tmp_path):
    scenario = SMALL_ECHO | PRIVATE | SAMPLED | {"rounds": 8, "radio.resource_blocks": 4}
    cluster = RecordingCluster(tmp_path, "echo", scenario)
    cluster.run()
    instructions = [p.body for _, p in cluster.sent if isinstance(p.body, pb.TrainingInstruction) and p.body.term.share]
    assert {(entry.term.share, entry.HasField("resource_block")) for entry in instructions} == {(1 / 16, False)}
