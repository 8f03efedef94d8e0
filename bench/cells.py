"""Produces the measurements in docs/cells.md: `python bench/cells.py [moving] [backhaul] [cost] [--seeds N]`."""

import argparse
import json
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from statistics import fmean, quantiles
from typing import NamedTuple
from unittest.mock import patch

import psutil
from measurement import open_benchmark_case

import cellfed
from cellfed_core.storage.snapshots import SnapshotStore

SCENARIOS = ("clusters", "positioning")
VEHICULAR_SETTINGS = {
    "training.iterations": 20,
    "radio.environment": "umi",
    "radio.mobility": "straight",
    "radio.mobility_m_per_s": 30,
    "radio.cells": 3,
}
TIER_SETTINGS = {"relayed": {"backhaul.sums": False}, "": {}, "two": {"federation.cell_rounds": 5}}
CASES = (("fedavg", 0, ""), ("fedavg", 0, "two"), ("adaptive", 0, ""), ("adaptive", 9, ""), ("adaptive", 0, "two"))
# Cell count, subnodes per cell, and whether the cells send sums.
SIZES = ((2, 50, True), (2, 200, True), (2, 400, True), (4, 50, True), (8, 50, True), (2, 200, False))
MEGABYTES, FIRST_ROUND, LAST_ROUND = 1.0, 3, 18


class RunMetrics(NamedTuple):
    error: float
    backhaul_mb: float
    handover_ratios: list[float]
    other_ratios: list[float]


@cache
def simulate_case(scenario: str, seed: int, method: str, cells: int, blocks: int = 0, tiers: str = "") -> RunMetrics:
    """Run one case. The cells share `blocks` resource blocks; with 0, every subnode trains in every round."""
    settings = (
        VEHICULAR_SETTINGS
        | {"seed": seed, "federation.method": method, "federation.central_nodes": cells}
        | TIER_SETTINGS[tiers]
    )
    settings |= {"radio.resource_blocks": blocks // cells or None, "selection.policy": "random" if blocks else "all"}
    # Measure the cell models in every round, or an error jump at handover would be hidden between global rounds.
    measure_every_round = patch("cellfed.cells.assembly.compute_measurement_period", return_value=1)
    with tempfile.TemporaryDirectory(prefix="bench") as directory, measure_every_round:
        result = cellfed.simulate(scenario, set=settings, out=Path(directory) / "run")
        backhaul_mb = result.summary["totals"].get("backhaul_bytes", 0) / 1e6
        return RunMetrics(result.summary["metric"]["mean"], backhaul_mb, *compute_error_ratios(result))


def compute_error_ratios(result: cellfed.Result) -> tuple[list[float], list[float]]:
    """Return each subnode's round-over-round error ratios: those that span a handover, and all others."""
    lines = map(json.loads, result.directory.measurements.read_text().splitlines())
    errors = {(line["round"], subnode): error for line in lines for subnode, error in line["subnodes"].items()}
    handovers = {(record["round"], record["destinations"][0]) for record in result.trace("Handover")}
    handover_ratios, other_ratios = [], []
    for (round_number, subnode), error in errors.items():
        if previous_error := errors.get((round_number - 1, subnode)):
            # The model after round r is measured in round r + 1, and so in the cell that serves the subnode then.
            (handover_ratios if (round_number + 1, subnode) in handovers else other_ratios).append(
                error / previous_error
            )
    return handover_ratios, other_ratios


def format_ratio_statistics(ratios: list[float]) -> str:
    *_, percentile_95 = quantiles(ratios, n=20)
    return f"{fmean(ratios) - 1:+.1%}, {percentile_95 - 1:+.1%}"


def benchmark_mobility(seeds: range) -> None:
    print("| scenario | method | who trains | one central node | three | handovers | step at handover | elsewhere |")
    for scenario in SCENARIOS:
        for method, blocks, tiers in CASES:
            single_cell_error = fmean(simulate_case(scenario, seed, method, 1, blocks).error for seed in seeds)
            runs = [simulate_case(scenario, seed, method, 3, blocks, tiers) for seed in seeds]
            three_cell_error, handover_ratios = (
                fmean(run.error for run in runs),
                [ratio for run in runs for ratio in run.handover_ratios],
            )
            cells = [scenario, method + ", 5 cell rounds" * bool(tiers), blocks or "all", f"{single_cell_error:.4g}"]
            cells += [
                f"{three_cell_error:.4g} ({three_cell_error / single_cell_error - 1:+.1%})",
                len(handover_ratios) // len(seeds),
                format_ratio_statistics(handover_ratios),
            ]
            print_row(*cells, format_ratio_statistics([ratio for run in runs for ratio in run.other_ratios]))


def benchmark_backhaul(seeds: range) -> None:
    print("| scenario | relayed | sums, every round | sums, every fifth | error, relayed | error, every fifth |")
    for scenario in SCENARIOS:
        runs = [[simulate_case(scenario, seed, "fedavg", 3, 0, tiers) for seed in seeds] for tiers in TIER_SETTINGS]
        relayed_mb, *summed_mb = (fmean(run.backhaul_mb for run in tier_runs) for tier_runs in runs)
        relayed_error, _, fifth_round_error = (fmean(run.error for run in tier_runs) for tier_runs in runs)
        sizes = (f"{size:.3g} MB ({relayed_mb / size:.3g} times less)" for size in summed_mb)
        print_row(
            scenario,
            f"{relayed_mb:.3g} MB",
            *sizes,
            f"{relayed_error:.4g}",
            f"{fifth_round_error:.4g} ({fifth_round_error / relayed_error - 1:+.1%})",
        )


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def benchmark_node_cost(_: range) -> None:
    """Measure real processes. CPU time is sampled between two rounds, which excludes startup and shutdown."""
    print("| cells | subnodes in each | uploads | a central node | the management node |")
    for cells, subnodes_per_cell, sums in SIZES:
        settings = {
            "federation.central_nodes": cells,
            "federation.subnodes": cells * subnodes_per_cell,
            "backhaul.sums": sums,
        }
        settings |= {"model.megabytes": MEGABYTES, "rounds": 10**6}
        with open_benchmark_case() as benchmark_case:
            options = [f"--set={key}={str(value).lower()}" for key, value in settings.items()]
            launcher = benchmark_case.start_process(
                sys.executable, "-m", "cellfed", "run", "echo", "--out", "run", *options
            )
            first_round, first_cpu_s = _measure_cpu_s_after_round(
                FIRST_ROUND, benchmark_case.directory / "run", launcher
            )
            last_round, last_cpu_s = _measure_cpu_s_after_round(LAST_ROUND, benchmark_case.directory / "run", launcher)
            benchmark_case.processes += launcher.children(recursive=True)
            columns = []
            for role in ("central-node", "ai-mgmt-node"):
                nodes = [process for process in last_cpu_s if role in process.cmdline()]
                cpu_ms = (
                    1e3
                    * fmean(last_cpu_s[process] - first_cpu_s[process] for process in nodes)
                    / (last_round - first_round)
                )
                columns.append(f"{cpu_ms:.0f} ms, {fmean(map(_read_peak_memory_mb, nodes)):.0f} MB")
        print_row(cells, subnodes_per_cell, "summed" if sums else "relayed", *columns)


def _measure_cpu_s_after_round(
    round_number: int, run_directory: Path, launcher: psutil.Popen
) -> tuple[int, dict[psutil.Process, float]]:
    while (
        finished_rounds := max(SnapshotStore(run_directory / "checkpoint/central").list_rounds(), default=0)
    ) < round_number:
        if launcher.poll() is not None:
            sys.exit((run_directory.parent / "output").read_text())
        time.sleep(0.005)
    return finished_rounds, {process: sum(process.cpu_times()[:2]) for process in launcher.children()}


def _read_peak_memory_mb(process: psutil.Process) -> float:
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


if __name__ == "__main__":
    parts = {"moving": benchmark_mobility, "backhaul": benchmark_backhaul, "cost": benchmark_node_cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](range(arguments.seeds))
