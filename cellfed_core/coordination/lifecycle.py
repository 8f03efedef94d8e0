"""Decides at each round boundary whether the federation trains, retrains, idles or ends."""

import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from cellfed_core.config import Scenario
from cellfed_core.coordination.coordinator import Coordinator
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import TraceWriter

# A simulation without `lifecycle.last_round` ends after this many rounds without training or scripted events.
SETTLING_ROUNDS = 20


class RoundAction(Enum):
    """What the next round does."""

    TRAIN = auto()
    IDLE = auto()
    WAIT = auto()
    """Nothing has changed, so the check is repeated later, in the same round."""
    END = auto()


@dataclass
class LifecycleController:
    """Has the subnodes check their new rows, and schedules retrainings. All of its state is in the `Progress`."""

    scenario: Scenario
    coordinator: Coordinator
    trace: TraceWriter
    is_live: bool

    def __post_init__(self) -> None:
        self._progress, self._registry = self.coordinator.progress, self.coordinator.registry
        self._has_later_periods = True
        self._last_event_round = max((event.round + event.over_rounds for event in self.scenario.events), default=0)

    @property
    def is_check_due(self) -> bool:
        members = self._registry.list_active_members()
        return self.scenario.is_continuous or any(member.has_new_rows for member in members)

    @property
    def is_budget_spent(self) -> bool:
        budget = self.coordinator.decoder.budget
        return budget is not None and budget.is_exhausted

    async def choose_action(self) -> RoundAction:
        """Check the subnodes' new rows, and return the action of the round that is beginning."""
        progress, scenario = self._progress, self.scenario
        if not self._is_training():
            progress.retraining_ids, progress.retraining_rounds_left = [], 0
        if not scenario.data.replay_by:
            progress.period = progress.finished_rounds
        elif not self._is_training():
            progress.period += 1
        outcomes = await self._check_subnodes()
        self._record_outcomes(outcomes)
        has_new_rows = any(outcome.report.new_rows for outcome in outcomes.values())
        if scenario.data.replay_by and not (self._is_training() or has_new_rows or self._has_later_periods):
            progress.period, progress.stopped_by = progress.period - 1, "replay"
            return RoundAction.END
        if causes := self._find_retraining_causes(outcomes):
            self._start_retraining(causes, any(outcome.drift.obsoletes_rows for outcome in outcomes.values()))
        if self._is_training():
            progress.last_training_round = progress.round
            return RoundAction.TRAIN
        return self._choose_idle_action(has_new_rows)

    async def restore_rows(self) -> None:
        """Before the final measurements, have any restarted subnode load the rows of the current period."""
        if self.scenario.is_continuous:
            await self._check_subnodes()

    def list_retraining_ids(self) -> list[str]:
        """Return the ids of the subnodes that train in this round, or [] for all.

        A subnode retrains alone only if its updates leave the other subnodes' models unchanged.
        """
        members, scenario = self._registry.list_active_members(), self.scenario
        ids = set(self._progress.retraining_ids)
        if not ids or scenario.sum_only_setting or scenario.model.individualized_layers:
            return []
        changes_global_model = any(member.type == "global" for member in members if member.id in ids)
        return [
            member.id for member in members if member.id in ids or (changes_global_model and member.type == "global")
        ]

    def record_idle_members(self, training_ids: Collection[str]) -> None:
        """Trace the members outside `training_ids` as idle or, if it is empty, the whole federation."""
        members = self._registry.list_active_members() if training_ids else []
        idle_ids, reason = sorted({member.id for member in members}.difference(training_ids)), "it needs no retraining"
        if not training_ids:
            reason = "no subnode needs retraining" if self.scenario.lifecycle.enabled else "lifecycle.enabled is false"
            reason = "the budget of privacy.epsilon is spent" if self.is_budget_spent else reason
        if idle_ids or not training_ids:
            self.trace.record_event("Idle", "", self.coordinator.method.manager.name, idle_ids, reason=reason)

    def finish_round(self) -> None:
        """Count the round that has just trained towards the retraining in progress."""
        self._progress.retraining_rounds_left = max(self._progress.retraining_rounds_left - 1, 0)

    def _is_training(self) -> bool:
        """A retraining also continues until the cells' models have been combined."""
        progress = self._progress
        is_combined = progress.finished_rounds % self.scenario.federation.cell_rounds == 0
        is_scheduled = progress.finished_rounds < self.scenario.rounds or progress.retraining_rounds_left > 0
        is_continued = not is_combined and progress.last_training_round == progress.finished_rounds
        return (is_scheduled or is_continued) and not self.is_budget_spent

    async def _check_subnodes(self) -> dict[str, pb.MonitoringOutcome]:
        is_idle = self.scenario.is_continuous and not self._is_training()
        reports = await self.coordinator.cells.run_step(
            pb.CELL_STEP_MONITOR, period=self._progress.period, is_idle=is_idle
        )
        outcomes = dict(sorted(item for report in reports.values() for item in report.body.monitoring.items()))
        self._has_later_periods = not outcomes or any(outcome.report.has_later_periods for outcome in outcomes.values())
        return outcomes

    def _record_outcomes(self, outcomes: Mapping[str, pb.MonitoringOutcome]) -> None:
        progress = self._progress
        progress.drift_checks += sum(outcome.report.is_checked for outcome in outcomes.values())
        progress.drift_reports += sum(outcome.HasField("drift") for outcome in outcomes.values())
        if metrics := [outcome.new_rows_metric for outcome in outcomes.values() if outcome.HasField("new_rows_metric")]:
            mean = statistics.fmean(metrics)
            progress.prequential_sum += mean
            progress.prequential_count += 1
            self.trace.record_event(
                "PrequentialScore", "", self.coordinator.method.manager.name, period=progress.period, mean=mean
            )

    def _find_retraining_causes(self, outcomes: Mapping[str, pb.MonitoringOutcome]) -> dict[str, str]:
        """Return the cause by subnode id. Under `privacy.epsilon`, it must not depend on any subnode's rows."""
        scenario, progress, is_training = self.scenario, self._progress, self._is_training()
        if not scenario.lifecycle.enabled or self.is_budget_spent:
            return {}
        if scenario.privacy.epsilon:
            interval = 0 if scenario.data.replay_by else scenario.lifecycle.private_interval_rounds
            is_due = not is_training and progress.finished_rounds >= progress.last_training_round + interval
            return dict.fromkeys(outcomes, "schedule") if is_due else {}
        causes = {subnode: "growth" for subnode, outcome in outcomes.items() if outcome.report.has_grown}
        causes = {} if is_training else causes
        for event in () if scenario.streams_generated_rows else scenario.events:
            if event.action == "move" and event.round == progress.round:
                causes |= dict.fromkeys(filter(event.affects_subnode, outcomes), "move")
        return causes | {
            subnode: "drift"
            for subnode, outcome in outcomes.items()
            if outcome.HasField("drift") and not outcome.drift.from_inputs
        }

    def _start_retraining(self, causes: Mapping[str, str], has_obsolete_rows: bool) -> None:
        """A subnode whose rows are obsolete learns a new task, which takes as long as the initial training."""
        progress, round_count = self._progress, self.scenario.lifecycle.retraining_rounds
        round_count = max(round_count, self.scenario.rounds * has_obsolete_rows, progress.retraining_rounds_left)
        progress.retraining_count += not progress.retraining_rounds_left
        progress.retraining_ids = sorted({*progress.retraining_ids, *causes})
        progress.retraining_rounds_left = round_count
        source = self.coordinator.method.manager.name
        self.trace.record_event("Retraining", "", source, sorted(causes), causes=dict(causes), rounds=round_count)

    def _choose_idle_action(self, has_new_rows: bool) -> RoundAction:
        scenario, progress = self.scenario, self._progress
        is_schedule_pending = bool(scenario.privacy.epsilon) and not self.is_budget_spent
        if scenario.data.replay_by or scenario.lifecycle.last_round or is_schedule_pending:
            return RoundAction.IDLE
        if self.is_live:
            return RoundAction.IDLE if has_new_rows or progress.round < self._last_event_round else RoundAction.WAIT
        settling_rounds = SETTLING_ROUNDS if scenario.streams_generated_rows else 0
        if progress.finished_rounds < max(progress.last_training_round, self._last_event_round) + settling_rounds:
            return RoundAction.IDLE
        progress.stopped_by = "idle"
        return RoundAction.END
