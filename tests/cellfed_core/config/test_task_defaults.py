"""The default model structure and learning rate depend on the task, unless the scenario sets them."""

import numpy as np
import pytest
import torch

import cellfed
from cellfed.scenarios import load_scenario
from cellfed_core.models import Shape, models


@pytest.mark.parametrize(
    ("scenario", "overrides", "expected"),
    [
        ("positioning", {}, ("places", 1)),
        ("positioning", {"training.learning_rate": 0.3}, ("places", 0.3)),
        ("positioning", {"training.optimizer": "adam"}, ("places", 0.1)),
        ("positioning", {"model.hidden": [8]}, ("mlp", 0.1)),
        ("positioning", {"data.scaling": "none"}, ("mlp", 0.1)),
        ("beam", {}, ("periodic", 0.4)),
        ("beam", {"training.iterations": 20}, ("mlp", 0.4)),
        ("beam", {"model.structure": "cnn"}, ("cnn", 0.1)),
        ("clusters", {}, ("periodic", 0.1)),
        ("los", {}, ("periodic", 0.3)),
    ],
    ids=str,
)
def test_default_structure_and_learning_rate_depend_on_the_task(scenario, overrides, expected):
    loaded_scenario = load_scenario(scenario, overrides)
    assert (loaded_scenario.model.structure, loaded_scenario.training.learning_rate) == expected


def test_custom_module_does_not_inherit_the_built_in_learning_rate():
    result = cellfed.simulate("positioning", model=lambda: torch.nn.Linear(48, 2), set={"rounds": 1})
    assert result.scenario.training.learning_rate == 0.1


@pytest.mark.thorough
def test_adaptive_global_model_fits_disjoint_subnode_input_ranges():
    rng = np.random.default_rng(0)

    def generate_rows(low, high):
        x = rng.uniform(low, high, (200, 1))
        return x, np.sin(2 * x)

    data, (x, y) = {f"s{n}": generate_rows(n, n + 1) for n in range(4)}, generate_rows(0, 4)
    settings = {"rounds": 30, "model.hidden": [32], "personalization.first_type": "individualized"}

    def compute_error(method):
        model = cellfed.simulate(data=data, set=settings | {"federation.method": method}).model()
        return np.abs(model.predict(x) - y).mean()

    assert compute_error("adaptive") < 1.1 * compute_error("fedavgm")


@pytest.mark.thorough
def test_places_model_recovers_from_a_saturated_softmax():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = models["places"](Shape((2,), 2, load_scenario("positioning").model))
        signals = torch.rand(64, 2) - 0.5
    positions = 2 + 0.5 * signals
    with torch.no_grad():
        module[-2].bias[0] = 100
    optimizer = torch.optim.SGD(module.parameters(), lr=0.3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
    for _ in range(300):
        optimizer.zero_grad()
        (error := (module(signals) - positions).norm(dim=1).mean()).backward()
        optimizer.step()
        schedule.step()
    assert error < 0.2 * (positions - positions.mean(dim=0)).norm(dim=1).mean()
