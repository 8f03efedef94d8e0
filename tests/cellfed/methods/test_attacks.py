"""`[attack]` in whole simulations, and robust mixing."""

import numpy as np
import pytest
import torch

import cellfed
from cellfed.runtime.preflight.scenario_checks import check_scenario
from cellfed.scenarios import load_scenario
from cellfed_core.models.tasks import tasks
from subnode.data.flipped_labels import FlippedBatchLoader
from subnode.learners.echo import EchoLearner
from tests.cluster import read_model_bytes

ECHO = {"rounds": 1, "federation.subnodes": 4, "federation.method": "fedavg", "model.megabytes": 0.001}
CLUSTERS = {"rounds": 4, "federation.subnodes": 8, "model.hidden": [8], "training.iterations": 4}


def get_attackers(result):
    return [row["id"] for row in result.subnodes if row["attacker"]]


def simulate_echo_step(settings):
    """Return the run, and the change of the global model's first weight."""
    steps = []

    @cellfed.method
    class Recording(cellfed.Method):
        needs_only_sum = True

        def aggregate(self, server, uploads):
            steps.append(float((server.mean(uploads) - server.model).flat()[0]))

    return cellfed.simulate("echo", set=ECHO | {"federation.method": "recording"} | settings), steps[0]


@pytest.mark.parametrize("settings", [{}, {"federation.central_nodes": 2, "radio.time_scale": 0}])
def test_an_omniscient_attack_uses_the_honest_updates_of_all_cells(settings):
    result, step = simulate_echo_step({"attack.kind": "ipm"} | settings)
    (attacker,) = get_attackers(result)
    honest_mean = np.mean([EchoLearner(row["id"]).increment for row in result.subnodes if row["id"] != attacker])
    assert step == pytest.approx((3 - 2) * honest_mean / 4, rel=1e-3)
    assert [(record["destinations"], record["fields"]) for record in result.trace("Attack")] == [
        ([attacker], {"attack": "ipm"})
    ]


def test_under_secure_aggregation_an_attacker_negates_its_own_update():
    result, step = simulate_echo_step({"attack.kind": "sign_flip", "privacy.secure_aggregation": True})
    updates = [EchoLearner(row["id"]).increment * (-1 if row["attacker"] else 1) for row in result.subnodes]
    assert step == pytest.approx(np.mean(updates), abs=1e-4)


@pytest.mark.parametrize(
    ("value", "rejects_outliers", "rejected_count"), [(1e6, True, 1), (1e6, False, 0), (np.nan, False, 1)]
)
def test_reject_outliers_decides_whether_a_custom_attack_reaches_the_aggregator(
    value, rejects_outliers, rejected_count, monkeypatch
):
    monkeypatch.setitem(cellfed.attack.entries, "constant", lambda update, honest, rng: np.full_like(update, value))
    result, step = simulate_echo_step({"attack.kind": "constant", "federation.reject_outliers": rejects_outliers})
    assert result.summary["rejected_uploads"] == rejected_count
    assert (step > 1e5) == (not rejected_count)


@pytest.mark.parametrize("kind", ["label_flip", "gaussian"])
@pytest.mark.thorough
def test_results_count_honest_subnodes_and_survive_a_resume(kind, tmp_path):
    settings = CLUSTERS | {"attack.kind": kind, "federation.aggregator": "multi_krum", "training.schedule": "constant"}
    settings |= {"personalization.first_type": "individualized", "tests.every": 0, "federation.reject_outliers": False}
    result = cellfed.simulate("clusters", set=settings)
    honest_metrics = [row["metric"] for row in result.subnodes if not row["attacker"]]
    assert len(honest_metrics) == 6 and result.summary["metric"]["left_out"] == get_attackers(result)
    assert (result.mean, result.worst) == pytest.approx((np.mean(honest_metrics), max(honest_metrics)))
    cellfed.simulate("clusters", set=settings | {"rounds": 2}, out=tmp_path)
    cellfed.simulate("clusters", set=settings, out=tmp_path, resume=True)
    assert read_model_bytes(tmp_path) == read_model_bytes(result.path)


def test_neighbours_are_tested_without_the_global_model():
    settings = CLUSTERS | {"federation.method": "individualized", "personalization.global_takes": "updates"}
    result = cellfed.simulate("clusters", set=settings | {"federation.aggregator": "median"})
    assert not result.summary["rejected_uploads"] and "'trust'" in str(list(result.trace("LocalModelUpload")))


@pytest.mark.thorough
def test_tests_remove_label_flippers_from_the_mixtures():
    settings = CLUSTERS | {"rounds": 12, "training.iterations": 20, "attack.kind": "label_flip"}
    settings |= {"federation.method": "individualized", "federation.aggregator": "median"}
    settings |= {"data.generated.heterogeneity": 0.0, "personalization.sharpness": 0}  # similarity cannot help
    result = cellfed.simulate("clusters", set=settings)
    attackers = get_attackers(result)
    mixtures = {record["destinations"][0]: record["fields"]["weights"] for record in result.trace("Mixing")}
    attacker_weights = [
        sum(weights.get(attacker, 0) for attacker in attackers)
        for owner, weights in mixtures.items()
        if owner not in attackers
    ]
    assert len(attacker_weights) == 6 and np.mean(attacker_weights) < 0.25 * 0.2 * 2 / 7  # a quarter of equal weights


@pytest.mark.parametrize(
    ("task", "targets", "expected"),
    [
        ("classification", [0, 1, 3, -100], [3, 2, 0, -100]),
        ("regression", [0.5], [-0.5]),
        ("multilabel", [0.0, 1], [1, 0]),
    ],
)
def test_label_flip_mirrors_each_kind_of_target(task, targets, expected):
    assert FlippedBatchLoader(None, tasks[task], 4).flip_targets(torch.tensor(targets)).tolist() == expected


@pytest.mark.parametrize(
    ("settings", "live", "message"),
    [
        ({"attack.kind": "alei"}, False, "did you mean 'alie'"),
        ({"attack.kind": "alie"}, True, "only for `simulate`"),
        ({"attack.kind": "alie", "privacy.secure_aggregation": True}, False, "needs individual uploads"),
        ({"attack.kind": "label_flip"}, False, "needs labels"),
        ({"attack.kind": "ipm", "attack.fraction": 0.01}, False, "is no attacker"),
        ({"attack.kind": "ipm", "attack.subnodes": ["nobody"]}, False, "does not take part"),
    ],
)
def test_an_impossible_attack_is_refused(settings, live, message):
    with pytest.raises(cellfed.CellfedError, match=message):
        check_scenario(load_scenario("echo", ECHO | settings), live=live)


def test_attack_without_a_return_value_is_rejected():
    cellfed.attack.named("no_return")(lambda update, honest_updates, rng: None)
    with pytest.raises(cellfed.CellfedError, match="must return an array of real numbers, not None"):
        cellfed.simulate("echo", set=ECHO | {"attack.kind": "no_return"})
