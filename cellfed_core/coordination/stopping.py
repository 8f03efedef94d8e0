"""The stopping criteria of a run."""

import statistics
from collections.abc import Iterable

from cellfed_core.config import Scenario
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.progress import Progress
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb

STOPPED_BY_OPERATOR = "operator"


def get_stop_reason(
    scenario: Scenario, members: Iterable[Member], result: pb.AggregationResult, progress: Progress
) -> str:
    """Return the stopping criterion of `scenario` that is met at `progress`, or "" to continue."""
    stopping, finished_rounds, emulated_s = scenario.stopping, progress.finished_rounds, progress.emulated_s
    if stopping.target is not None:
        validated_members = (
            member
            for member in members
            if member.validation_rows and not (member.is_validation_undefined or scenario.attack.is_attacker(member.id))
        )
        metrics = [member.validation_metric for member in validated_members]
        reported_metrics = [metric for metric in metrics if metric is not None]
        if reported_metrics and len(reported_metrics) == len(metrics):
            target_difference = statistics.fmean(reported_metrics) - stopping.target
            if target_difference >= 0 if tasks[scenario.data.task].higher_is_better else target_difference <= 0:
                return "target"
    if stopping.plateau_rounds and progress.tuning.plateau_round_count >= stopping.plateau_rounds:
        return "plateau"
    if stopping.movement and result.HasField("movement") and result.movement < stopping.movement:
        return "movement"
    if stopping.emulated_s and emulated_s >= stopping.emulated_s:
        return "time"
    return "rounds" if has_finished_last_round(scenario, finished_rounds) else ""


def has_finished_last_round(scenario: Scenario, finished_rounds: int) -> bool:
    """Return True if `scenario` has a last round, and `finished_rounds` has reached it."""
    last_round = scenario.lifecycle.last_round if scenario.is_continuous else scenario.rounds
    return last_round is not None and finished_rounds >= last_round
