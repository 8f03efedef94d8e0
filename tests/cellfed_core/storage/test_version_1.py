"""Run directories of release 0.1.0, written by make_runs.py, open, predict the same values and resume."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import cellfed
from tests.cellfed.traces.commands import run_cli as run_command

METHODS = ("adaptive", "fedavg", "ditto", "fedper", "local")


@pytest.fixture
def runs_directory(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("version-1.zip"), tmp_path)
    return tmp_path


@pytest.mark.parametrize("method", METHODS)
def test_a_finished_run_opens_and_predicts_the_same(runs_directory, method):
    result, expected = (
        cellfed.Result(runs_directory / f"{method}-finished"),
        np.load(runs_directory / f"{method}-predicted.npz"),
    )
    np.testing.assert_allclose(result.model("ue-002").predict(expected["rows"]), expected["predicted"], rtol=1e-6)
    assert [row["round"] for row in result.rounds] == list(range(1, 9))
    assert len(list(result.trace("Aggregation"))) == 8
    assert "Selected" in run_command("explain", result.path, "--subnode", "ue-002", "--round", "5").stdout


@pytest.mark.parametrize(
    ("method", "is_rejected"), [("fedavg", False), ("ditto", False), ("fedper", True), ("adaptive", True)]
)
def test_an_untrained_global_model_is_rejected(runs_directory, method, is_rejected):
    result = cellfed.Result(runs_directory / f"{method}-finished")
    with pytest.raises(cellfed.CellfedError, match="not trained for use") if is_rejected else nullcontext():
        result.model()
    assert load_file(result.directory.get_model_path())


@pytest.mark.parametrize(
    "method",
    [METHODS[0], METHODS[2], *(pytest.param(method, marks=pytest.mark.slow) for method in (METHODS[1], *METHODS[3:]))],
)
def test_a_killed_run_resumes_to_the_models_of_the_finished_run(runs_directory, method):
    killed, finished = runs_directory / f"{method}-killed", runs_directory / f"{method}-finished"
    result = cellfed.run(killed / "scenario.toml", out=killed, resume=True)
    assert [record["fields"]["finished_rounds"] for record in result.trace("Resumed")] == [4]
    assert not any(result.trace("Rejected"))
    assert [row["global_mean"] for row in result.rounds[:3]] == [None] * 3
    assert result.rounds[-1]["global_mean"] == pytest.approx(result.global_mean)
    assert (result.global_mean is None) == (method in ("fedper", "local"))
    for model_path in (finished / "models").iterdir():
        resumed = load_file(killed / "models" / model_path.name)
        for name, tensor in load_file(model_path).items():
            np.testing.assert_allclose(resumed[name], tensor, atol=1e-5, err_msg=f"{name} of {model_path.name}")
