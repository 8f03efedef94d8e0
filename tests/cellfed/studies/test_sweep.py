"""Tests of the sweep engine, mostly on the `echo` scenario, whose workers start quickly because they do not import
torch.
"""

import csv
import signal
import subprocess

import psutil
import pytest

from cellfed import CellfedError
from cellfed.studies import sweep
from tests.cellfed.traces.commands import run_cli, spawn_cli

pytestmark = pytest.mark.thorough

SMALL_SETTINGS = {"rounds": 2, "model.megabytes": 0.001, "federation.subnodes": 2}
SMALL_OPTIONS = [f"--set={key}={value}" for key, value in SMALL_SETTINGS.items()]
PLUGIN_SOURCE = """
import os, time
from pathlib import Path
import cellfed

@cellfed.policy
def tells(candidates):
    print("not an answer")
    with Path(__file__).with_name("processes").open("a") as file:
        print(os.getpid(), file=file)
    return [0]

@cellfed.policy
def raises(candidates):
    raise ValueError("no luck")

@cellfed.policy
def dies(candidates):
    os._exit(7)

@cellfed.policy
def hangs(candidates):
    os.write(2, b"hanging\\n")
    while Path(__file__).with_name("hang").exists():
        time.sleep(0.05)
    return [0]

cellfed.policy.named("=1+1")(lambda candidates: [0])
"""


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "own_policies.py").write_text(PLUGIN_SOURCE)
    return path


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_sweep_writes_one_row_per_combination_and_rerun_skips_completed_runs(tmp_path):
    output_directory, grid = (
        tmp_path / "study",
        ["--grid=uplink.compression=none,float16", "--grid=federation.topology=direct"],
    )
    first_result = run_cli("sweep", "echo", *grid, *SMALL_OPTIONS, "--seeds=2", "--jobs=2", "--out", output_directory)
    uncompressed_row, float16_row = read_csv_rows(output_directory / "table.csv")
    assert [(row["uplink.compression"], row["seeds"]) for row in (uncompressed_row, float16_row)] == [
        ("none", "2"),
        ("float16", "2"),
    ]
    # Two subnodes upload 250 values in each of two rounds.
    assert float(uncompressed_row["uplink_bytes"]) - float(float16_row["uplink_bytes"]) == pytest.approx(
        2 * 2 * 250 * 2, abs=20
    )
    assert [line.split()[0] for line in first_result.stdout.splitlines()[:3]] == [
        "uplink.compression",
        "none",
        "float16",
    ]

    modification_times = {path: path.stat().st_mtime_ns for path in output_directory.glob("runs/*/summary.json")}
    second_result = run_cli("sweep", "echo", *grid, *SMALL_OPTIONS, "--seeds=3", "--jobs=1", "--out", output_directory)
    assert "4 of 6 runs are already done" in second_result.stderr
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert [row["seed"] for row in read_csv_rows(output_directory / "runs.csv")] == ["0", "1", "2"] * 2


def test_changed_settings_or_plugin_files_invalidate_cached_runs(tmp_path, plugin):
    def run_single_trial(**overrides):
        return sweep(
            "echo", {}, set=SMALL_SETTINGS | {"plugins": [str(plugin)]} | overrides, out=tmp_path / "study"
        ).runs[0]

    first_run = run_single_trial()
    assert run_single_trial() == first_run
    assert run_single_trial(rounds=3)["rounds"] == 3
    plugin.write_text(PLUGIN_SOURCE + "# edited")
    assert run_single_trial()["folder"] != first_run["folder"]


def test_workers_are_reused_and_run_failures_are_isolated(tmp_path, plugin):
    grid = {"selection.policy": ["tells", "raises", "dies", "=1+1"]}
    sweep_result = sweep(
        "echo", grid, seeds=2, set=SMALL_SETTINGS | {"plugins": [str(plugin)]}, out=tmp_path / "study", jobs=1
    )
    assert [(row["seeds"], row["failed"]) for row in sweep_result.table] == [(2, 0), (0, 2), (0, 2), (2, 0)]
    errors = [row["error"] for row in sweep_result.runs[::2]]
    assert errors == ["", "ValueError: no luck", "its process ended with status 7", ""]
    assert len(set((tmp_path / "processes").read_text().split())) == 1
    assert read_csv_rows(sweep_result.path / "table.csv")[-1]["selection.policy"] == "'=1+1"


def test_the_command_fails_after_writing_its_table_if_a_run_failed(tmp_path, plugin):
    options = ["--grid=selection.policy=all,raises", f"--set=plugins=['{plugin}']", "--jobs=1"]
    with pytest.raises(CellfedError, match=r"1 of 2 runs failed; selection.policy=raises seed=0: ValueError"):
        run_cli("sweep", "echo", *options, *SMALL_OPTIONS, "--out", tmp_path / "study")
    assert [row["failed"] for row in read_csv_rows(tmp_path / "study/table.csv")] == ["0", "1"]


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_study_terminates_workers_and_resumes(tmp_path, plugin, stop_signal):
    (tmp_path / "hang").touch()
    options = ["--grid=selection.policy=all,hangs", f"--set=plugins=['{plugin}']", "--jobs=1"]
    command = ["sweep", "echo", *options, *SMALL_OPTIONS, "--out", tmp_path / "study"]
    with spawn_cli(*command, stderr=subprocess.PIPE) as study_process:
        assert "hanging\n" in study_process.stderr
        with pytest.raises(CellfedError, match="another study is running"):
            run_cli(*command)
        (worker,) = psutil.Process(study_process.pid).children()
        study_process.send_signal(stop_signal)
        study_process.stderr.read()  # Returns at EOF, after the worker that inherited the pipe exits.
        assert "cellfed.studies.worker" not in _get_command_line(worker)
    (tmp_path / "hang").unlink()
    assert "1 of 2 runs are already done" in run_cli(*command).stderr
    assert [row["seeds"] for row in read_csv_rows(tmp_path / "study/table.csv")] == ["1", "1"]


def _get_command_line(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


@pytest.mark.parametrize(
    ("grid", "expected_error"),
    [
        ({"training.learning_rat": [1]}, "did you mean 'training.learning_rate'"),
        ({"selection.policy": ["all", "paio"]}, "unknown selection policy 'paio'"),
        ({"seed": []}, "needs a list of values for seed"),
        ({"selection.policy": "all"}, "needs a list of values"),
        ({"rounds": [1, 2]}, "both set and in the grid"),
    ],
)
def test_invalid_grid_is_rejected_before_any_run(tmp_path, grid, expected_error):
    with pytest.raises(CellfedError, match=expected_error):
        sweep("echo", grid, set=SMALL_SETTINGS, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_non_empty_output_directory_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "table.csv").write_text("mine")
    with pytest.raises(CellfedError, match="neither an empty directory nor a study"):
        sweep("echo", {}, set=SMALL_SETTINGS, out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
