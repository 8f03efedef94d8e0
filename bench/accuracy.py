"""Compares the methods on every supervised task, for the first tables of docs/results.md. Finished runs are reused.

Usage: python bench/accuracy.py [TASK]...
CELLFED_TEST_DATA names a directory that contains ujiindoorloc/; otherwise that data set is downloaded.
"""

import os
import statistics
import sys
from pathlib import Path

import cellfed
from cellfed_core.storage.run_directory import get_runs_directory

METHODS = ("adaptive", "fedavgm", "finetune", "ditto", "ifca", "fedamp", "local")
UJI_SETTINGS = {}
if data_directory := os.environ.get("CELLFED_TEST_DATA"):
    UJI_SETTINGS = {"data.path": str(Path(data_directory, "ujiindoorloc/trainingData.csv.gz").resolve())}
TASKS = {
    "uji": ("ujiindoorloc", UJI_SETTINGS),
    "positioning": ("positioning", {}),
    "beam": ("beam", {}),
    "los": ("los", {}),
    "channel": ("channel", {}),
    "clusters": ("clusters", {}),
}
# The tables compare methods at equal steps. bench/defaults.py measures `training.auto_tune`.
FINAL_MEASUREMENT_ONLY = {"federation.measure_every": 0, "training.iterations": 20}


def compare_methods(name: str, scenario: str, settings: dict, methods: tuple[str, ...] = METHODS) -> dict[str, int]:
    """Print the comparison table of `methods` on `scenario`, and return each method's rank."""
    comparison = cellfed.compare(
        scenario, methods=methods, set=settings | FINAL_MEASUREMENT_ONLY, out=get_runs_directory() / "accuracy" / name
    )
    print(f"\n{name}\n{comparison}", flush=True)
    means = {row["method"]: row["mean"] for row in comparison.table}
    higher_is_better = comparison.outcomes[0].result.summary["metric"]["higher_is_better"]
    return {method: rank for rank, method in enumerate(sorted(methods, key=means.get, reverse=higher_is_better), 1)}


def benchmark_scarce_data() -> None:
    compare_methods("scarce", "ujiindoorloc", UJI_SETTINGS | {"data.training_fraction": 0.1}, ("adaptive", "local"))


def benchmark_homogeneous_data() -> None:
    settings = {"data.generated.heterogeneity": 0, "federation.subnodes": 32} | FINAL_MEASUREMENT_ONLY
    print(cellfed.sweep("clusters", {}, seeds=3, set=settings, out=get_runs_directory() / "accuracy" / "alike"))


def benchmark_doubled_iterations() -> None:
    """Double the iterations, so that an individualized model gets as many as a cluster model under `ifca`."""
    grid = {"training.iterations": [40]}
    print(
        cellfed.sweep(
            "positioning",
            grid,
            seeds=3,
            set={"federation.measure_every": 0},
            out=get_runs_directory() / "accuracy" / "steps",
        )
    )


if __name__ == "__main__":
    extra_benchmarks = {
        "scarce": benchmark_scarce_data,
        "alike": benchmark_homogeneous_data,
        "steps": benchmark_doubled_iterations,
    }
    names = sys.argv[1:] or [*TASKS, *extra_benchmarks]
    if ranks := [compare_methods(name, *TASKS[name]) for name in names if name in TASKS]:
        print(
            "\nmean rank:", *(f"{method} {statistics.fmean(rank[method] for rank in ranks):.1f}" for method in METHODS)
        )
    for name in filter(extra_benchmarks.__contains__, names):
        extra_benchmarks[name]()
