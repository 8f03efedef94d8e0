"""Measures the life cycle, for the figures in docs/lifecycle.md.

Usage: python bench/lifecycle.py library | drift [SEED_COUNT] | soak [ROUND_COUNT]
`library` needs CELLFED_TEST_DATA, a directory that contains uji-library/scans.csv.gz.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import psutil

import cellfed

DRIFT_ROUND, DRIFTING_ID = 36, "ue-002"
ONE_PROCESS = {"simulation.worker_count": 1}
STREAM = {
    "rounds": 30,
    "data": {"source": "positioning", "task": "position", "generated": {"rows": 400, "rows_per_round": 40}},
    "federation": {"subnodes": 2, "measure_every": 0},
    "selection": {"policy": "all"},
    "training": {"iterations": 20},  # The life cycle does not tune its training, so neither does the reference.
    "simulation": {"worker_count": 1},
}


def measure_library(directory: Path) -> None:
    """Replay 25 months. A retraining from scratch would repeat the initial training for every month."""
    data = {
        "path": str(Path(os.environ["CELLFED_TEST_DATA"], "uji-library/scans.csv.gz").resolve()),
        **{"task": "position", "features": ["AP*"], "targets": ["x", "y"], "missing": {"marker": 100, "fill": -105}},
        **{"subnode_by": "floor", "split_by": "set", "replay_by": "month"},
    }
    scenario = {
        "data": data,
        "lifecycle": {"enabled": True, "history_rounds": 1000},
        "federation": {"measure_every": 0},
    }
    result = cellfed.simulate(scenario, set=ONE_PROCESS, out=directory / "run")
    summary = result.summary
    print(summary["lifecycle"], [round(record["fields"]["mean"], 2) for record in result.trace("PrequentialScore")])
    initial_bytes = sum(row["uplink_bytes"] for row in result.rounds[: result.scenario.rounds])
    fraction = summary["totals"]["uplink_bytes"] / (initial_bytes * summary["lifecycle"]["scored_periods"])
    print(f"uplink bytes: {fraction:.1%} of those of a retraining from scratch for every month")


def measure_drift(directory: Path, seed_count: int = 10) -> None:
    """Move one subnode. Compare its final error with that of a run in which it was in the workshop from round 2."""
    check_count = alarm_count = 0
    ratios = []
    for seed in range(seed_count):
        move = {"subnode": DRIFTING_ID, "action": "move", "surroundings": "workshop"}
        scenario = STREAM | {"seed": seed, "lifecycle": {"enabled": True, "last_round": DRIFT_ROUND + 40}}
        result = cellfed.simulate(scenario | {"events": [move | {"round": DRIFT_ROUND}]}, out=directory / f"{seed}")
        reference = cellfed.simulate(
            STREAM | {"seed": seed, "events": [move | {"round": 2}]}, out=directory / f"reference-{seed}"
        )

        def is_stationary(record: dict) -> bool:
            return record["source"] != DRIFTING_ID or record["round"] < DRIFT_ROUND

        reports = list(result.trace("DriftReport"))
        checks = [record for record in result.trace("MonitoringReport") if record["fields"].get("is_checked")]
        check_count += sum(map(is_stationary, checks))
        alarm_count += sum(map(is_stationary, [*reports, *result.trace("AnomalyReport")]))
        delay = min((record["round"] - DRIFT_ROUND for record in reports if not is_stationary(record)), default=None)
        error, reference_error = (run.summary["subnodes"][DRIFTING_ID]["metric"] for run in (result, reference))
        ratios.append(error / reference_error)
        print(f"seed {seed}: detected after {delay} rounds; {error:.2f} m against {reference_error:.2f} m", flush=True)
    print(f"error ratio: mean {statistics.fmean(ratios):.2f}, worst {max(ratios):.2f}")
    print(f"false alarms: {alarm_count} in {check_count} checks")


def measure_soak(directory: Path, round_count: int = 5000) -> None:
    """Print the resident memory and the run directory's size, with a drift every 250 rounds."""

    def print_usage(row: dict) -> None:
        if (row["round"] + 10) % 500 == 0:  # Just before the history expires, when the files are largest.
            size = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
            memory = psutil.Process().memory_info().rss
            print(f"round {row['round']}: {memory / 1e6:.0f} MB of memory, {size / 1e6:.2f} MB on disk", flush=True)

    events = [
        {"round": round_number, "subnode": "*", "action": "move", "surroundings": "abc"[index % 3]}
        for index, round_number in enumerate(range(100, round_count, 250))
    ]
    scenario = {
        **{"rounds": 10, "events": events, "lifecycle": {"enabled": True, "last_round": round_count}},
        **{"data": {"source": "clusters", "task": "regression"}, "model": {"hidden": [16]}},
        "federation": {"subnodes": 2, "measure_every": 0},
    }
    print(cellfed.simulate(scenario, set=ONE_PROCESS, out=directory / "run", on_round=print_usage).summary["lifecycle"])


if __name__ == "__main__":
    benchmark = {"library": measure_library, "drift": measure_drift, "soak": measure_soak}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark(Path(temporary_directory), *map(int, sys.argv[2:]))
