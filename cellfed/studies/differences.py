"""Seed-paired differences between a variant and its best competitor."""

import math
import statistics
from collections.abc import Mapping, Sequence

from cellfed.api.results import Result, Row

CONFIDENCE_LEVEL = 0.95
Scores = Mapping[int, Mapping[str, float]]
"""Metric values, keyed by seed and then by subnode id."""


def collect_scores(runs: Sequence[Result]) -> Scores:
    """Return the per-subnode metrics of `runs`, keyed by seed."""
    return {run.scenario.seed: _get_subnode_metrics(run) for run in runs}


def compare_with_best(runs: Sequence[Result], competitors: Mapping[str, Scores], prefix: str = "") -> Row:
    """Return the difference between `runs` and the best of `competitors`, in columns that start with `prefix`.

    Runs with the same seed have the same data, channel and initial model, so the comparison is paired.
    """
    scores = collect_scores(runs)
    paired_differences = {
        name: values
        for name, competitor_scores in competitors.items()
        if (values := _compute_paired_differences(scores, competitor_scores))
    }
    if not paired_differences:
        return {}
    select_best = min if runs[0].summary["metric"]["higher_is_better"] else max
    best = select_best(paired_differences, key=lambda name: sum(paired_differences[name]))
    mean, low, high = compute_t_interval(paired_differences[best])
    row = {"versus": best, "difference": mean, "difference_low": low, "difference_high": high}
    return {prefix + column: value for column, value in row.items()}


def compute_t_interval(values: Sequence[float]) -> tuple[float, float | None, float | None]:
    """Return the mean of `values` and the bounds of its Student's t interval, which are None for a single value."""
    from scipy.special import stdtrit

    mean, count = statistics.fmean(values), len(values)
    if count < 2:
        return mean, None, None
    half_width = float(stdtrit(count - 1, (1 + CONFIDENCE_LEVEL) / 2)) * statistics.stdev(values) / math.sqrt(count)
    return mean, mean - half_width, mean + half_width


def _compute_paired_differences(scores_by_seed: Scores, competitor_scores_by_seed: Scores) -> list[float]:
    """Return each seed's mean difference over the common subnodes, or [] if the competitor lacks a seed."""
    differences = []
    for seed, scores in scores_by_seed.items():
        competitor_scores = competitor_scores_by_seed.get(seed, {})
        if not (common_ids := scores.keys() & competitor_scores.keys()):
            return []
        differences.append(statistics.fmean(scores[name] - competitor_scores[name] for name in common_ids))
    return differences


def _get_subnode_metrics(run: Result) -> dict[str, float]:
    excluded_ids = set(run.summary["metric"]["left_out"])
    return (
        {} if run.mean is None else {row["id"]: row["metric"] for row in run.subnodes if row["id"] not in excluded_ids}
    )
