"""Paired comparison of the members' validation results in two rounds."""

import math
import statistics
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from cellfed_core.coordination.member import Member
from cellfed_core.models.tasks import Task

Scores = dict[str, list[Any]]
"""By subnode id: the error, the loss, the validation row count and the surroundings. Checkpoints store it as JSON."""

# The reported metric weights all subnodes equally. Here those with fewer validation rows than this count less.
FULL_WEIGHT_ROWS = 30
MIN_CLEAR_INCREASE = 0.01
# Roughly the standard errors of a paired relative change, on one validation row or one misclassified row.
ROW_DEVIATION = 0.2
MISTAKE_DEVIATION = 0.5
DIVERGED_ERROR = 1e30


class ScoreChange(NamedTuple):
    """The relative changes of the error and the loss; positive is worse."""

    error: float
    loss: float
    is_clearly_worse: bool


def compute_error(metric: float, task: Task) -> float:
    """Return `metric` as an error: lower is better, and 0 is perfect. A negated return has no such bound."""
    if not math.isfinite(metric):
        return DIVERGED_ERROR
    if not task.higher_is_better:
        return metric
    return 1 - metric if task.labels or task.multilabel else -metric


def compute_clear_increase(error: float, row_count: int, task: Task) -> float:
    """Return the relative increase of `error` that `row_count` validation rows distinguish from chance."""
    if task.labels or task.multilabel:
        return max(MIN_CLEAR_INCREASE, MISTAKE_DEVIATION / math.sqrt(max(error * row_count, 1)))
    return max(MIN_CLEAR_INCREASE, ROW_DEVIATION / math.sqrt(row_count))


def collect_scores(members: Iterable[Member], accepted_ids: Collection[str], previous: Scores, task: Task) -> Scores:
    """Return the latest scores of `members`.

    One that is not in `accepted_ids` has not validated its current rows yet, and keeps its rows from `previous`.
    """
    scores = {}
    for member in members:
        if member.validation_metric is not None and member.validation_loss is not None:
            is_stale = member.id not in accepted_ids and member.id in previous
            rows = previous[member.id][2:] if is_stale else [member.validation_rows, member.surroundings]
            scores[member.id] = [compute_error(member.validation_metric, task), member.validation_loss, *rows]
    return dict(sorted(scores.items()))


def have_same_rows(scores: Scores, reference: Scores) -> bool:
    """Return whether `reference` has every subnode in `scores`, on the same validation rows."""
    return all(subnode in reference and score[2:] == reference[subnode][2:] for subnode, score in scores.items())


def compare_scores(scores: Scores, reference: Scores, task: Task, is_robust: bool) -> ScoreChange:
    """Return the change from `reference` to `scores` over their common subnodes: the median if `is_robust`."""
    pairs = [(score, reference[subnode]) for subnode, score in scores.items() if subnode in reference]
    weights = [min(max(score[2], 1), FULL_WEIGHT_ROWS) for score, _ in pairs]

    def compute_centre(values: list[float]) -> float:
        return statistics.median(values) if is_robust else statistics.fmean(values, weights)

    scales = [max(compute_centre([abs(old[index]) for _, old in pairs]), 1e-12) for index in (0, 1)]
    error, loss = (compute_centre([new[index] - old[index] for new, old in pairs]) / scales[index] for index in (0, 1))
    clear_increase = compute_clear_increase(scales[0], max(sum(score[2] for score, _ in pairs), 1), task)
    if any(new[0] == DIVERGED_ERROR > old[0] for new, old in pairs):  # Members keep only their last finite loss.
        loss = error
    # Few mistakes make an error rate noisy, so the loss must agree.
    return ScoreChange(error, loss, error > clear_increase and loss > 0)
