"""Finished and killed runs of each release, in every mode, open, predict the same and resume.

make_mode_runs.py wrote the archives.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import cellfed
from tests.cellfed_core.storage.make_mode_runs import KILL_ROUND, VERSION_1_MODES, VERSION_2_MODES

ROUND_COUNT = 8
STORED_RUNS = [(1, mode) for mode in VERSION_1_MODES] + [(2, mode) for mode in VERSION_2_MODES]
# Secret noise, secret weights in a replayed masked round, and the analog sum's second fading branch.
IRREPRODUCIBLE_MODES = {"epsilon", "masks", "analog"}
pytestmark = pytest.mark.parametrize(("format_version", "mode"), STORED_RUNS)


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    for version in (1, 2):
        shutil.unpack_archive(Path(__file__).with_name(f"modes-version-{version}.zip"), directory / str(version))
    return directory


def test_finished_run_opens_and_predicts_the_same(archive_directory, format_version, mode):
    directory = archive_directory / str(format_version)
    result, expected = cellfed.Result(directory / f"{mode}-finished"), np.load(directory / f"{mode}-predicted.npz")
    np.testing.assert_allclose(result.model("ue-002").predict(expected["rows"]), expected["predicted"], rtol=1e-6)
    assert [row["round"] for row in result.rounds] == list(range(1, ROUND_COUNT + 1))
    assert len(list(result.trace("Finished"))) == 1


@pytest.mark.thorough
def test_killed_run_resumes_to_the_models_of_the_finished_run(archive_directory, tmp_path, format_version, mode):
    directory = archive_directory / str(format_version)
    run_directory = shutil.copytree(directory / f"{mode}-killed", tmp_path / "run")
    result = cellfed.simulate(run_directory / "scenario.toml", out=run_directory, resume=True)
    (resumed_event,) = result.trace("Resumed")
    assert resumed_event["fields"]["finished_rounds"] >= KILL_ROUND - 1
    assert [row["round"] for row in result.rounds] == list(range(1, ROUND_COUNT + 1))
    assert not any(result.trace("Rejected")) and not any(result.trace("StateLost"))
    finished = cellfed.Result(directory / f"{mode}-finished")
    if mode in IRREPRODUCIBLE_MODES:
        assert result.mean == pytest.approx(finished.mean, rel=0.25)
        return
    for path in (finished.path / "models").iterdir():
        tensors = load_file(run_directory / "models" / path.name)
        for name, expected in load_file(path).items():
            np.testing.assert_allclose(tensors[name], expected, atol=1e-5, err_msg=f"{name} of {path.name}")
