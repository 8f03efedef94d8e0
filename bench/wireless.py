"""Policies, timings and access schemes on `positioning` with 32 subnodes. It rewrites docs/radio-results.md's tables.

python bench/wireless.py [choice] [analog] [buffered] [losses]. Finished runs are reused.
"""

import hashlib
import json
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy.stats import t as student

import cellfed
from cellfed_core.storage.run_directory import get_runs_directory

RESULTS_PAGE = Path(__file__).parents[1] / "docs" / "radio-results.md"
SEEDS, METHODS = range(5), ("fedavgm",)
CHOICE_SEEDS, TARGET_FACTOR = range(1), 1.25
POLICIES = (
    *("all", "random", "deadline", "paoi", "efficiency"),
    *("best_channel", "proportional_fair", "update_aware", "joint"),
)
FULL_PARTICIPATION = {"federation.subnodes": 32, "radio.resource_blocks": 32, "selection.policy": "all"}
# Faster to train than the task's default network; these tables need many runs.
PLAIN_MLP = {
    "model.structure": "mlp",
    "model.hidden": [128, 64],
    "training.optimizer": "sgd",
    "training.learning_rate": 0.1,
}
HETEROGENEOUS_SETTINGS = {"radio.speed_spread": 100, "federation.measure_every": 0}
LOSSY = {"radio.resource_blocks": 8, "radio.packet_errors": True, "radio.waterfall_db": -7}
ANALOG = {
    "uplink.access": "analog",
    "radio.resource_blocks": 8,
    "radio.packet_errors": False,
    "radio.waterfall_db": 0.023,
}
BUFFERED = {"federation.timing": "buffered"}


def run_or_load(seed: int, settings: dict[str, Any]) -> cellfed.Result:
    settings = FULL_PARTICIPATION | PLAIN_MLP | settings | {"seed": seed}
    run_directory = (
        get_runs_directory()
        / "wireless"
        / hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
    )
    if not (run_directory / "summary.json").exists():
        shutil.rmtree(run_directory, ignore_errors=True)
        cellfed.simulate("positioning", set=settings, out=run_directory)
    return cellfed.Result(run_directory)


def get_emulated_time_s(result: cellfed.Result) -> float:
    return result.rounds[-1]["emulated_s"]


def build_time_budget(reference: cellfed.Result, time_fraction: float = 1.0) -> dict[str, Any]:
    return {"rounds": 100_000, "stopping.emulated_s": time_fraction * get_emulated_time_s(reference)}


def format_mean_error(results: list[cellfed.Result]) -> str:
    return f"{fmean(result.mean for result in results):.3f}"


def format_error_change(results: list[cellfed.Result], references: list[cellfed.Result]) -> str:
    """Format the relative error change, paired by seed, with its 95% confidence interval."""
    changes = [result.mean / reference.mean - 1 for result, reference in zip(results, references, strict=True)]
    half_width = student.ppf(0.975, len(changes) - 1) * stdev(changes) / len(changes) ** 0.5
    return f"{fmean(changes):+.1%} ± {half_width:.1%}"


def compute_cost_to_target(result: cellfed.Result, target: float) -> tuple[float, float, float] | None:
    """Return the time, airtime and energy up to the first round whose error is at most `target`."""
    for count, row in enumerate(result.rounds, start=1):
        if row["mean"] is not None and row["mean"] <= target:
            preceding_rounds = result.rounds[:count]
            return (
                row["emulated_s"],
                sum(round_row["airtime_s"] for round_row in preceding_rounds),
                sum(round_row["energy_j"] for round_row in preceding_rounds),
            )
    return None


def benchmark_policies() -> Iterator[list[object]]:
    yield ["policy", "timing, access", "reached", "time, s", "airtime, s", "energy, J", "final error, m", "worst, m"]
    base_settings = LOSSY | {"federation.method": "fedavgm", "rounds": 30}
    references = [run_or_load(seed, base_settings) for seed in CHOICE_SEEDS]
    rows = [(policy, "synchronous", {}) for policy in POLICIES]
    rows += [(policy, "buffered", BUFFERED) for policy in ("all", "joint")]
    rows += [(policy, "analog", ANALOG) for policy in ("all", "paoi")]
    for policy, scheme, settings in rows:
        settings = base_settings | settings | {"selection.policy": policy}
        results = [
            reference if (policy, scheme) == rows[0][:2] else run_or_load(seed, settings | build_time_budget(reference))
            for seed, reference in zip(CHOICE_SEEDS, references, strict=True)
        ]
        costs = [
            compute_cost_to_target(result, TARGET_FACTOR * reference.mean)
            for result, reference in zip(results, references, strict=True)
        ]
        means = [f"{fmean(column):.0f}" for column in zip(*costs, strict=True)] if all(costs) else [""] * 3
        worst = fmean(result.summary["metric"]["worst"] for result in results)
        yield [
            f"`{policy}`",
            scheme,
            f"{sum(map(bool, costs))} of {len(costs)}",
            *means,
            format_mean_error(results),
            f"{worst:.2f}",
        ]


def benchmark_analog() -> Iterator[list[object]]:
    def compute_uplink_airtime_s(results: list[cellfed.Result]) -> float:
        lines = (line for result in results for line in result.trace() if line["destinations"] == ["central-node"])
        return sum(line.get("airtime_s", 0) for line in lines) / len(results)

    yield ["method", "uplink airtime, s", "analog", "saving", "error, m", "analog", "change"]
    for method in METHODS:
        settings = HETEROGENEOUS_SETTINGS | {"federation.method": method, "rounds": 60}
        digital, summed = ([run_or_load(seed, settings | access) for seed in SEEDS] for access in ({}, ANALOG))
        digital_s, analog_s = compute_uplink_airtime_s(digital), compute_uplink_airtime_s(summed)
        airtimes = f"{digital_s:.0f}", f"{analog_s:.1f}", f"{digital_s / analog_s:.0f}x"
        yield [
            f"`{method}`",
            *airtimes,
            format_mean_error(digital),
            format_mean_error(summed),
            format_error_change(summed, digital),
        ]


def benchmark_buffered() -> Iterator[list[object]]:
    yield ["method", "synchronous rounds", "error, m", "buffered, share of the time", "error, m", "change"]
    for method in METHODS:
        for rounds in (30, 60):
            settings = HETEROGENEOUS_SETTINGS | {"federation.method": method, "rounds": rounds}
            synchronous_results = [run_or_load(seed, settings) for seed in SEEDS]
            # A run ends with the first round that exceeds its time budget.
            results = [
                run_or_load(seed, settings | BUFFERED | build_time_budget(synchronous_results[seed], 0.195))
                for seed in SEEDS
            ]
            time_fraction = fmean(
                get_emulated_time_s(result) / get_emulated_time_s(reference)
                for result, reference in zip(results, synchronous_results, strict=True)
            )
            yield [
                f"`{method}`",
                rounds,
                format_mean_error(synchronous_results),
                f"{time_fraction:.2f}",
                format_mean_error(results),
                format_error_change(results, synchronous_results),
            ]


def benchmark_packet_loss() -> Iterator[list[object]]:
    def format_loss_rate(results: list[cellfed.Result]) -> str:
        return f"{fmean(bool(line.get('lost')) for result in results for line in result.trace('LocalModelUpload')):.1%}"

    yield ["method", "`random` loses", "error, m", "`joint` loses", "error, m", "change"]
    for method in METHODS:
        settings = LOSSY | {"federation.method": method, "radio.retransmissions": 0, "federation.measure_every": 0}
        random_results, joint_results = (
            [run_or_load(seed, settings | {"selection.policy": policy}) for seed in SEEDS]
            for policy in ("random", "joint")
        )
        yield [
            f"`{method}`",
            format_loss_rate(random_results),
            format_mean_error(random_results),
            format_loss_rate(joint_results),
            format_mean_error(joint_results),
            format_error_change(joint_results, random_results),
        ]


TABLES = {
    "choice": benchmark_policies,
    "analog": benchmark_analog,
    "buffered": benchmark_buffered,
    "losses": benchmark_packet_loss,
}

if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    for name in sys.argv[1:] or TABLES:
        lines = []
        for row in TABLES[name]():
            lines.append(f"| {' | '.join(map(str, row))} |")
            print(lines[-1])
        lines.insert(1, "|" + "---|" * len(row))
        page_head, page_tail = re.split(rf"(?<=<!-- {name} -->\n)(?:\|.*\n)*", RESULTS_PAGE.read_text())
        RESULTS_PAGE.write_text(page_head + "\n".join(lines) + "\n" + page_tail)
