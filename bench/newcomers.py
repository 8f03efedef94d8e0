"""Scores the global model on UJIIndoorLoc's validation file, and attaches that file's unseen phones mid-training.

Usage: python bench/newcomers.py
CELLFED_TEST_DATA names a directory that contains ujiindoorloc/.
"""

import csv
import gzip
import os
import statistics
from pathlib import Path

import numpy as np

import cellfed
from cellfed_core.storage.run_directory import get_runs_directory

DATA_DIRECTORY = Path(os.environ["CELLFED_TEST_DATA"], "ujiindoorloc")
OUTPUT_DIRECTORY = get_runs_directory() / "newcomers"
SEED_COUNT, TRAINING_SCAN_COUNT, ATTACH_ROUND = 3, 10, 30
# The tables compare methods at equal steps. bench/defaults.py measures `training.auto_tune`.
FINAL_MEASUREMENT_ONLY = {"federation.measure_every": 0, "training.iterations": 20}


def read_csv_rows(name: str) -> list[dict[str, str]]:
    with gzip.open(DATA_DIRECTORY / name, "rt", newline="") as file:
        return list(csv.DictReader(file))


def write_csv_rows(name: str, rows: list[dict[str, str]]) -> str:
    with (OUTPUT_DIRECTORY / name).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return str((OUTPUT_DIRECTORY / name).resolve())


def measure_validation_error(method: str, seed: int, rows: list[dict[str, str]]) -> float:
    """Train on the training file, except its validation split; return the mean error over `rows` in metres."""
    settings = {
        "data.path": str(DATA_DIRECTORY / "trainingData.csv.gz"),
        "data.test_path": str(DATA_DIRECTORY / "validationData.csv.gz"),
    }
    result = cellfed.simulate(
        "ujiindoorloc", set=settings | FINAL_MEASUREMENT_ONLY | {"seed": seed, "federation.method": method}
    )
    true_positions = np.array([[row["LONGITUDE"], row["LATITUDE"]] for row in rows], float)
    return np.linalg.norm(
        result.model().predict_file(DATA_DIRECTORY / "validationData.csv.gz") - true_positions, axis=1
    ).mean()


def measure_newcomer_errors(
    seed: int, training: list[dict[str, str]], rows: list[dict[str, str]]
) -> dict[str, list[float]]:
    """Attach each unseen phone with TRAINING_SCAN_COUNT random scans, and test it on its remaining scans."""
    rng, newcomer_training_rows, newcomer_test_rows = np.random.default_rng(seed), [], []
    for phone in sorted({row["PHONEID"] for row in rows} - {row["PHONEID"] for row in training}):
        phone_rows = list(rng.permutation([row for row in rows if row["PHONEID"] == phone]))
        if len(phone_rows) > TRAINING_SCAN_COUNT:
            newcomer_training_rows, newcomer_test_rows = (
                newcomer_training_rows + phone_rows[:TRAINING_SCAN_COUNT],
                newcomer_test_rows + phone_rows[TRAINING_SCAN_COUNT:],
            )
    phones = sorted({row["PHONEID"] for row in newcomer_training_rows})
    settings = FINAL_MEASUREMENT_ONLY | {
        "seed": seed,
        "data.test_path": write_csv_rows("tested.csv", newcomer_test_rows),
    }
    events = [{"round": ATTACH_ROUND, "subnode": phone, "action": "attach"} for phone in phones]
    federated_result = cellfed.simulate(
        "ujiindoorloc",
        set=settings | {"data.path": write_csv_rows("all.csv", training + newcomer_training_rows), "events": events},
    )
    local_result = cellfed.simulate(
        "ujiindoorloc",
        set=settings | {"data.path": write_csv_rows("few.csv", newcomer_training_rows), "federation.method": "local"},
    )
    columns = {
        "adaptive": (federated_result, "metric"),
        "its global model": (federated_result, "global_metric"),
        "alone": (local_result, "metric"),
    }
    return {
        name: [run.summary["subnodes"][phone_id][key] for phone_id in phones] for name, (run, key) in columns.items()
    }


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    training, validation = read_csv_rows("trainingData.csv.gz"), read_csv_rows("validationData.csv.gz")
    for method in ("adaptive", "fedavgm"):
        errors = [measure_validation_error(method, seed, validation) for seed in range(SEED_COUNT)]
        print(f"official file, {method}: {statistics.fmean(errors):.2f} m", np.round(errors, 2), flush=True)
    runs = [measure_newcomer_errors(seed, training, validation) for seed in range(SEED_COUNT)]
    for name in runs[0]:
        print(f"{len(runs[0][name])} newcomers, {name}: {np.mean([run[name] for run in runs]):.2f} m")
    worst_ratio = max(np.divide(run["adaptive"], run["its global model"]).max() for run in runs)
    print(f"the worst newcomer, as a multiple of the global model's error: {worst_ratio:.2f}")
