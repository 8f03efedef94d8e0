"""Tracks the best round on the validation rows, and under `training.auto_tune` adapts the training to it.

| validation metric                                  | response                                                    |
|----------------------------------------------------|-------------------------------------------------------------|
| improved over the last `LENGTHENING_PERIOD` rounds | more steps per round                                        |
| far worse than the best for `BACKTRACK_ROUNDS`     | restore the best models, and halve the rate                 |
| again, with no new best in between                 | also raise the weight decay, and reset the steps            |
| clearly worse than the best in the last round      | restore the best models                                     |

An upload reports the validation of the model that it was trained from. So when a round is aggregated, the management
node still has the validated models, and can retain them.
"""

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cellfed_core.config import Scenario
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.progress import Progress, TuningState
from cellfed_core.coordination.tiers import is_global_round
from cellfed_core.coordination.validation_scores import (
    ScoreChange,
    collect_scores,
    compare_scores,
    have_same_rows,
)
from cellfed_core.methods.registry import build_method
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter

LENGTHENING_PERIOD = 5
MIN_LENGTHENING_GAIN = 0.01
MAX_STEP_FACTOR = 3
# Rounds are not lengthened beyond this many passes over a subnode's rows, after which local models only drift apart.
MAX_EPOCHS_PER_ROUND = 4
BACKTRACK_ROUNDS = 4
# During a run, a smaller relative increase of the error or the loss is attributed to the noise of SGD.
MIN_BACKTRACK_INCREASE = 0.05
# Error rates fluctuate more, and overfitting seldom raises them.
MIN_CLASSIFIER_BACKTRACK_INCREASE = 0.3
MIN_RATE_FACTOR = 1 / 64
WEIGHT_DECAYS = (0.01, 0.03, 0.1)
# A classifier needs large weights for confident scores.
CLASSIFIER_WEIGHT_DECAYS = (0.001, 0.003)
# A smaller relative decrease of the error does not end a plateau.
MIN_PLATEAU_GAIN = 0.001


class TuningDecision(NamedTuple):
    """The state that follows a round if it is aggregated, and the management node's part in it."""

    state: TuningState
    best_models: "pb.BestModelsAction.ValueType" = pb.BEST_MODELS_ACTION_UNSPECIFIED
    reason: str = ""
    """Why the training changes or the best models are restored; empty if neither happens."""


def is_validation_tracked(scenario: Scenario) -> bool:
    """Return whether `scenario` needs every trained subnode's validation metric."""
    return scenario.training.auto_tune or scenario.stopping.plateau_rounds is not None


def get_tuned_training(scenario: Scenario, state: TuningState) -> dict[str, Any]:
    """Return the settings of `[training]` that `state` changes, with their values before the schedule."""
    training = scenario.training
    return {
        "learning_rate": training.learning_rate * state.rate_factor,
        "iterations": training.iterations * state.step_factor,
        "weight_decay": (training.weight_decay or 0) + state.weight_decay,
    }


def summarize_tuning(scenario: Scenario, progress: Progress) -> dict[str, Any]:
    """Return the summary's `tuning` entry. Its fixed learning rate gives the final model's sum of step sizes."""
    state, training = progress.tuning, get_tuned_training(scenario, progress.tuning)
    schedule_sum = sum(_compute_cosine_factor(index, scenario.rounds) for index in range(progress.finished_rounds))
    if state.step_size_sum:
        rate = scenario.training.learning_rate * state.step_size_sum / (state.step_factor * schedule_sum)
        training["learning_rate"] = float(f"{rate:.3g}")
    settings = {"model.structure": scenario.model.structure, "model.hidden": scenario.model.hidden}
    settings |= {f"training.{name}": value for name, value in training.items()}
    return {"settings": settings, "best_round": state.best_round, "restorations": state.restoration_count}


def _compute_cosine_factor(finished_rounds: int, rounds: int) -> float:
    return (1 + math.cos(math.pi * finished_rounds / rounds)) / 2


@dataclass
class Tuner:
    """Decides, before each aggregation, whether the validated models are retained and how training continues."""

    scenario: Scenario
    progress: Progress
    trace: TraceWriter

    def __post_init__(self) -> None:
        # Restoring the shared layers alone would mismatch the layers that stay on the subnodes.
        self._can_restore = not build_method(self.scenario).kept_layers(self.scenario)
        task = tasks[self.scenario.data.task]
        is_classifier = task.labels or task.multilabel
        self._weight_decays = CLASSIFIER_WEIGHT_DECAYS if is_classifier else WEIGHT_DECAYS
        self._backtrack_increase = MIN_CLASSIFIER_BACKTRACK_INCREASE if is_classifier else MIN_BACKTRACK_INCREASE

    def decide_round(self, members: Sequence[Member], accepted_ids: Collection[str]) -> TuningDecision:
        """Compare the latest validation of `members` with the best. Those in `accepted_ids` have just reported it."""
        scenario, progress = self.scenario, self.progress
        if not is_validation_tracked(scenario) or progress.round > scenario.rounds:  # as in a life cycle
            return TuningDecision(progress.tuning)
        decision = TuningDecision(replace(progress.tuning))
        if is_global_round(scenario, progress.round):
            decision = self._review_scores(decision.state, members, accepted_ids)
        if decision.best_models != pb.BEST_MODELS_ACTION_RESTORE:
            factor = progress.tuning.rate_factor * progress.tuning.step_factor
            decision.state.step_size_sum += factor * _compute_cosine_factor(progress.finished_rounds, scenario.rounds)
        return decision if scenario.training.auto_tune else TuningDecision(decision.state)

    def commit_decision(self, decision: TuningDecision) -> None:
        """Apply and trace `decision`, once its round has been aggregated."""
        self.progress.tuning = state = decision.state
        if decision.reason:
            restored_round = state.best_round if decision.best_models == pb.BEST_MODELS_ACTION_RESTORE else None
            fields: dict[str, Any] = get_tuned_training(self.scenario, state) | {"restored_round": restored_round}
            self.trace.record_event("Tuning", "", CENTRAL_NODE_NAME, reason=decision.reason, **fields)

    def _review_scores(
        self, state: TuningState, members: Sequence[Member], accepted_ids: Collection[str]
    ) -> TuningDecision:
        scenario, version = self.scenario, self.progress.finished_rounds
        scores = collect_scores(members, accepted_ids, state.best_scores, tasks[scenario.data.task])
        if not scores:
            return TuningDecision(state)
        change = self._compare_scores(scores, state.best_scores) if have_same_rows(scores, state.best_scores) else None
        if (change and change.error < -MIN_PLATEAU_GAIN) or (change is None and state.best_scores):
            state.improved_round = version
        state.plateau_round_count = version - state.improved_round
        if change is None or change.error <= 0:
            if state.best_scores or not state.restoration_count:
                state.best_round = version
            state.best_scores, state.best_step_size_sum, state.worse_round_count = scores, state.step_size_sum, 0
            return TuningDecision(state, pb.BEST_MODELS_ACTION_RETAIN, self._lengthen_rounds(state, members, scores))
        plateau_rounds = scenario.stopping.plateau_rounds or math.inf
        is_last = self.progress.round + scenario.federation.cell_rounds > scenario.rounds
        is_worse = scenario.training.auto_tune and change.is_clearly_worse
        if is_worse and (is_last or state.plateau_round_count >= plateau_rounds):
            return self._restore_best_models(state, "the last models are worse than the best")
        is_far_worse = is_worse and min(change.error, change.loss) > self._backtrack_increase
        state.worse_round_count = (state.worse_round_count + 1) * is_far_worse
        if state.worse_round_count >= BACKTRACK_ROUNDS:
            self._restrain_training(state)
            return self._restore_best_models(state, f"the validation error is {change.error:.0%} above the best")
        return TuningDecision(state, reason=self._lengthen_rounds(state, members, scores))

    def _compare_scores(self, scores: dict[str, list[Any]], reference: dict[str, list[Any]]) -> ScoreChange:
        is_robust = self.scenario.federation.aggregator != "mean"
        return compare_scores(scores, reference, tasks[self.scenario.data.task], is_robust)

    def _lengthen_rounds(self, state: TuningState, members: Sequence[Member], scores: dict[str, list[Any]]) -> str:
        """Raise `state.step_factor` if the last period improved `scores`, and return the reason, or else ""."""
        training, version = self.scenario.training, self.progress.finished_rounds
        if not training.auto_tune or version - state.period_round < LENGTHENING_PERIOD:
            return ""
        previous_scores, state.period_scores, state.period_round = state.period_scores, scores, version
        max_steps = MAX_EPOCHS_PER_ROUND * statistics.fmean(member.training_rows for member in members)
        max_factor = min(MAX_STEP_FACTOR, max_steps / training.batch_size / training.iterations)
        if training.epochs or state.step_factor + 1 > max_factor or not scores.keys() & previous_scores.keys():
            return ""
        change = self._compare_scores(scores, previous_scores)
        if max(change.error, change.loss) > 0 or (gain := -min(change.error, change.loss)) < MIN_LENGTHENING_GAIN:
            return ""
        state.step_factor += 1
        return f"validation improved by {gain:.0%} in {LENGTHENING_PERIOD} rounds"

    def _restrain_training(self, state: TuningState) -> None:
        """Halve the rate, against noise. If the previous halving found no better model, also regularize."""
        if state.backtracked_round and state.improved_round <= state.backtracked_round:
            decays = self._weight_decays
            state.weight_decay = next((decay for decay in decays if decay > state.weight_decay), decays[-1])
            state.step_factor = 1
        state.rate_factor = max(state.rate_factor / 2, MIN_RATE_FACTOR)
        state.backtracked_round, state.worse_round_count, state.period_scores = self.progress.round, 0, {}

    def _restore_best_models(self, state: TuningState, reason: str) -> TuningDecision:
        if not self._can_restore:
            return TuningDecision(state, reason=reason * (state.backtracked_round == self.progress.round))
        # The restored models are scored anew, in case the rows have changed without notice.
        state.best_scores, state.step_size_sum = {}, state.best_step_size_sum
        state.restoration_count += 1
        return TuningDecision(state, pb.BEST_MODELS_ACTION_RESTORE, reason)
