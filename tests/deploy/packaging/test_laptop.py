"""Windows, macOS and newer Pythons, as far as they can be checked from Linux."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cellfed
from tests.paths import ROOT
from tests.requirements import skip_unless

pytestmark = pytest.mark.thorough

TEST_DIRECTORY = Path(__file__).parent


def run_laptop_session(python, directory, *arguments, **variables):
    command = [*python, TEST_DIRECTORY / "laptop_session.py", *arguments]
    process = subprocess.run(
        command,
        cwd=directory,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    assert "all steps passed" in process.stdout, process.stdout + process.stderr


def test_session_uses_no_posix_only_api(tmp_path):
    path = os.pathsep.join(map(str, (TEST_DIRECTORY / "without_posix", ROOT)))
    run_laptop_session(
        [sys.executable], tmp_path, PYTHONPATH=path, PYTHONWARNDEFAULTENCODING="1", PYTHONIOENCODING="cp1252"
    )


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_session_passes_on_windows_python(tmp_path):
    python = os.environ.get("CELLFED_TEST_WINDOWS_PYTHON")
    skip_unless(python, "set CELLFED_TEST_WINDOWS_PYTHON to a command, such as `wine python.exe`, that has cellfed")
    run_laptop_session(shlex.split(python), tmp_path, "--and-run")


def test_colliding_ids_are_rejected_on_case_insensitive_file_systems(monkeypatch):
    monkeypatch.setattr("cellfed.runtime.preflight.scenario_checks.IS_CASE_INSENSITIVE", True)
    rows = np.eye(20), np.arange(20.0)
    with pytest.raises(cellfed.CellfedError, match="would share a file"):
        cellfed.simulate(data={"Roof": rows, "roof": rows}, set={"data.exact_names": True})


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_mypy_passes_for_other_platforms(platform, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mypy", "--platform", platform, "--cache-dir", tmp_path], cwd=ROOT, check=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
@pytest.mark.parametrize(
    "platform", ["x86_64-pc-windows-msvc", "aarch64-apple-darwin", "x86_64-manylinux_2_28", "aarch64-manylinux_2_28"]
)
def test_every_requirement_has_a_wheel_at_its_tested_version(platform, python):
    skip_unless(shutil.which("uv"), "needs uv")
    options = [f"--python-platform={platform}", f"--python-version={python}", "--only-binary=:all:", "--quiet"]
    inputs = ["pyproject.toml", "--extra=formats", "--extra=onnx", "--constraints=constraints.txt"]
    subprocess.run(
        ["uv", "pip", "compile", "--no-python-downloads", *inputs, *options],
        cwd=ROOT,
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"},
        check=True,
    )
