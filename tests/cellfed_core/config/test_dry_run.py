"""`cellfed check` rejects what `simulate` rejects at start-up, with the same message."""

import tempfile

import pytest
from typer.testing import CliRunner

import cellfed
from cellfed.cli import app
from cellfed.runtime.preflight.dry_run import check_start_up
from cellfed.scenarios import load_scenario
from cellfed_core.errors import CellfedError
from subnode.learners.supervised import SupervisedLearner

SMALL_SETTINGS = {"federation.subnodes": 3, "rounds": 2}
GENETIC_SOLVER_SETTINGS = {"selection.policy": "efficiency", "selection.solver": "genetic"}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"model.hidden": [10**6, 10**6]}, "over limits.model_megabytes"),
        ({"model.hidden": [10**6, 10**6], "federation.central_nodes": 2}, "over limits.model_megabytes"),
        ({"model.individualized_layers": ["missing"]}, "no layer matches 'missing'"),
        ({"training.optimizer": "adamm"}, "unknown optimizer 'adamm'"),
        ({"training.schedule": "StepLR"}, "step_size"),
        ({"training.device": "cuda:99"}, "training.device"),
        ({"limits.rows": 10}, "limits.rows"),
        ({"federation.deadline_s": 1e-300}, "below the minimum"),
        ({"radio.battery_j": 1e-9}, "radio.battery_j"),
        ({"training.iterations": 10**9}, "32,000,000,000 samples per round"),
        ({"training.epochs": 10**7}, "1,000,000,000 samples per round"),
        ({"training.batch_size": 2**32}, "training.batch_size = 4,294,967,296 exceeds"),
        ({"radio.resource_blocks": 2**20 + 1}, "radio.resource_blocks = 1,048,577 exceeds"),
        ({"tests.every": 2**32, "tests.configured": True}, "tests.every = 4,294,967,296 exceeds"),
        ({"rounds": 100_001, "privacy.epsilon": 8, "selection.policy": "random"}, "rounds = 100,001 exceeds"),
        (
            {"federation.subnodes": 10**6, "limits.subnodes": 10**6, "data.generated.rows": 10**5},
            "generated rows would take",
        ),
        ({"federation.subnodes": 1001, **GENETIC_SOLVER_SETTINGS}, "at most 1000 subnodes, not 1001"),
    ],
)
def test_check_and_simulate_raise_the_same_error(overrides, expected, tmp_path):
    scenario = load_scenario("clusters", SMALL_SETTINGS | overrides)
    with pytest.raises(CellfedError, match=expected) as check_error:
        check_start_up(scenario)
    with pytest.raises(CellfedError) as simulate_error:
        cellfed.simulate(scenario, out=tmp_path / "run")
    assert str(check_error.value) == str(simulate_error.value)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"federation.central_nodes": 2, "radio.fading": True},
        {"federation.timing": "buffered", "radio.fading": True},
        {"uplink.access": "analog", "federation.method": "fedavg", "radio.fading": True},
        {"privacy.secure_aggregation": True},
        {"federation.subnodes": 500, "federation.quorum": 400},
    ],
)
def test_check_neither_trains_nor_leaves_files(overrides, tmp_path, monkeypatch):
    training_calls = []
    monkeypatch.setattr(SupervisedLearner, "train", staticmethod(lambda *arguments: training_calls.append(arguments)))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    settings = SMALL_SETTINGS | overrides
    assert check_start_up(load_scenario("clusters", settings)).initial_count == settings["federation.subnodes"]
    assert not training_calls and not list(tmp_path.iterdir())


def test_check_totals_generated_subnodes_that_it_does_not_list():
    arguments = ["check", "echo", "--set", "federation.subnodes=50", "--set", "data.generated.rows=100000"]
    arguments += ["--set", "data.test_share=0.25", "--set", "data.validation_share=0.25"]
    *_, omitted, total = CliRunner().invoke(app, arguments, catch_exceptions=False).output.splitlines()
    assert omitted == "and 48 more with the same row counts"
    assert total.split() == ["total", "2500000", "1250000", "1250000", "50", "subnodes"]
