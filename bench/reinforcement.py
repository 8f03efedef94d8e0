"""Federated against local-only learning: power control, a late joiner, and CartPole with Acrobot.

Run with `python bench/reinforcement.py`. Each method's learning rate is tuned on seeds that are not reported.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import cellfed
from cellfed.api.results import Result
from cellfed.scenarios import load_scenario
from cellfed_core.environments import POWER_CONTROL
from cellfed_core.environments.source import get_subnode_environment

SEEDS, TUNING_SEEDS = range(5), range(100, 102)
LEARNING_RATES = {"power-control": (0.005, 0.01, 0.02, 0.04, 0.08), "cartpole-acrobot": (0.00125, 0.0025, 0.005)}
LOCAL = {"federation.method": "local"}
JOINER, JOINER_USERS, JOINING_ROUND = "ue-001", 10, 21
SOLVED_THRESHOLDS = {"CartPole-v1": 475, "Acrobot-v1": -100}  # Gymnasium's reward thresholds

Settings = Mapping[str, Any]


class SweepRunner:
    def __init__(self, scenario: str, output_directory: Path, jobs: int | None) -> None:
        self.scenario, self._output_directory, self._jobs = scenario, output_directory, jobs

    def tune_learning_rate(self, label: str, settings: Settings) -> Settings:
        """Return `settings` with the learning rate that maximizes the final return on TUNING_SEEDS."""
        rates, tuning_settings = LEARNING_RATES[self.scenario], {**settings, "federation.measure_every": 0}
        final_returns = {
            rate: fmean(
                run.mean for run in self.run_seeds({**tuning_settings, "training.learning_rate": rate}, TUNING_SEEDS)
            )
            for rate in rates
        }
        best = max(rates, key=final_returns.__getitem__)
        print(
            f"  {label} takes rate {best}, of", ", ".join(f"{rate}: {mean:.2f}" for rate, mean in final_returns.items())
        )
        return {**settings, "training.learning_rate": best}

    def run_seeds(self, settings: Settings, seeds: Sequence[int] = SEEDS) -> list[Result]:
        findings = cellfed.sweep(
            self.scenario, {"seed": seeds}, set=settings, out=self._output_directory, jobs=self._jobs
        )
        for outcome in findings.outcomes:
            if outcome.error:
                raise SystemExit(f"{outcome.trial}: {outcome.error}")
        return [outcome.result for outcome in findings.outcomes]


def print_values(label: str, values: Sequence[float | None], format_spec: str = ".2f") -> None:
    """Print the mean and each seed's value. The mean is "never" if any seed missed the target."""
    cells = [None if None in values else fmean(values), *values]
    mean, *seed_values = ("never" if value is None else format(value, format_spec) for value in cells)
    print(f"  {label:58}{mean:>8}  ({' '.join(seed_values)})")


@cache
def load_return_curves(run: Result) -> dict[str, dict[int, float]]:
    """Return each subnode's test return, by round."""
    returns = defaultdict(dict)
    for line in map(json.loads, run.directory.measurements.read_text().splitlines()):
        for subnode, value in line["subnodes"].items():
            returns[subnode][line["round"]] = value
    return returns


def find_first_round_at_target(curve: Mapping[int, float], target: float) -> int | None:
    return next((round_number for round_number, value in sorted(curve.items()) if value >= target), None)


def count_environment_steps(run: Result, subnodes: Sequence[str], last_round: int, with_validation: bool) -> float:
    """Return the mean environment steps per subnode up to `last_round`, including catch-up but not measurement."""
    settings, step_count = run.scenario.reinforcement, 0
    validation = with_validation * settings.validation_episodes * settings.horizon  # an episode lasts one horizon
    for record in run.trace():
        fields, receivers = record["fields"], len(set(record["destinations"]) & set(subnodes))
        if record["round"] > last_round:
            break
        if record["message"] == "TrainingInstruction":
            rollouts = fields["parameters"].get("iterations", 0) / run.scenario.training.iterations
            step_count += receivers * (rollouts * settings.rollout_steps + fields.get("validate", False) * validation)
        elif record["message"] == "TestSignalling":
            individualized_model_count = len(fields.get("own_shares", ())) or fields.get("test_individualized", False)
            step_count += receivers * (fields.get("test_global", False) + individualized_model_count) * validation
    return step_count / len(subnodes)


def print_steps_to_match(federated: Sequence[Result], local: Sequence[Result], subnodes: Sequence[str]) -> None:
    def compute_step_fraction(federated_run: Result, local_run: Result, with_validation: bool) -> float | None:
        curve = {
            round_number: fmean(load_return_curves(federated_run)[subnode][round_number] for subnode in subnodes)
            for round_number in load_return_curves(federated_run)[subnodes[0]]
        }
        if (round_number := find_first_round_at_target(curve, local_run.mean)) is None:
            return None
        local_step_count = count_environment_steps(local_run, subnodes, local_run.scenario.rounds, with_validation)
        return count_environment_steps(federated_run, subnodes, round_number, with_validation) / local_step_count

    for label, include_validation in (("training steps", False), ("steps with validation", True)):
        fractions = [
            compute_step_fraction(federated_run, local_run, include_validation)
            for federated_run, local_run in zip(federated, local, strict=True)
        ]
        print_values(f"share of {label} to match the local final", fractions, ".0%")


def compute_wmmse_ratio(run: Result, subnode: str, round_number: int) -> float:
    return load_return_curves(run)[subnode][round_number] / run.summary["subnodes"][subnode]["metrics"]["wmmse_return"]


def benchmark_power_control(runner: SweepRunner) -> None:
    print("Power control: return per episode, averaged over the subnodes")
    tuned_settings = runner.tune_learning_rate("federated", {})
    federated, local = (
        runner.run_seeds(tuned_settings),
        runner.run_seeds(runner.tune_learning_rate("local-only", LOCAL)),
    )
    returns = {
        name: [run.summary["metric"]["others"][f"{name}_return"] for run in federated]
        for name in ("random", "full_power", "wmmse")
    } | {"local-only": [run.mean for run in local], "federated": [run.mean for run in federated]}
    for name, values in returns.items():
        print_values(name, values)
        print_values("  of WMMSE", [value / best for value, best in zip(values, returns["wmmse"], strict=True)], ".1%")
    for name, results in (("local-only", local), ("federated", federated)):
        metrics = [[subnode["metrics"] for subnode in run.subnodes] for run in results]
        for baseline in ("wmmse", "full_power"):
            min_ratios = [
                min(subnode_metrics["return"] / subnode_metrics[f"{baseline}_return"] for subnode_metrics in run)
                for run in metrics
            ]
            print_values(f"{name}, the worst subnode against {baseline}", min_ratios, ".1%")
    print_steps_to_match(federated, local, list(federated[0].summary["subnodes"]))
    benchmark_late_joiner(runner, tuned_settings)


def benchmark_late_joiner(runner: SweepRunner, tuned_settings: Settings) -> None:
    """Compare a late joiner with local training, under the same id and therefore the same test episodes."""
    print(f"A cell with {JOINER_USERS} users attaches in round {JOINING_ROUND}: its share of WMMSE's return")
    scenario, joiner_environment = (
        load_scenario(runner.scenario),
        {"id": POWER_CONTROL, "options": {"users": JOINER_USERS}},
    )
    subnode_numbers, rounds = range(1, scenario.federation.subnodes + 1), scenario.rounds - JOINING_ROUND + 1
    members = [
        get_subnode_environment(scenario.reinforcement, f"ue-{number}").model_dump() for number in subnode_numbers
    ]
    event = {"round": JOINING_ROUND, "subnode": JOINER, "action": "attach"}
    federated_results = runner.run_seeds(
        {**tuned_settings, "reinforcement.environments": [joiner_environment, *members], "events": [event]}
    )
    local_settings = LOCAL | {
        "reinforcement.environments": [joiner_environment],
        "federation.subnodes": 1,
        "rounds": rounds,
    }
    local_results = runner.run_seeds(runner.tune_learning_rate("alone", local_settings))
    for completed_rounds in (1, 5, 10, rounds):
        print_values(
            f"joined, after {completed_rounds} rounds",
            [compute_wmmse_ratio(run, JOINER, JOINING_ROUND - 1 + completed_rounds) for run in federated_results],
            ".1%",
        )
        print_values(
            f"alone, after {completed_rounds} rounds",
            [compute_wmmse_ratio(run, JOINER, completed_rounds) for run in local_results],
            ".1%",
        )
    print_steps_to_match(federated_results, local_results, [JOINER])


def benchmark_cartpole_acrobot(runner: SweepRunner) -> None:
    print("CartPole and Acrobot: return per episode, averaged over each task's subnodes")
    for label, settings in (("federated", {}), ("alone", LOCAL)):
        results = runner.run_seeds(runner.tune_learning_rate(label, settings))
        for task, threshold in SOLVED_THRESHOLDS.items():
            task_curves = [
                [
                    curve
                    for subnode, curve in load_return_curves(run).items()
                    if get_subnode_environment(run.scenario.reinforcement, subnode).id == task
                ]
                for run in results
            ]
            for round_number in task_curves[0][0]:
                print_values(
                    f"{label}, {task}, round {round_number}",
                    [fmean(subnode_curve[round_number] for subnode_curve in run) for run in task_curves],
                    ".0f",
                )
            final_returns = [curve[max(curve)] for run in task_curves for curve in run]
            solved_count = sum(final >= threshold for final in final_returns)
            print(
                f"    {solved_count} of {len(final_returns)} end at {threshold} or more; "
                f"the worst ends at {min(final_returns):.0f}"
            )


PARTS: dict[str, Callable[[SweepRunner], None]] = {
    "power-control": benchmark_power_control,
    "cartpole-acrobot": benchmark_cartpole_acrobot,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="one scenario")
    parser.add_argument("--jobs", type=int, help="runs at a time; by default one for each core")
    parser.add_argument("--out", type=Path, help="keep the runs here, and reuse those that are there")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in [arguments.only] if arguments.only else PARTS:
            PARTS[name](SweepRunner(name, (arguments.out or Path(temporary_directory)) / name, arguments.jobs))
