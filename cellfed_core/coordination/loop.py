"""The round loop, from the start or a checkpoint to the end of a run. Only this coroutine advances the rounds."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from cellfed_core.config import Scenario
from cellfed_core.coordination.coordinator import Coordinator, RoundAttempt
from cellfed_core.coordination.lifecycle import LifecycleController, RoundAction
from cellfed_core.coordination.reports.holdout import HoldoutEvaluation
from cellfed_core.coordination.reports.measurements import require_any_measurement
from cellfed_core.coordination.reports.writer import STATUS_INTERVAL_S, ReportWriter
from cellfed_core.coordination.stopping import STOPPED_BY_OPERATOR, get_stop_reason, has_finished_last_round
from cellfed_core.coordination.versions import VersionPublisher
from cellfed_core.errors import BatteriesDepletedError, CellfedError
from cellfed_core.storage.snapshots import FLUSH_INTERVAL_S
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter

MAX_REJECTED_ROUNDS = 3
# Consecutive rounds lost on the radio after which the run fails.
MAX_LOST_ROUNDS = 100
# Bounds the repeats of one round for any other cause, such as subnodes that disconnect in every attempt.
MAX_REPEATED_ROUNDS = 200
# Lower than MAX_LOST_ROUNDS: a sum averages over fading, so only a new selection or position can improve it.
MAX_LOST_SUMS = 20
PACKET_LOSS_HINT = "raise radio.retransmissions or the transmit power, or lower radio.waterfall_db"
REPEAT_PAUSE_S = 0.1


class _OperatorStopError(Exception):
    """The operator stopped the run while it waited for subnodes."""


@dataclass
class RoundLoop:
    """Runs rounds until a stopping criterion is met, checkpointing after each."""

    scenario: Scenario
    coordinator: Coordinator
    reports: ReportWriter
    save_checkpoint: Callable[[bool], None]
    stop_event: asyncio.Event
    trace: TraceWriter
    holdout: HoldoutEvaluation
    versions: VersionPublisher

    def __post_init__(self) -> None:
        self.cells, self.radio, self.progress = self.coordinator.cells, self.reports.radio, self.coordinator.progress
        self._flushed_at = time.monotonic()
        self._wall_origin = 0.0
        self._is_waiting = False
        self._loss_reason = f"the radio lost the uploads; {PACKET_LOSS_HINT}"

    async def run(self, is_live: bool) -> None:
        """Run all remaining rounds and finalize. If `is_live`, each round lasts at least `min_round_s`."""
        progress, min_round_s = self.progress, self.scenario.federation.min_round_s
        clock = asyncio.get_running_loop().time
        idle_interval_s = 0.0 if self.scenario.data.replay_by else self.scenario.lifecycle.interval_s
        self._lifecycle = LifecycleController(self.scenario, self.coordinator, self.trace, is_live)
        if await self.cells.start_federation(self._report_waiting):
            self._flush_and_checkpoint(durable=False)
        self.radio.set_clock(progress.emulated_s)
        await self.versions.start()
        self._wall_origin = time.perf_counter() - progress.wall_s
        with suppress(_OperatorStopError):
            while not self._is_finished():
                started_at, has_trained = clock(), await self._run_round()
                next_round_at = started_at + max(min_round_s, 0 if has_trained else idle_interval_s)
                if is_live and next_round_at > started_at and not progress.stopped_by:
                    self.reports.write_status()
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(next_round_at):
                            await self.stop_event.wait()
        await self.cells.end_rounds()
        with suppress(_OperatorStopError):
            await self._await_quorum(1)
        self._is_waiting, progress.stopped_by = False, progress.stopped_by or STOPPED_BY_OPERATOR
        await self._lifecycle.restore_rows()
        await self.cells.close()
        require_any_measurement(self.coordinator.registry.list_active_members(), self.cells.measurement_failures)
        rounds_ended_s = round(progress.emulated_s, 6)
        self._record_elapsed_time()
        await self.holdout.measure_final_model()
        self.trace.record_event(
            "Finished", "", CENTRAL_NODE_NAME, reason=progress.stopped_by, rounds_ended_s=rounds_ended_s
        )
        self.trace.flush()
        self.versions.publish_final_version()
        self.reports.write_final_reports()

    def _is_finished(self) -> bool:
        """Return True if the run has stopped. `rounds` may have been lowered on resume."""
        progress, is_complete = self.progress, has_finished_last_round(self.scenario, self.progress.finished_rounds)
        if not progress.stopped_by and (is_complete or self.stop_event.is_set()):
            progress.stopped_by = "rounds" if is_complete else STOPPED_BY_OPERATOR
            self._flush_and_checkpoint(durable=False)
        return bool(progress.stopped_by)

    async def _run_round(self) -> bool:
        """Run or attempt the next round, and return True if any subnode trained."""
        progress, durable = self.progress, time.monotonic() - self._flushed_at > FLUSH_INTERVAL_S
        if self._lifecycle.is_budget_spent and not self.scenario.is_continuous:
            progress.stopped_by = "budget"
            return False
        self.trace.round = progress.round
        await self.cells.open_round()
        if self._lifecycle.is_check_due:
            await self._await_quorum(1)
            if (action := await self._lifecycle.choose_action()) is not RoundAction.TRAIN:
                await self._idle(action, durable)
                return False
        try:
            attempt = await self._run_until_finished(durable)
        except BatteriesDepletedError:
            progress.stopped_by, self.trace.round = "battery", progress.finished_rounds
            return False
        members = self.coordinator.registry.list_active_members()
        require_any_measurement(members, self.cells.measurement_failures)
        if attempt.result.round_lost:
            self._record_lost_round(attempt)
        else:
            progress.consecutive_unaggregated_rounds = 0
        progress.finished_rounds += 1
        self._lifecycle.finish_round()
        progress.planned_s += attempt.length_s
        self._record_elapsed_time()
        progress.stopped_by = get_stop_reason(self.scenario, members, attempt.result, progress)
        if progress.stopped_by and progress.unaggregated_rounds == progress.finished_rounds:
            raise CellfedError(f"every round was lost ({progress.finished_rounds} in all): {self._loss_reason}")
        self.reports.record_round(attempt.selected_count)
        await self.holdout.measure_round()
        await self.versions.synchronize()
        self._flush_and_checkpoint(durable)
        return True

    async def _idle(self, action: RoundAction, durable: bool) -> None:
        """Carry out an `action` in which no subnode trains."""
        progress = self.progress
        self.reports.set_state("idle")
        if action is RoundAction.IDLE:
            self._lifecycle.record_idle_members([])
            await self.coordinator.run_idle_round(durable)
            progress.finished_rounds, progress.idle_rounds = progress.finished_rounds + 1, progress.idle_rounds + 1
            self._record_elapsed_time()
            self.reports.record_round(0)
            await self.versions.synchronize()
            self._flush_and_checkpoint(durable)
        else:
            await self.versions.synchronize()
            self.reports.expire_history(self.trace)

    def _record_lost_round(self, attempt: RoundAttempt) -> None:
        """Count a round that ended without aggregation. Raise after too many consecutive ones."""
        progress = self.progress
        self._loss_reason = attempt.sum_loss_reason or f"the radio lost the uploads; {PACKET_LOSS_HINT}"
        if attempt.rejected:
            self._loss_reason += "; the upload of {} was rejected: {}".format(*min(attempt.rejected.items()))
        reason = attempt.sum_loss_reason or f"fewer than {self.scenario.federation.quorum} good uploads arrived"
        self.trace.record_event("RoundLost", "S23", CENTRAL_NODE_NAME, reason=reason)
        progress.unaggregated_rounds += 1
        progress.consecutive_unaggregated_rounds += 1
        loss_count = progress.consecutive_unaggregated_rounds
        if loss_count >= (MAX_LOST_SUMS if attempt.sum_loss_reason else MAX_LOST_ROUNDS):
            raise CellfedError(f"{loss_count} consecutive rounds were lost: {self._loss_reason}")

    async def _run_until_finished(self, durable: bool) -> RoundAttempt:
        """Repeat the round until it is aggregated or lost on the radio.

        A repeat excludes the subnodes whose uploads were rejected, so that others get their blocks.
        """
        progress, quorum, round = self.progress, self.scenario.federation.quorum, self.progress.round
        rejected, failure_count, initial_lost_rounds = dict[str, str](), 0, progress.lost_rounds
        causes = [self._loss_reason] * progress.consecutive_unaggregated_rounds
        while True:
            await self._await_quorum(quorum)
            self.reports.set_state("training")
            if retraining_ids := self._lifecycle.list_retraining_ids():
                self._lifecycle.record_idle_members(retraining_ids)
            try:
                outcome = await self.coordinator.run_round(rejected, durable, retraining_ids)
            except BatteriesDepletedError:
                if progress.finished_rounds > progress.unaggregated_rounds:
                    raise
                raise CellfedError(_format_battery_error(causes)) from None
            progress.rejected_uploads += len(outcome.rejected)
            if outcome.result.aggregated or outcome.result.round_lost:
                return outcome
            rejected |= outcome.rejected
            errors = outcome.rejected or {
                subnode_id: f"{timeout_reason} (federation.deadline_s)"
                for subnode_id, timeout_reason in outcome.timed_out.items()
            }
            if (failure_count := failure_count + bool(errors)) == MAX_REJECTED_ROUNDS:
                raise CellfedError(_format_rejection_error(self.scenario, round, *min(errors.items())))
            reason = outcome.sum_loss_reason or f"fewer than {quorum} good uploads"
            self.trace.record_event("Waiting", "", CENTRAL_NODE_NAME, reason=f"round {round} is repeated: {reason}")
            causes.append(": ".join(min(errors.items())) if errors else reason)
            if outcome.sum_loss_reason:
                progress.lost_rounds += 1
                progress.planned_s += outcome.length_s
                if progress.lost_rounds - initial_lost_rounds == MAX_LOST_SUMS:
                    raise CellfedError(f"round {round} failed {MAX_LOST_SUMS} times: {reason}")
                continue
            if (attempt_count := len(causes) - progress.consecutive_unaggregated_rounds) >= MAX_REPEATED_ROUNDS:
                raise CellfedError(f"round {round} failed {attempt_count} times: {causes[-1]}")
            await asyncio.sleep(REPEAT_PAUSE_S)

    async def _await_quorum(self, quorum: int) -> None:
        if not await self.cells.await_quorum(quorum, self._report_waiting):
            raise _OperatorStopError
        self._is_waiting = False

    def _report_waiting(self, description: str) -> None:
        if not self._is_waiting:
            self.trace.record_event("Waiting", "", CENTRAL_NODE_NAME, reason=description)
        self._is_waiting = True
        self.reports.set_state("waiting", description)
        asyncio.get_running_loop().call_later(1.1 * STATUS_INTERVAL_S, self._show_if_still_waiting)

    def _show_if_still_waiting(self) -> None:
        if self._is_waiting:
            self.reports.refresh_status()

    def _record_elapsed_time(self) -> None:
        self.progress.wall_s = time.perf_counter() - self._wall_origin
        self.progress.emulated_s = self.radio.get_time_s()

    def _flush_and_checkpoint(self, durable: bool) -> None:
        self.trace.flush()  # Flush first, so that the trace contains every checkpointed round.
        self.save_checkpoint(durable)
        self.reports.expire_history(self.trace)
        if durable:
            self._flushed_at = time.monotonic()


def _format_battery_error(causes: Sequence[str]) -> str:
    """`causes` has the reason for each failed attempt at the first aggregation."""
    if not causes:
        return "radio.battery_j does not last enough subnodes for even one round"
    attempt_text = "1 failed attempt" if len(causes) == 1 else f"{len(causes)} failed attempts"
    return f"{attempt_text} at the first aggregation drained the batteries (radio.battery_j): {causes[-1]}"


def _format_rejection_error(scenario: Scenario, round: int, subnode: str, reason: str) -> str:
    remedy = "if training diverges, lower training.learning_rate"
    if scenario.data.scaling == "none":
        remedy = 'training diverges on unscaled rows, so set data.scaling = "pooled" or lower training.learning_rate'
    hint = f"; {remedy}" * ("non-finite" in reason or "oversized" in reason)
    return f"round {round} had too few good uploads {MAX_REJECTED_ROUNDS} times; {subnode}: {reason}{hint}"
