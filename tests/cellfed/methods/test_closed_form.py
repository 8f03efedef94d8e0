"""Each method's formulas, through the real nodes, on numbers small enough to check by hand."""

import math

import pytest
from pytest import approx
from torch import nn

import cellfed
from cellfed.methods.scaffold import Scaffold
from tests.cellfed.methods.closed_form import build_linear, load_model_weights, make_rows, simulate_method


def build_two_layers():
    return nn.Sequential(build_linear(1), build_linear(1))


def test_fedavg_weighs_by_samples():
    assert load_model_weights(simulate_method("fedavg")) == approx(2 / 4 + 4 * 3 / 4)


@pytest.mark.parametrize(
    ("method", "settings", "momentum"),
    [
        ("fedavg", {}, 0),
        ("fedavgm", {}, 1 / 4),  # (3 - 2) / (3 + 1), since the momentum ramps up
        ("fedavgm", {"federation__server_momentum": 0.1}, 0.1),
        *(
            (method_name, {"federation__server_momentum": 0.1}, 0.1)
            for method_name in ("fedavg", "ditto", "fednova", "scaffold")
        ),
    ],
)
def test_server_momentum_adds_a_fraction_of_the_previous_step(method, settings, momentum):
    """Without momentum, the global model is 3.5, 5.25 and 6.125 after each round."""
    assert load_model_weights(simulate_method(method, rounds=3, **settings)) == approx(6.125 + momentum * 1.75)


def test_decay_retains_a_fraction_of_the_previous_global_model():
    assert load_model_weights(
        simulate_method("fedavg", model=lambda: build_linear(1), federation__decay=0.75)
    ) == approx(0.75 * 1 + 0.25 * 4)


def test_fedprox_regularizes_towards_the_global_model():
    """a steps to 2, where its gradient is 2 (2 - 4) + 2 mu (2 - 0) = -2, and then to 2.5. b ends at 5."""
    assert load_model_weights(simulate_method("fedprox", federation__fedprox_mu=0.5, training__iterations=2)) == approx(
        2.5 / 4 + 5 * 3 / 4
    )


def test_fedadam_takes_adams_step_along_the_mean_update():
    result = simulate_method(
        "fedadam", rounds=2, methods={"fedadam": {"learning_rate": 1, "beta1": 0.5, "beta2": 0.75, "tau": 0.5}}
    )
    mean, square = 3.5 / 2, 0.75 * 0.5**2 + 0.25 * 3.5**2
    first = mean / (math.sqrt(square) + 0.5)
    update = (7 - first) / 2
    assert load_model_weights(result) == approx(
        first + (mean + update) / 2 / (math.sqrt(0.75 * square + 0.25 * update**2) + 0.5)
    )


def test_fednova_divides_each_update_by_its_steps():
    """From 2, a takes one step and moves 1. b takes three and moves 5.25. The mean number of steps is 2.5."""
    result = simulate_method("fednova", model=lambda: build_linear(2), training__epochs=1, training__batch_size=1)
    assert load_model_weights(result) == approx(2 + 2.5 * (1 / 4 + 5.25 / 3 * 3 / 4))


@pytest.mark.parametrize(("rounds", "expected"), [(1, 1.5), (2, 2.625), (3, 3.28125)])
def test_scaffold_corrects_gradients_with_control_variates(rounds, expected):
    """b has no gradient, and two steps have a total step size of 0.5.

    Round 1: a goes to 3, so c_a = -6, c_b = 0 and c = -3.
    Round 2, from 1.5: a's correction is 3 and it ends at 2.25; b's is -3 and it ends at 3. Now c_a = -4.5.
    Round 3, from 2.625: the corrections are 2.25 and -2.25, and they end at 2.8125 and 3.75.
    """
    result = simulate_method(
        "scaffold", {"a": make_rows(4), "b": make_rows(0, x=0)}, rounds=rounds, training__iterations=2
    )
    assert load_model_weights(result) == approx(expected)


def test_scaffold_allows_for_local_momentum():
    """a steps to 2, so c_a = -4 and c = -2. From 1, a's step is (6 - 2 + 0.5 * 8) / 4, and b's 2 / 4."""
    result = simulate_method("scaffold", {"a": make_rows(4), "b": make_rows(0, x=0)}, rounds=2, training__momentum=0.5)
    assert load_model_weights(result) == approx((3 + 1.5) / 2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"rounds": 3, "training__iterations": 2}, [0, -3, -2.25]), ({"rounds": 2, "training__momentum": 0.5}, [0, -2])],
)
def test_scaffolds_control_is_the_mean_gradient(settings, expected):
    """An error common to all control variates cancels in c - c_k, so the model weights cannot reveal it."""
    sent_controls = {}

    @cellfed.method
    class ControlRecorder(Scaffold):
        def send(self, server, subnode):
            bundles = super().send(server, subnode)
            sent_controls[server.round] = bundles["control"].flat().item()
            return bundles

    simulate_method("controlrecorder", {"a": make_rows(4), "b": make_rows(0, x=0)}, **settings)
    assert [sent_controls[round] for round in range(1, len(expected) + 1)] == approx(expected)


def test_ditto_regularizes_the_personalized_model_towards_the_global_model():
    """In round 2 a's personal model is at 2 and the global one at 3.5: its gradient is 2 (2 - 4) + (2 - 3.5)."""
    result = simulate_method("ditto", rounds=2, federation__ditto_mu=0.5)
    assert (load_model_weights(result), load_model_weights(result, "a")) == approx((5.25, 2 + 5.5 / 4))


@pytest.mark.parametrize(
    ("global_fraction", "steps", "expected"),
    [(0.25, 4, (4 * 2, 3.5)), (0.75, 4, (3.5 * 4 / 3, 2)), (0.5, 3, (3 * 3 / 2, 2)), (0.99, 4, (3.5 * 4 / 3, 2))],
)
def test_individualized_subnode_splits_steps_between_global_and_personalized_models(global_fraction, steps, expected):
    """One, two and three steps reach 2, 3 and 3.5. The global update is scaled to the total step count."""
    settings = {"personalization__global_steps": global_fraction, "personalization__own_share": 1}
    result = simulate_method("individualized", {"a": make_rows(4)}, training__iterations=steps, **settings)
    assert (load_model_weights(result), load_model_weights(result, "a")) == approx(expected)


def test_finetune_starts_from_the_final_global_model_with_a_decaying_rate():
    result = simulate_method("finetune", methods={"finetune": {"rounds": 2, "rate_share": 1}})
    assert (load_model_weights(result), load_model_weights(result, "a")) == approx((3.5, 3.5 + 0.5 / 2 + 0.25 / 4))


def test_fedper_averages_the_body_and_keeps_the_head():
    """The output is head * body. Both have the gradient 2 (1 - y), so a's become 1.375 and b's 1.875."""
    result = simulate_method("fedper", model=build_two_layers, training__learning_rate=1 / 16)
    assert load_model_weights(result, "a") + load_model_weights(result, "b") == approx([1.75, 1.375, 1.75, 1.875])


def test_fedper_keeps_the_individualized_layers_where_they_are_named():
    result = simulate_method(
        "fedper", model=build_two_layers, training__learning_rate=1 / 16, model__individualized_layers=["0"]
    )
    assert load_model_weights(result, "a") == approx([1.375, 1.75])


def test_fedrep_trains_the_head_and_then_the_body():
    settings = {"training__learning_rate": 1 / 16, "training__iterations": 2, "methods__fedrep__final_epochs": 0}
    result = simulate_method("fedrep", model=build_two_layers, **settings)
    bodies = [1 - 2 * (head - y) * head / 16 for head, y in ((1.375, 4), (1.875, 8))]
    assert load_model_weights(result, "a") == approx([bodies[0] / 4 + bodies[1] * 3 / 4, 1.375])


def test_ifca_initializes_a_cluster_from_the_highest_loss_upload():
    """Round 1 gives -2 and 4, so cluster 1 is at 2.5 and b initializes cluster 2. Each then trains its cluster."""
    result = simulate_method(
        "ifca", {"a": make_rows(-4), "b": make_rows(8, 3)}, rounds=2, methods={"ifca": {"clusters": 2}}
    )
    assert (load_model_weights(result, "a"), load_model_weights(result, "b")) == approx(((2.5 - 4) / 2, (4 + 8) / 2))


def test_fedamp_mixes_in_a_neighbour_by_its_distance():
    """Round 1 gives 2, 4 and 8. The squared distances to the nearest are 4, 4 and 16, so sigma = 4."""
    result = simulate_method("fedamp", {"a": make_rows(4), "b": make_rows(8, 3), "c": make_rows(16)}, rounds=2)
    mixture = 2 + 0.5 * math.exp(-4 / 4) * (4 - 2) + 0.5 * math.exp(-36 / 4) * (8 - 2)
    assert load_model_weights(result, "a") == approx((mixture + 4) / 2)


def test_local_shares_nothing():
    result = simulate_method("local", rounds=2)
    assert (load_model_weights(result, "a"), load_model_weights(result, "b")) == approx((3, 6))
    assert [row["type"] for row in result.subnodes] == ["local", "local"]


def test_pooled_runs_the_total_step_count_on_all_rows():
    assert load_model_weights(simulate_method("pooled")) == approx(7 * 3 / 4)


def test_error_feedback_resends_the_top_k_residual():
    """The optimal weights are 4 and 3, and top-k keeps one. A step covers a quarter of the gap: 1 and 0.75.

    Round 2 has 0.75 for the first, and 0.75 and the dropped 0.75 for the second.
    """
    data = {"a": ([[1.0, 0], [0, 1]], [[4.0], [3]])}
    result = simulate_method(
        "fedavg", data, lambda: build_linear(input_count=2), rounds=2, uplink={"compression": "topk", "keep": 0.5}
    )
    assert load_model_weights(result) == approx([1, 1.5])


def test_global_model_retains_the_downlink_compression_residual():
    """After round 1 the model is (1, 0.75), of which the subnode gets (1, 0). Its step from there is (0.75, 0.75).

    The last delivery sends the larger of the remaining differences, 0.75 and 1.5.
    """
    data = {"a": ([[1.0, 0], [0, 1]], [[4.0], [3]])}
    result = simulate_method(
        "fedavg", data, lambda: build_linear(input_count=2), rounds=2, downlink={"compression": "topk", "keep": 0.5}
    )
    assert load_model_weights(result) == approx([1, 1.5])
