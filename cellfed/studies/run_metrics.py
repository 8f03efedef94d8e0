"""The summary metrics of one run, and their means over seeds."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

from cellfed.api.results import Result, Row
from cellfed.studies.run_warnings import collect_warnings
from cellfed.studies.trials import Outcome


def compute_run_metrics(result: Result) -> dict[str, float | None]:
    """Return the summary metrics of `result`, keyed by table column."""
    summary, metric = result.summary, result.summary["metric"]
    return {
        **{key: metric[key] for key in ("mean", "worst", "weighted_mean", "validation_mean")},
        **{key: metric.get(key) for key in ("global_mean", "global_worst")},
        **{f"other_{name}": value for name, value in metric["others"].items()},
        "individualized": statistics.fmean(subnode["type"] == "individualized" for subnode in result.subnodes),
        "rounds": summary["rounds"],
        **{key: summary.get(key) for key in ("lost_rounds", "rejected_uploads")},
        "emulated_s": summary["emulated_s"],
        **summary["totals"],
        "mean_age_s": compute_mean_age_s(result.rounds, summary.get("fine_tuning_s", 0.0)),
        "jain_index": compute_jain_index([subnode["rounds_selected"] for subnode in result.subnodes]),
    }


def compute_jain_index(counts: Sequence[int]) -> float | None:
    """Return Jain's fairness index of `counts`: 1 if all are equal, and 1/n if only one is nonzero."""
    return sum(counts) ** 2 / (len(counts) * sum(count**2 for count in counts)) if any(counts) else None


def get_last_round_end_s(result: Result) -> float:
    """Return the emulated time at which the last round of `result` ended, before any fine-tuning."""
    return float(result.rounds[-1]["emulated_s"] - result.summary.get("fine_tuning_s", 0.0))


def compute_mean_age_s(rounds: Sequence[Row], fine_tuning_s: float = 0.0) -> float | None:
    """Return the mean age over `rounds`, weighted by round duration and excluding the final `fine_tuning_s`."""
    durations_s = [end - start for start, end in pairwise([0, *(row["emulated_s"] for row in rounds)])]
    if durations_s:
        durations_s[-1] = max(durations_s[-1] - fine_tuning_s, 0.0)
    return statistics.fmean([row["mean_age_s"] or 0 for row in rounds], durations_s) if any(durations_s) else None


def find_time_to_target_s(rounds: Sequence[Row], target: float, higher_is_better: bool) -> float | None:
    """Return the end time of the first of `rounds` whose mean metric reaches `target`, or None."""
    sign = 1 if higher_is_better else -1
    reached = (row for row in rounds if row["mean"] is not None and sign * (row["mean"] - target) >= 0)
    return next((row["emulated_s"] for row in reached), None)


def collect_results(outcomes: Sequence[Outcome]) -> list[Result]:
    """Return the results of the successful runs in `outcomes`."""
    return [outcome.result for outcome in outcomes if outcome.result]


def aggregate_outcomes(outcomes: Sequence[Outcome]) -> Row:
    """Return the table row for the `outcomes` of one configuration, with means over the seeds that finished."""
    results = collect_results(outcomes)
    row: Row = {**outcomes[0].trial.labels, "seeds": len(results), "failed": len(outcomes) - len(results)}
    return row | aggregate_run_metrics(results) | {"warnings": " | ".join(collect_warnings(outcomes))}


def aggregate_run_metrics(results: Sequence[Result]) -> Row:
    """Return the mean of each summary metric over `results`, and the primary metric's standard deviation."""
    if not results:
        return {}
    metrics_by_run = [compute_run_metrics(result) for result in results]
    means = {
        key: compute_mean_if_complete([metrics.get(key) for metrics in metrics_by_run]) for key in metrics_by_run[0]
    }
    has_spread = means["mean"] is not None and len(metrics_by_run) > 1
    spread = statistics.stdev(result.summary["metric"]["mean"] for result in results) if has_spread else None
    return {"metric": results[0].summary["metric"]["name"], "mean": means["mean"], "spread": spread} | means


def compute_mean_if_complete(values: Sequence[float | None]) -> float | None:
    """Return the mean of `values`, or None if any is None, since the mean of the remainder would be biased."""
    present_values = [value for value in values if value is not None]
    return statistics.fmean(present_values) if present_values and len(present_values) == len(values) else None
