"""Write `modes-version-N.zip`: a finished and a killed run in every mode of the release on the import path.

Usage: `PYTHONPATH=RELEASE python make_mode_runs.py N`, where N is that release's format version.
Each finished run has its predictions for one subnode beside it, in `MODE-predicted.npz`.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import cellfed

KILL_ROUND = 4
COMMON_SETTINGS = {
    "rounds": 8,
    "federation.subnodes": 4,
    "data.generated.rows": 40,
    "model.hidden": [4],
    "training.iterations": 3,
    "tests.every": 2,
}
RADIO = {"radio.environment": "umi", "radio.time_scale": 0}
ADAM = {"training.optimizer": "adam", "training.learning_rate": 0.01}
VERSION_1_MODES = {
    "direct": {"federation.topology": "direct"},
    "selection": RADIO | {"radio.resource_blocks": 2, "selection.policy": "paoi"},
    "int8": {"uplink.compression": "int8", "downlink.compression": "int8", "federation.method": "fedavgm"},
    "split": {"model.individualized_layers": ["last"], "personalization.first_type": "individualized"},
}
VERSION_2_MODES = VERSION_1_MODES | {
    "finetune": {"federation.method": "finetune"},
    "topk": {"uplink.compression": "topk", "downlink.form": "difference"},
    "ditto": ADAM | {"federation.method": "ditto"},
    "fedper": ADAM | {"federation.method": "fedper"},
    "scaffold": {"federation.method": "scaffold"},
    "ifca": {"federation.method": "ifca"},
    "local": {"federation.method": "local"},
    "buffered": RADIO | ADAM | {"federation.timing": "buffered", "federation.buffer": 2},
    "analog": RADIO | {"uplink.access": "analog"},
    "errors": RADIO | {"radio.packet_errors": True, "radio.battery_j": 1000},
    "masks": {"privacy.secure_aggregation": True},
    "epsilon": {"privacy.epsilon": 200, "data.scaling": "none"},
    "cells": RADIO | {"federation.central_nodes": 2},
    "tiers": RADIO | {"federation.central_nodes": 2, "federation.cell_rounds": 2, "federation.method": "fedavg"},
}


def write_killed_run(output_directory, settings):
    """Start `cellfed run`, and kill its processes once `KILL_ROUND` rounds have finished."""
    options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    command = [sys.executable, "-m", "cellfed", "run", "clusters", *options, "--set=federation.min_round_s=0.3"]
    launcher = psutil.Popen([*command, "--out", output_directory.name], cwd=output_directory.parent)
    rounds_path = output_directory / "rounds.csv"
    while not (rounds_path.exists() and len(rounds_path.read_text().splitlines()) > KILL_ROUND):
        if launcher.poll() is not None:
            raise subprocess.CalledProcessError(launcher.returncode, command)
        time.sleep(0.005)
    for process in [launcher, *launcher.children(recursive=True)]:
        process.kill()


def main(format_version):
    output_directory = Path(tempfile.mkdtemp())
    for mode, overrides in {1: VERSION_1_MODES, 2: VERSION_2_MODES}[format_version].items():
        settings = COMMON_SETTINGS | overrides
        model = cellfed.simulate("clusters", set=settings, out=output_directory / f"{mode}-finished").model("ue-002")
        rows = np.random.default_rng(0).normal(size=(3, model.module[0].in_features))
        np.savez(output_directory / f"{mode}-predicted.npz", rows=rows, predicted=model.predict(rows))
        write_killed_run(output_directory / f"{mode}-killed", settings)
    shutil.make_archive(str(Path(__file__).with_name(f"modes-version-{format_version}")), "zip", output_directory)


if __name__ == "__main__":
    main(int(sys.argv[1]))
