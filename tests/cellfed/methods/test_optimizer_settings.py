"""Tests of methods that read optimizer settings from `training.*` or from `training.optimizer_options`."""

import pytest
from pytest import approx
from torch import nn

import cellfed
from cellfed_core.config.loading import apply_overrides, build_scenario
from tests.cellfed.methods.closed_form import build_linear, load_model_weights, make_rows, simulate_method


@pytest.mark.parametrize(("option", "name"), [("lr", "learning_rate"), ("momentum",) * 2, ("weight_decay",) * 2])
def test_optimizer_option_and_setting_stay_equal(option, name, caplog):
    scenario = build_scenario({"data": {}, "training": {name: 0.75, "optimizer_options": {option: 0.25}}})
    assert getattr(scenario.training, name) == 0.25
    assert caplog.messages == [f"training.{name} has no effect with training.optimizer_options.{option}."]
    training = apply_overrides(scenario, {f"training.{name}": 0.5}).training
    assert (getattr(training, name), training.optimizer_options) == (0.5, {option: 0.5})


def test_momentum_option_disables_the_task_learning_rate():
    scenario = build_scenario({"data": {"task": "position"}, "training": {"optimizer_options": {"momentum": 0.9}}})
    assert scenario.training.learning_rate == 0.1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"momentum": 0.5}, (3 + 1.5) / 2),
        # c_a = -8 and c = -4. From 1, a's buffer is -4 + (-6 + 4) / 2 = -5, and b's is 0 - 4 / 2.
        ({"momentum": 0.5, "dampening": 0.5}, (2.25 + 1.5) / 2),
        # a steps to 1, so c_a = -8 and c = -4. From 0.5, a's gradient is -7 + 4, and b's is -4.
        ({"lr": 0.125}, (0.875 + 1) / 2),
    ],
)
def test_scaffold_reads_optimizer_options(options, expected):
    result = simulate_method(
        "scaffold", {"a": make_rows(4), "b": make_rows(0, x=0)}, rounds=2, training__optimizer_options=options
    )
    assert load_model_weights(result) == approx(expected)


@pytest.mark.parametrize("options", [{}, {"nesterov": True}, {"dampening": 0.25}])
def test_fednova_normalizes_by_the_gradient_coefficients(options):
    def run_sgd(weight, step_count, get_gradient):
        buffer = None
        for _ in range(step_count):
            gradient = get_gradient(weight)
            buffer = gradient if buffer is None else 0.5 * buffer + (1 - options.get("dampening", 0)) * gradient
            weight -= (gradient + 0.5 * buffer if options.get("nesterov") else buffer) / 4
        return weight

    norm_a, norm_b = (run_sgd(0, step_count, lambda _: -4) for step_count in (1, 3))
    expected = 0
    for _ in range(2):
        update_a = run_sgd(expected, 1, lambda weight: 2 * (weight - 4)) - expected
        update_b = run_sgd(expected, 3, lambda weight: 2 * (weight - 8)) - expected
        expected += (norm_a + 3 * norm_b) / 4 * (update_a / norm_a + 3 * update_b / norm_b) / 4
    settings = {"training__epochs": 1, "training__batch_size": 1}
    result = simulate_method("fednova", rounds=2, training__optimizer_options={"momentum": 0.5, **options}, **settings)
    assert load_model_weights(result) == approx(expected, rel=1e-5)


def test_fedrep_fits_the_head_to_the_final_body():
    settings = {"training__learning_rate": 1 / 16, "training__iterations": 2}
    result = simulate_method("fedrep", model=lambda: nn.Sequential(build_linear(1), build_linear(1)), **settings)
    body = sum(
        fraction * (1 - 2 * (head - y) * head / 16) for fraction, head, y in ((0.25, 1.375, 4), (0.75, 1.875, 8))
    )
    head = 1.375
    for epoch in range(10):
        head -= (1 - epoch / 10) / 16 * 2 * (head * body - 4) * body
    assert load_model_weights(result, "a") == approx([body, head], rel=1e-5)


def test_fednova_with_optimizer_options_resumes_to_the_same_model(tmp_path):
    settings = {"federation.method": "fednova", "federation.subnodes": 2, "training.iterations": 2}
    settings |= {"training.schedule": "constant", "training.optimizer_options": {"momentum": 0.5, "lr": 0.05}}
    cellfed.simulate("clusters", set=settings | {"rounds": 1}, out=tmp_path / "run")
    resumed = cellfed.simulate("clusters", set={"rounds": 2}, out=tmp_path / "run", resume=True)
    assert resumed.mean == cellfed.simulate("clusters", set=settings | {"rounds": 2}).mean
