"""Tests a regular installation of cellfed outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.deploy.packaging.torch_index import VERSION, serve_torch_index
from tests.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def build_wheel(directory):
    """Build a wheel in `directory` from the source distribution, which tests both."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", directory, ROOT], check=True)
    (wheel_path,) = directory.glob("*.whl")
    return wheel_path


def get_repository_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.fixture
def environment(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "environment"], check=True)
    yield tmp_path / "environment/bin"
    shutil.rmtree(tmp_path / "environment")  # The environment is large because of torch.


def test_make_installs_torch_from_torch_index_url(tmp_path):
    """Use a project whose only dependency is torch."""
    (project := tmp_path / "project").mkdir()
    for name in ("Makefile", "constraints.txt"):
        shutil.copy(ROOT / name, project)
    (project / "pyproject.toml").write_text('[project]\nname = "bare"\nversion = "1"\ndependencies = ["torch"]\n')
    with serve_torch_index(tmp_path) as url:
        subprocess.run(["make", "install"], cwd=project, env=os.environ | {"TORCH_INDEX_URL": url}, check=True)
    assert f"torch=={VERSION}" in subprocess.check_output([project / ".venv/bin/pip", "freeze"], text=True).split()


@pytest.mark.parametrize("source", [build_wheel, get_repository_url])
def test_a_clean_install_trains_and_reports(source, environment, tmp_path):
    environment_variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("CELLFED_", "PYTHON"))
    }
    environment_variables["CELLFED_STATE"] = str(tmp_path / "state")

    def run_program(program, *arguments):
        subprocess.run([environment / program, *arguments], check=True, cwd=tmp_path, env=environment_variables)

    run_program(
        "pip", "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", source(tmp_path / "dist")
    )
    run_program("cellfed", "run", "positioning", "--set", "rounds=3", "--out", "run")
    run_program("cellfed", "report", "run")

    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["rounds"] == 3
    assert summary["metric"]["mean"] > 0
    assert "<script" in (tmp_path / "run/report.html").read_text()  # the viewer's files are packaged
