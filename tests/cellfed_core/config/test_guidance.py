"""Tests of the error messages and hints that commands print on incorrect usage."""

from importlib.metadata import version

import pytest

from cellfed_core.coordination.member import find_id_error
from cellfed_core.errors import CellfedError
from tests.cellfed.traces.commands import run_cli
from tests.cellfed.traces.scripted import create_scripted_run


def test_version_option_prints_package_version():
    assert run_cli("--version").stdout == f"cellfed {version('cellfed')}\n"


def test_data_file_passed_as_scenario_suggests_init(tmp_path):
    (path := tmp_path / "scans.csv").write_text("a,b\n1,2\n")
    with pytest.raises(CellfedError, match=f"cellfed init {path}"):
        run_cli("simulate", path)


def test_single_run_sweep_requires_grid_option():
    with pytest.raises(CellfedError, match="give --grid"):
        run_cli("sweep", "beam")


def test_predict_distinguishes_live_and_stopped_runs(tmp_path):
    run_directory = create_scripted_run(tmp_path, round_count=1)
    with run_directory.hold_lock(), pytest.raises(CellfedError, match="is still training"):
        run_cli("predict", run_directory.path, "new.csv")
    with pytest.raises(CellfedError, match="stopped early"):
        run_cli("predict", run_directory.path, "new.csv")


def test_overlong_id_error_names_length_limit():
    assert find_id_error("站" * 24) is None
    assert "it has 225 characters, and the limit is 220" in find_id_error("站" * 25)
