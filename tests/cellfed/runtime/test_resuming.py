"""Tests of which settings may change when a run is resumed."""

import shutil

import pytest

import cellfed
from cellfed_core.errors import CellfedError
from tests.cluster import read_model_bytes

SCENARIO_TOML = 'rounds = 2\n[data]\nsource = "echo"\ntask = "echo"\n[model]\nstructure = "echo"\nmegabytes = 0.001\n'
INITIAL_OVERRIDES = {"seed": 3, "radio.fading": False, "federation": {"method": "fedavg", "subnodes": 2}}


@pytest.fixture
def resume_run(tmp_path):
    def resume_run(scenario_toml=SCENARIO_TOML, **overrides):
        scenario_path.write_text(scenario_toml)
        return cellfed.run(scenario_path, set=overrides, out=tmp_path / "run", resume=True, progress=True)

    (scenario_path := tmp_path / "echo.toml").write_text(SCENARIO_TOML)
    cellfed.simulate(scenario_path, set=INITIAL_OVERRIDES, out=tmp_path / "run")
    return resume_run


def test_overrides_may_be_repeated_or_omitted(resume_run, tmp_path):
    stored_toml = (tmp_path / "run/scenario.toml").read_text()
    for result in (resume_run(), resume_run(seed=3), resume_run(**INITIAL_OVERRIDES), resume_run(stored_toml)):
        assert result.summary["rounds"] == 2


@pytest.mark.parametrize(
    ("scenario_toml", "overrides", "expected_error"),
    [
        (SCENARIO_TOML.replace("0.001", "0.002"), {}, "model.megabytes cannot change .* 0.001 in .*, not 0.002"),
        (SCENARIO_TOML.replace("megabytes = 0.001", ""), {}, "model.megabytes cannot change"),
        (SCENARIO_TOML + '[uplink]\ncompression = "topk"', {}, "uplink.compression cannot change"),
        (SCENARIO_TOML, {"seed": 0}, "seed cannot change"),
        ('[data]\nsource = "clusters"', {}, "a run of another scenario"),
    ],
    ids=["edited", "removed", "added", "overridden", "another"],
)
def test_changed_setting_is_rejected_by_name(resume_run, scenario_toml, overrides, expected_error):
    with pytest.raises(CellfedError, match=expected_error):
        resume_run(scenario_toml, **overrides)


SMALL_SETTINGS = {"federation.subnodes": 3, "model.hidden": [8], "training.iterations": 3, "data.generated.rows": 40}
CONSTANT_RATE_SETTINGS = SMALL_SETTINGS | {"training.schedule": "constant", "training.momentum": 0.5, "tests.every": 2}


@pytest.mark.parametrize("method", ["adaptive", "ditto", "local"])
def test_extended_run_equals_an_uninterrupted_run(tmp_path, method):
    settings = CONSTANT_RATE_SETTINGS | {"federation.method": method}
    cellfed.simulate("positioning", set=settings | {"rounds": 3}, out=tmp_path)
    extended = cellfed.simulate("positioning", set={"rounds": 6}, out=tmp_path, resume=True)
    uninterrupted = cellfed.simulate("positioning", set=settings | {"rounds": 6})
    assert read_model_bytes(tmp_path) == read_model_bytes(uninterrupted.directory.path)
    assert [row["mean"] for row in extended.rounds] == [row["mean"] for row in uninterrupted.rounds]


def test_the_policy_and_the_rate_may_change_and_the_change_is_traced(tmp_path):
    cellfed.simulate(
        "positioning", set=CONSTANT_RATE_SETTINGS | {"rounds": 2, "training.learning_rate": 0.1}, out=tmp_path
    )
    changes = {"rounds": 3, "training.learning_rate": 0.01, "selection.policy": "random"}
    result = cellfed.simulate("positioning", set=changes, out=tmp_path, resume=True)
    (resumed,) = result.trace("Resumed")
    assert resumed["fields"]["changed"]["training.learning_rate"] == [0.1, 0.01]
    assert resumed["fields"]["changed"].keys() == changes.keys()
    assert next(result.trace("Selection", round=3))["fields"]["policy"] == "random"
    assert next(result.trace("TrainingInstruction", round=3))["fields"]["parameters"]["learning_rate"] == 0.01
    assert cellfed.simulate("positioning", out=tmp_path, resume=True).summary == result.summary


def test_editing_the_file_extends_a_simulation_with_real_processes(resume_run, tmp_path):
    assert [row["round"] for row in resume_run(SCENARIO_TOML.replace("rounds = 2", "rounds = 4")).rounds] == [
        1,
        2,
        3,
        4,
    ]
    uninterrupted = cellfed.simulate(tmp_path / "echo.toml", set=INITIAL_OVERRIDES)
    assert read_model_bytes(tmp_path / "run") == read_model_bytes(uninterrupted.directory.path)


def test_finished_run_is_preserved_when_it_cannot_be_extended(resume_run, tmp_path):
    with pytest.raises(CellfedError, match="already finished 2 rounds"):
        resume_run(rounds=1)
    with pytest.raises(CellfedError, match="raise rounds to extend it"):
        resume_run(**{"training.learning_rate": 0.5})
    shutil.rmtree(tmp_path / "run/checkpoint/subnodes")
    with pytest.raises(CellfedError, match="has no saved subnode state"):
        resume_run(rounds=3)
    assert resume_run().summary["rounds"] == 2


@pytest.mark.parametrize(
    ("initial_overrides", "resume_overrides"), [({"model.hidden": [8]}, {}), ({}, {"training.clip_norm": 1})]
)
def test_a_default_that_depends_on_an_override_does_not_change(tmp_path, initial_overrides, resume_overrides):
    small_settings = {"rounds": 1, "federation.subnodes": 2, "training.iterations": 1, "data.generated.rows": 30}
    cellfed.simulate("channel", set=small_settings | initial_overrides, out=tmp_path)
    (resumed,) = cellfed.simulate("channel", set={"rounds": 2} | resume_overrides, out=tmp_path, resume=True).trace(
        "Resumed"
    )
    assert resumed["fields"]["changed"].keys() == {"rounds", *resume_overrides}
