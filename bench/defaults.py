"""Compares the defaults with `local`, kNN and the tree baselines on tables, for docs/training.md.

Usage: python bench/defaults.py [TABLE]...
CELLFED_TEST_DATA names the directory of the measured tables. It fails if `adaptive` is clearly behind `local`.
"""

import os
import sys
from pathlib import Path

import numpy as np

import cellfed
from cellfed_core.storage.run_directory import get_runs_directory

DATA_DIRECTORY = Path(os.environ.get("CELLFED_TEST_DATA", ".")).resolve()
MAX_DEFICIT = 0.03
BEAM_COUNT = 64


def build_unrelated_sites() -> dict:
    """Five sites with separate coordinates, each of which maps 2,000 noisy positions on a road to one of 64 beams."""
    rng, data = np.random.default_rng(0), {}
    for index in range(5):
        positions = rng.uniform([-1, 0.2], [1, 0.5], (2000, 2))
        beams = np.arctan2(positions[:, 1], positions[:, 0]) / np.pi * BEAM_COUNT + rng.normal(0, 0.5, 2000)
        measured = rng.normal(positions, 0.01) * rng.choice([-1, 1], 2) + rng.normal(size=2)
        data[f"site-{index}"] = measured, (beams.astype(int) + 7 * index) % BEAM_COUNT
    return {"data": data}


def build_proximity() -> dict:
    columns = {"features": ["rssi*", "freq*"], "targets": ["y"], "subnode_by": "device", "split_by": "set"}
    path = str(DATA_DIRECTORY / "proximity/proximity.csv.gz")
    return {"scenario": {"data": {"path": path, "task": "classification", **columns}}}


TABLES = {"unrelated": build_unrelated_sites, "proximity": build_proximity}


def measure_deficit(name: str) -> float:
    """Print the comparison on the table `name`, and return the relative amount by which `adaptive` trails `local`."""
    comparison = cellfed.compare(
        **TABLES[name](),
        methods=("adaptive", "local"),
        tune=False,
        set={"federation.measure_every": 0},
        out=get_runs_directory() / "defaults" / name,
    )
    print(f"\n{name}\n{comparison}", flush=True)
    means = {row["method"]: row["mean"] for row in comparison.table}
    return 1 - means["adaptive"] / means["local"]  # both tables report an accuracy


if __name__ == "__main__":
    deficits = {name: measure_deficit(name) for name in sys.argv[1:] or TABLES}
    if behind := [f"{name} ({deficit:.1%})" for name, deficit in deficits.items() if deficit > MAX_DEFICIT]:
        sys.exit(f"adaptive is more than {MAX_DEFICIT:.0%} behind local on {', '.join(behind)}")
