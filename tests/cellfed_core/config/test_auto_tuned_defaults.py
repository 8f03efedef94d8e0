"""`training.auto_tune` and its network are the default only where the scenario sets neither network nor training."""

import pytest

import cellfed
from cellfed.scenarios import load_scenario
from cellfed_core.config.loading import apply_overrides, format_scenario, read_scenario

MANUAL_OVERRIDES = [
    {"training.learning_rate": 0.1},
    {"training.iterations": 20},
    {"training.epochs": 1},
    {"training.optimizer": "adam"},
    {"model.hidden": [128, 64]},
    {"model.alignment": "stretch"},
    {"data.scaling": "none"},
    {"privacy.epsilon": 8},
]


@pytest.mark.parametrize("overrides", MANUAL_OVERRIDES, ids=str)
def test_manual_setting_selects_the_fixed_defaults_before_and_after_loading(overrides):
    scenario = load_scenario("los", overrides)
    assert (scenario.model.structure, scenario.training.learning_rate) == ("mlp", 0.1)
    assert not scenario.training.auto_tune
    assert apply_overrides(load_scenario("los"), overrides) == scenario


def test_stored_scenario_keeps_its_training(tmp_path):
    for overrides in ({}, {"training.iterations": 20}, {"training.auto_tune": True, "model.hidden": [8]}):
        scenario = load_scenario("los", overrides)
        (path := tmp_path / "scenario.toml").write_text(format_scenario(scenario))
        reloaded = apply_overrides(read_scenario(path), {"seed": 1})
        assert (reloaded.model, reloaded.training) == (scenario.model, scenario.training)


@pytest.mark.parametrize(("key", "value"), [("training.auto_tune", True), ("stopping.plateau_rounds", 3)])
def test_epsilon_rejects_decisions_from_losses(key, value):
    with pytest.raises(cellfed.CellfedError, match=f"{key} depends on validation losses"):
        load_scenario("clusters", {"privacy.epsilon": 8, key: value})
