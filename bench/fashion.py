"""Measures Fashion-MNIST accuracy with a tuned learning rate over several partition seeds. Finished runs are reused.

Usage: python bench/fashion.py [DIRECTORY]
DIRECTORY contains the four idx files; otherwise they are downloaded.
"""

import statistics
import sys

import cellfed
from cellfed_core.storage.run_directory import get_runs_directory

LEARNING_RATES, SEED_COUNT, TUNING_SEED = (0.01, 0.03, 0.1, 0.3), 8, 100
# The scenario's CNN is too slow for this number of runs.
SMALL_MODEL_SETTINGS = {"model.structure": "mlp", "model.hidden": [64], "rounds": 20, "federation.measure_every": 0}


def measure_accuracy(settings: dict) -> str:
    """Tune the learning rate and report the accuracy. Uses `sweep`, since `compare` spends most of its time on kNN."""
    rate_key, output_directory = "training.learning_rate", get_runs_directory() / "fashion"
    tuning_outcomes = cellfed.sweep(
        "fashion-mnist", {rate_key: LEARNING_RATES}, set=settings | {"seed": TUNING_SEED}, out=output_directory
    ).outcomes
    best_result = max(
        (outcome.result for outcome in tuning_outcomes if outcome.result),
        key=lambda run: run.summary["metric"]["validation_mean"],
    )
    best_rate = best_result.scenario.training.learning_rate
    runs = cellfed.sweep(
        "fashion-mnist", {rate_key: [best_rate]}, seeds=SEED_COUNT, set=settings, out=output_directory
    ).runs
    accuracies = [run["weighted_mean"] for run in runs]
    return f"rate {best_rate}, {statistics.fmean(accuracies):.2%}; by seed " + " ".join(
        f"{accuracy:.2%}" for accuracy in accuracies
    )


if __name__ == "__main__":
    data_settings = {"data.path": sys.argv[1]} if sys.argv[1:] else {}
    for method in ("adaptive", "local"):
        print(
            f"{method}:",
            measure_accuracy(SMALL_MODEL_SETTINGS | data_settings | {"federation.method": method}),
            flush=True,
        )
