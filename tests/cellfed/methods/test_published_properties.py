"""Tests that each method reproduces its published property."""

import numpy as np
import pytest
from torch import nn

from tests.cellfed.methods.closed_form import build_linear, load_model_weights, make_rows, simulate_method


def make_regression_data(seed, slopes, scales=1, row_count=40, noise=0.0):
    rng = np.random.default_rng(seed)
    x = (rng.standard_normal((row_count, len(slopes))) * scales).astype(np.float32)
    return x, x @ np.array(slopes, np.float32)[:, None] + noise * rng.standard_normal((row_count, 1), np.float32)


# The subnodes have different optima; each has high curvature on the axis where the other has low curvature.
HETEROGENEOUS_DATA = {"a": make_regression_data(0, [2, -1], [1, 0.3]), "b": make_regression_data(1, [-1, 3], [0.3, 1])}
LEAST_SQUARES_SOLUTION = np.linalg.lstsq(
    *(np.concatenate(arrays) for arrays in zip(*HETEROGENEOUS_DATA.values(), strict=True))
)[0].ravel()
CLUSTERED_DATA = {
    f"s{index}": make_regression_data(index, [[2, 0], [0, 2], [-2, -2]][index % 3], row_count=30, noise=0.1)
    for index in range(9)
}
HOLDOUT_SETTINGS = {"data__validation_share": 0.2, "data__test_share": 0.3, "training__iterations": 5, "rounds": 12}


def compute_least_squares_distance(method, **settings):
    settings = {"rounds": 30, "training__iterations": 15, "training__batch_size": 40} | settings
    result = simulate_method(
        method, HETEROGENEOUS_DATA, lambda: build_linear(input_count=2), **{"training__learning_rate": 0.1} | settings
    )
    return np.linalg.norm(load_model_weights(result) - LEAST_SQUARES_SOLUTION)


def run_on_clusters(method, **settings):
    return simulate_method(method, CLUSTERED_DATA, lambda: build_linear(input_count=2), **HOLDOUT_SETTINGS | settings)


def test_scaffold_reaches_the_pooled_solution_where_fedavg_drifts():
    assert compute_least_squares_distance("scaffold") < 1e-3
    assert compute_least_squares_distance("pooled", training__batch_size=80) < 1e-3
    assert compute_least_squares_distance("fedavg") > 0.3


def test_scaffold_discards_the_control_variate_of_a_departed_subnode():
    leave_events = [{"round": 3, "subnode": "b", "action": "leave"}]
    assert load_model_weights(
        simulate_method("scaffold", rounds=20, events=leave_events, training__iterations=2)
    ) == pytest.approx(4, abs=1e-3)


def test_fedprox_drifts_less_than_fedavg():
    assert (
        compute_least_squares_distance("fedprox", federation__fedprox_mu=2)
        < compute_least_squares_distance("fedavg") / 2
    )


@pytest.mark.parametrize(("method", "settings"), [("fedavgm", {}), ("fedadam", {"methods.fedadam.learning_rate": 0.2})])
def test_server_optimizers_compensate_for_small_local_steps(method, settings):
    small_step_settings = {"rounds": 20, "training__iterations": 1, "training__learning_rate": 0.02}
    assert (
        compute_least_squares_distance(method, **small_step_settings, **settings)
        < compute_least_squares_distance("fedavg", **small_step_settings) / 2
    )


def test_fednova_removes_the_bias_of_unequal_steps():
    """Subnode b has 3 times the rows of a and runs 3 times the steps, so FedAvg weights it 9 times as much."""
    settings = {"training__epochs": 1, "training__batch_size": 1, "training__learning_rate": 0.02, "rounds": 70}
    data = {"a": make_rows(0), "b": make_rows(4, 3)}
    assert load_model_weights(simulate_method("fednova", data, **settings)) == pytest.approx(3, abs=0.05)
    assert load_model_weights(simulate_method("fedavg", data, **settings)) == pytest.approx(3.6, abs=0.05)


def test_ifca_recovers_planted_clusters_and_multicasts_each_once():
    result = run_on_clusters("ifca")
    models = [tuple(load_model_weights(result, subnode)) for subnode in CLUSTERED_DATA]
    assert models == 3 * models[:3]
    np.testing.assert_allclose(models[:3], [[2, 0], [0, 2], [-2, -2]], atol=0.1)
    deliveries = [record for record in result.trace("FederatedModelDelivery", round=10) if record["step"] == "S24"]
    assert [
        (record["fields"]["header"]["name"], record["mode"], len(record["destinations"])) for record in deliveries
    ] == [(f"cluster{cluster_number}", "multicast", 9) for cluster_number in (1, 2, 3)]


@pytest.mark.parametrize("method", ["fedamp", "individualized"])
def test_mixing_weights_concentrate_on_the_same_cluster(method):
    *_, mixing = run_on_clusters(method).trace("Mixing", node="s0")
    assert sum(mixing["fields"]["weights"].get(name, 0) for name in ("s0", "s3", "s6")) > 0.99
    assert mixing["fields"]["weights"]["s3"] > 0.01


@pytest.mark.parametrize("method", ["adaptive", "ditto", "finetune", "local"])
def test_personalized_methods_outperform_fedavg_on_clustered_data(method):
    assert run_on_clusters(method).mean < run_on_clusters("fedavg").mean / 5


def test_finetune_retains_the_global_model_if_fine_tuning_increases_the_loss():
    result = run_on_clusters("finetune", methods={"finetune": {"rate_share": 20}})
    assert load_model_weights(result, "s0") == load_model_weights(result)


@pytest.mark.parametrize("method", ["fedper", "fedrep"])
@pytest.mark.thorough
def test_a_shared_body_finds_the_direction_that_all_heads_use(method):
    """A subnode's five training rows are too few to identify the direction in eight dimensions."""
    direction = np.ones(8) / 8**0.5
    data = {
        f"s{index}": make_regression_data(index, (0.5 + index / 10) * direction, row_count=10) for index in range(16)
    }

    def compute_error(method):
        settings = {"data__test_share": 0.5, "rounds": 30, "training__iterations": 4, "training__learning_rate": 0.04}
        return simulate_method(
            method, data, lambda: nn.Sequential(nn.Linear(8, 1, bias=False), build_linear(1)), **settings
        ).mean

    assert compute_error(method) < min(compute_error("local"), compute_error("fedavg")) / 2
