"""Federated training of policies of different sizes, end to end."""

import re

import gymnasium
import numpy as np
import pytest
import torch

import cellfed
from cellfed_core.environments import POWER_CONTROL
from tests.cluster import read_model_bytes
from tests.paths import ROOT
from tests.subnode.reinforcement.runs import (
    make_attach_event,
    make_cell_environments,
    make_small_settings,
    simulate_power_control,
)

DOCS_PATH = ROOT / "docs/reinforcement.md"
TWO_SIZES = make_cell_environments(2, 4)


def train_weights(overrides, subnode="ue-001"):
    module = (
        simulate_power_control(TWO_SIZES, {"federation.method": "fedavg", "rounds": 1} | overrides)
        .model(subnode)
        .module
    )
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().numpy()


@pytest.fixture(scope="module")
def initial_weights():
    return train_weights({"training.learning_rate": 1e-12})


@pytest.fixture(scope="module")
def trained_result():
    """Return a run in which a subnode with more users than any member attaches in round 12."""
    return simulate_power_control(
        make_cell_environments(2, 3, 4, 2, 3, 4, 5),
        {"rounds": 20, "reinforcement.test_episodes": 64} | make_attach_event("ue-007", 12),
    )


def test_every_policy_size_outperforms_full_power_and_approaches_wmmse(trained_result):
    assert len(trained_result.subnodes) == 7
    for metrics in (subnode["metrics"] for subnode in trained_result.subnodes):
        assert metrics["random_return"] < metrics["full_power_return"] < metrics["return"]
        assert metrics["return"] > 0.9 * metrics["wmmse_return"]


def test_larger_subnode_attaches_mid_training_and_shares_member_weights(trained_result):
    assert [record["round"] for record in trained_result.trace("Admission", "ue-007")] == [12]
    assert 0 < trained_result.summary["subnodes"]["ue-007"]["rounds_selected"] <= 9
    shared = simulate_power_control(
        make_cell_environments(2, 5), {"federation.method": "fedavg"} | make_attach_event("ue-002", 2)
    )
    member, attached_actor = (shared.model(subnode).module.actor for subnode in ("ue-001", "ue-002"))
    assert (attached_actor[0].in_features, attached_actor[-1].out_features) == (15, 5)
    assert member[0].weight.equal(attached_actor[0].weight[:, :6]) and member[-1].weight.equal(
        attached_actor[-1].weight[:2]
    )


def test_a_saved_policy_beats_full_power_in_a_fresh_environment(trained_result):
    policy, environment = cellfed.Result(trained_result.path).model("ue-003"), gymnasium.make(POWER_CONTROL, users=4)

    def measure_throughput(actor):
        return sum(environment.step(actor(environment.reset(seed=seed)[0]))[1] for seed in range(100))

    assert measure_throughput(lambda observation: policy.predict([observation])[0]) > 1.1 * measure_throughput(
        lambda _: np.ones(4)
    )


def test_test_signalling_takes_the_negated_return_as_its_loss(trained_result):
    assert {record["fields"]["loss"] for record in trained_result.trace("TestSignalling")} == {"negated_return"}
    uploads = [record["fields"] for record in trained_result.trace("LocalModelUpload")]
    assert uploads and all(upload["validation_loss"] == -upload["validation_metric"] < 0 for upload in uploads)
    decisions = [record["fields"] for record in trained_result.trace("TypeDecision")]
    assert decisions and all(decision["result"]["global_loss"] < 0 for decision in decisions)


def test_decay_retains_a_fraction_of_the_previous_policy(initial_weights):
    plain = train_weights({})
    assert np.abs(plain - initial_weights).max() > 0.01
    np.testing.assert_allclose(
        train_weights({"federation.decay": 0.75}), 0.75 * initial_weights + 0.25 * plain, atol=1e-6
    )


@pytest.mark.parametrize(
    ("method", "key"), [("fedprox", "federation.fedprox_mu"), ("individualized", "personalization.mu")]
)
def test_proximal_term_limits_distance_from_the_received_policy(initial_weights, method, key):
    overrides = {"federation.method": method, "federation.server_momentum": 0, "training.iterations": 16}
    unconstrained_distance, constrained_distance = (
        np.linalg.norm(train_weights(overrides | {key: mu}) - initial_weights) for mu in (0.0, 1.0)
    )
    assert 0 < constrained_distance < unconstrained_distance / 2


def test_residual_delivery_sends_differences_and_trains_the_same_policy():
    def count_delta_deliveries(form):
        result = simulate_power_control(TWO_SIZES, {"downlink.form": form})
        return sum("base_version" in str(record["fields"]) for record in result.trace(node="ue-001"))

    assert count_delta_deliveries("difference") > count_delta_deliveries("weights") == 0
    residual, full_weights = (train_weights({"rounds": 3, "downlink.form": form}) for form in ("difference", "weights"))
    np.testing.assert_allclose(residual, full_weights, atol=1e-4)


def test_compress_alignment_outperforms_full_power():
    result = simulate_power_control(make_cell_environments(3, 4, 3, 4), {"rounds": 20, "model.alignment": "compress"})
    assert result.mean > 1.05 * result.summary["metric"]["others"]["full_power_return"]


def test_local_method_result_is_independent_of_other_subnodes():
    single_result, joint_result = (
        simulate_power_control(environments, {"federation.method": "local"})
        for environments in (make_cell_environments(2), make_cell_environments(2, 5))
    )
    file = "subnode-ue-001.safetensors"
    assert read_model_bytes(single_result.path)[file] == read_model_bytes(joint_result.path)[file]


@pytest.mark.thorough
def test_real_processes_train_the_same_policies_as_the_simulator():
    settings = make_small_settings(
        [*make_cell_environments(2, 4), "CartPole-v1"], {"tests.every": 2, "reinforcement.longest_episode": 20}
    )
    live, simulated = (
        cellfed.run("power-control", set=settings, hosts=1),
        cellfed.simulate("power-control", set=settings),
    )
    assert read_model_bytes(live.path) == read_model_bytes(simulated.path)
    assert live.summary["metric"] == simulated.summary["metric"]


@pytest.mark.slow
def test_cartpole_and_acrobot_each_learn_their_task_in_one_run():
    result = cellfed.simulate("cartpole-acrobot", set={"seed": 100, "federation.measure_every": 0})
    scores = [subnode["metric"] for subnode in result.subnodes]
    assert min(scores[0::2]) > 400 and min(scores[1::2]) > -150


def test_documented_scenario_trains(tmp_path):
    (scenario,) = re.findall(r"```toml\n(.*?)```", DOCS_PATH.read_text(), re.DOTALL)
    (tmp_path / "mine.py").touch()
    (tmp_path / "own.toml").write_text(scenario)
    short_run_settings = {
        "rounds": 1,
        "reinforcement.horizon": 16,
        "reinforcement.longest_episode": 16,
        "training.iterations": 2,
    }
    result = cellfed.simulate(tmp_path / "own.toml", set=short_run_settings)
    assert [subnode["metric"] > 0 for subnode in result.subnodes] == [True, False] * 2  # Pendulum's rewards are costs
