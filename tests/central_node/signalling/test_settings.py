"""Each signalling setting has the specified effect on the messages or the result."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import cellfed
from tests.cluster import LINEAR, make_linear_data, read_model_bytes

METHODS = [name for name in cellfed.method.entries if name != "fedproto"]  # it needs class labels
SLOPES = {"a": 1, "b": 1, "c": 0.5, "z": -1}
MIXING = {"federation.method": "individualized", "personalization.own_share": 0.5, "training.iterations": 6}
MLP = {"model.structure": "mlp", "model.hidden": [8]}


def simulate_linear(settings, slopes=SLOPES):
    return cellfed.simulate(LINEAR, data=make_linear_data(slopes), set=settings)


def load_flat_weights(result, subnode):
    tensors = load_file(result.path / "models" / f"subnode-{subnode}.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors) if name.endswith(("weight", "bias"))])


def get_metric(result, subnode=None):
    return result.summary["subnodes"][subnode]["metric"] if subnode else result.summary["metric"]["mean"]


def test_each_method_produces_a_distinct_model():
    settings = MLP | {"federation.server_momentum": None, "tests.every": 1, "rounds": 4}
    results = {method: simulate_linear(settings | {"federation.method": method}) for method in METHODS}
    assert len({load_flat_weights(result, "z").tobytes() for result in results.values()}) == len(METHODS)
    for personalized_method in (
        "adaptive",
        "individualized",
        "fedper",
        "fedrep",
        "ditto",
        "finetune",
        "ifca",
        "fedamp",
        "local",
    ):
        assert get_metric(results[personalized_method], "z") < get_metric(results["fedavg"], "z") / 2


@pytest.mark.parametrize(
    "change",
    [
        {"personalization.similarity": "euclidean"},
        {"personalization.similarity_of": "outputs"},
        {"personalization.similarity_of": "outputs", "personalization.similarity": "euclidean"},
        {"personalization.mix": "differences"},
        {"personalization.global_takes": "updates"},
        {"personalization.global_takes": "models"},
        {"personalization.global_steps": 0.2},
        {"personalization.mu": "subnode"},
    ],
    ids=str,
)
def test_a_variant_of_mixing_changes_the_models_and_still_personalizes(change):
    baseline, changed = simulate_linear(MLP | MIXING), simulate_linear(MLP | MIXING | change)
    assert not np.allclose(load_flat_weights(baseline, "a"), load_flat_weights(changed, "a"), atol=1e-6)
    assert get_metric(changed, "z") < get_metric(simulate_linear(MLP | MIXING | {"federation.method": "fedavg"}), "z")


def test_mu_regularizes_towards_the_received_model():
    """Step 1 has no penalty. Step 2 adds -rate * 2 mu * (first step), which cancels it when mu = 1 / (2 rate)."""
    settings = MIXING | {"rounds": 1, "training.batch_size": 100, "training.clip_norm": 0}
    settings |= {"personalization.global_takes": "updates"}  # All steps train the personalized model.
    initial_weights = load_flat_weights(simulate_linear(settings | {"training.learning_rate": 1e-12}, {"a": 1}), "a")
    one_step, two_steps, regularized = (
        load_flat_weights(
            simulate_linear(settings | {"training.iterations": steps, "personalization.mu": mu}, {"a": 1}), "a"
        )
        for steps, mu in ((1, 0), (2, 0), (2, 2.5))
    )
    np.testing.assert_allclose(regularized, two_steps - (one_step - initial_weights), atol=1e-6)


def test_difference_form_gives_the_same_models_as_weight_form():
    by_difference = simulate_linear(MIXING | {"uplink.form": "difference", "downlink.form": "difference"})
    np.testing.assert_allclose(
        load_flat_weights(by_difference, "z"), load_flat_weights(simulate_linear(MIXING), "z"), atol=1e-6
    )


def test_the_three_ways_to_signal_the_initial_model_give_the_same_models():
    results = [
        simulate_linear({"model.structure": "mlp", "model.signalling": signalling})
        for signalling in ("structure", "name", "seed")
    ]
    assert read_model_bytes(results[0].path) == read_model_bytes(results[1].path) == read_model_bytes(results[2].path)
    sent_bytes = [
        next(record for record in result.trace(message="InitialModel") if record["mode"] == "multicast")["bytes"]
        for result in results
    ]
    assert sent_bytes[0] > sent_bytes[1] > 20 * sent_bytes[2]


@pytest.mark.parametrize(
    ("stopping", "reason"), [({"stopping.target": 0.1}, "target"), ({"stopping.movement": 0.05}, "movement")]
)
def test_a_run_stops_early(stopping, reason):
    result = simulate_linear(stopping | {"rounds": 50, "training.iterations": 2}, {"a": 1, "b": 1})
    assert result.summary["stopped_by"] == reason
    assert 1 < result.summary["rounds"] < 10
    assert get_metric(result) < 0.15


def test_movement_over_three_versions_takes_one_round_more():
    settings = {"stopping.movement": 0.05, "rounds": 50, "training.iterations": 2}
    two_version_run, three_version_run = (
        simulate_linear(settings | {"stopping.versions": count}, {"a": 1, "b": 1}) for count in (2, 3)
    )
    assert three_version_run.summary["rounds"] == two_version_run.summary["rounds"] + 1


@pytest.mark.parametrize("method", ["adaptive", "ditto", "fedper", "scaffold"])
def test_a_move_may_bring_a_new_class(method):
    x = np.random.default_rng(0).normal(size=(150, 1))
    data = {"a": (x, (x[:, 0] > 0) * 1), "b": (x, (x[:, 0] > 0) * 1), "c": (x, (x[:, 0] > 0) * 2)}
    move = {"round": 3, "subnode": "b", "action": "move", "surroundings": "c"}
    settings = {"rounds": 10, "federation.subnodes": 2, "federation.method": method, "events": [move]}
    result = cellfed.simulate(data=data, set=settings | {"training.momentum": 0.5, "uplink.compression": "topk"})
    assert result.model("b").predict([[1.0]]).tolist() == [2]
    assert not any(result.trace("Rejected"))


def test_subnodes_with_identical_distributions_stay_global():
    results = [
        simulate_linear({"tests.every": 1, "rounds": 8, "seed": seed}, dict.fromkeys("abcdefgh", 1))
        for seed in range(4)
    ]
    assert np.mean([subnode["type"] == "global" for result in results for subnode in result.subnodes]) >= 0.8


def test_moved_subnode_reports_anomaly_and_is_individualized():
    result = cellfed.simulate("move", set={"rounds": 34, "federation.subnodes": 4})
    steps = [(record["round"], record["message"], record["fields"]) for record in result.trace(node="ue-002")]
    assert (22, "AnomalyReport") in [step[:2] for step in steps]
    decisions = [fields for round, name, fields in steps if name == "TypeDecision" and round > 22]
    assert (decisions[0]["trigger"], decisions[0]["type"]) == ("anomaly", "individualized")
    assert decisions[-1]["result"]["individualized_loss"] < decisions[0]["result"]["global_loss"] / 2
