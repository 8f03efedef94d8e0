"""Writes version-1.zip. Run it with release 0.1.0 on the path: `PYTHONPATH=RELEASE python make_runs.py`.

Each method runs once to completion and once until it is killed. The finished run's predictions are stored too.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import cellfed

COMMON_SETTINGS = {
    "rounds": 8,
    "federation.subnodes": 4,
    "federation.min_round_s": 0.2,
    "data.generated.rows": 40,
    "model.hidden": [4],
    "training.iterations": 3,
}
ADAM_SETTINGS = {"training.optimizer": "adam", "training.learning_rate": 0.01}
SETTINGS_BY_METHOD = {
    "adaptive": {"tests.every": 2, "tests.standard_errors": 0, "uplink.compression": "topk", "uplink.keep": 0.5}
    | {"downlink.form": "difference", "personalization.first_type": "individualized"},
    "fedavg": {"training.momentum": 0.5},
    "ditto": ADAM_SETTINGS,
    "fedper": ADAM_SETTINGS,
    "local": {},
}


def main():
    directory = Path(tempfile.mkdtemp())
    for method, method_settings in SETTINGS_BY_METHOD.items():
        settings = COMMON_SETTINGS | method_settings | {"federation.method": method}
        result = cellfed.simulate("clusters", set=settings, out=directory / f"{method}-finished")
        model = result.model("ue-002")
        rows = np.random.default_rng(0).normal(size=(3, model.module[0].in_features))
        np.savez(directory / f"{method}-predicted.npz", rows=rows, predicted=model.predict(rows))

        run_name, options = f"{method}-killed", [f"--set={key}={value}" for key, value in settings.items()]
        run_process = subprocess.Popen(
            [sys.executable, "-m", "cellfed", "run", "clusters", *options, "--out", run_name], cwd=directory
        )
        while not (directory / run_name / "checkpoint/central/round.4.safetensors").exists():
            time.sleep(0.005)
        for process in [launcher := psutil.Process(run_process.pid), *launcher.children(recursive=True)]:
            process.kill()
    shutil.make_archive(str(Path(__file__).with_name("version-1")), "zip", directory)


if __name__ == "__main__":
    main()
