import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cellfed.studies.test_sweep import PLUGIN_SOURCE, read_csv_rows
from tests.cellfed.traces.commands import run_cli
from tests.requirements import skip_unless

LOOPBACK_ONLY_PREFIX = [
    "unshare",
    "-n" if os.geteuid() == 0 else "-rn",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


@pytest.mark.slow
def test_ray_sweep_results_match_local_sweep(tmp_path):
    skip_unless(importlib.util.find_spec("ray"), "install cellfed[ray]")
    skip_unless(
        shutil.which("unshare") and not subprocess.run([*LOOPBACK_ONLY_PREFIX, "true"]).returncode,
        "needs network namespaces",
    )
    (plugin_path := tmp_path / "own_policies.py").write_text(PLUGIN_SOURCE)
    command = [
        "sweep",
        "positioning",
        "--set=rounds=2",
        "--set=federation.subnodes=4",
        f"--set=plugins=['{plugin_path}']",
    ]

    with tempfile.TemporaryDirectory() as home_directory:  # AF_UNIX socket paths need a short prefix.
        # Without this file Ray queries cloud metadata addresses, even with usage statistics disabled.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        ray_environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        ray_command = [*LOOPBACK_ONLY_PREFIX, sys.executable, Path(__file__).with_name("on_ray.py"), *command]
        subprocess.run(
            [*ray_command, "--grid=selection.policy=all,paoi,raises,dies", "--out", tmp_path / "ray"],
            env=os.environ | ray_environment | {"HOME": home_directory, "RAY_TMPDIR": home_directory},
            check=True,
        )
    run_cli(*command, "--grid=selection.policy=all,paoi", "--jobs=1", "--out", tmp_path / "local")

    *finished_rows, exception_row, crash_row = read_csv_rows(tmp_path / "ray/runs.csv")
    assert finished_rows == read_csv_rows(tmp_path / "local/runs.csv")
    assert exception_row["error"] == "ValueError: no luck"
    assert "died" in crash_row["error"]
