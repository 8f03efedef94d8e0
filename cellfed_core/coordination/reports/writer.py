"""Writes a run's reports: rounds.csv, measurements.jsonl, status.json and summary.json."""

import math
import statistics
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import orjson

from cellfed_core.config import Scenario
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.reports.measurements import MeasurementBuffer
from cellfed_core.coordination.reports.models import GlobalModelStatus
from cellfed_core.coordination.reports.previous_models import PreviousModels
from cellfed_core.coordination.reports.retention import MAX_TRACE_BYTES, trim_reports, trim_trace
from cellfed_core.coordination.tuning import summarize_tuning
from cellfed_core.methods.logged_metrics import MAX_LOGGED_METRICS
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb
from cellfed_core.radio.emulator import RadioEmulator, TrafficCounters
from cellfed_core.storage.migrations.reports import upgrade_round_rows
from cellfed_core.storage.round_columns import ROUND_COLUMNS
from cellfed_core.storage.run_directory import RunDirectory, read_complete_lines, write_atomically, write_document
from cellfed_core.tracing.writer import TraceWriter

STATUS_INTERVAL_S = 0.25
# The status lists every member, so its write interval grows in proportion above this member count.
MEMBERS_PER_STATUS_INTERVAL = 2000
Observer = Callable[[dict[str, Any]], None]


class Membership(Protocol):
    """The part of the member registry that the coordinator and the reports read."""

    @property
    def members(self) -> Mapping[str, Member]: ...

    @property
    def active(self) -> Container[str]: ...

    def list_active_members(self) -> list[Member]: ...

    def compute_active_census(self) -> pb.Census: ...


class ReportWriter:
    """Writes the report files in a run directory as the rounds finish."""

    def __init__(
        self,
        scenario: Scenario,
        directory: RunDirectory,
        registry: Membership,
        radio: RadioEmulator,
        progress: Progress,
        observer: Observer,
        get_extra_entries: Callable[[], dict[str, Any]],
        get_untrained_reason: Callable[[bool], str],
    ) -> None:
        """Truncate the reports in `directory` to the rounds in `progress`, since later rounds will be replayed.

        Args:
            observer: Receives each status that is written.
            get_extra_entries: Returns additional entries for the status and the summary.
            get_untrained_reason: Takes whether any subnode was individualized, and returns `global_untrained`.
        """
        self._scenario = scenario
        self._directory = directory
        self._observer = observer
        self._get_extra_entries = get_extra_entries
        self.registry, self.radio, self.progress, self._task = registry, radio, progress, tasks[scenario.data.task]
        self._get_untrained_reason = get_untrained_reason
        self.global_status = GlobalModelStatus()
        self.measurements = MeasurementBuffer(self._task.metric)
        scripted_subnodes = {event.subnode for event in scenario.events}
        self.previous_models = PreviousModels(directory, registry.members, registry.active, scripted_subnodes)
        self._written_at, self._expired_at_round = -math.inf, scenario.lifecycle.history_rounds
        self._state, self._waiting_for = "starting", ""
        self._last_measured: dict[str, Any] | None = None
        lines = read_complete_lines(directory.rounds)
        self._columns = list(dict.fromkeys([*ROUND_COLUMNS, *(lines[0].decode().split(",") if lines[1:] else ())]))
        _write_lines(directory.rounds, upgrade_round_rows(lines, self._columns))
        trim_reports(directory, lambda round: round < progress.finished_rounds)

    def record_round(self, selected_count: int) -> None:
        """Write the previous round's row, whose measurements have now arrived, and open a row for the finished round.

        `selected_count` is the number of subnodes that were selected in the finished round.
        """
        progress = self.progress
        self._write_open_row(measured_in_round=progress.finished_rounds)
        members = self.registry.list_active_members()
        progress.open_row = {
            **({"logged": progress.logged_metrics} if progress.logged_metrics else {}),
            "round": progress.finished_rounds,
            "wall_s": progress.wall_s,
            "emulated_s": progress.emulated_s,
            "selected": selected_count,
            "mean_age_s": _compute_mean([member.age_s for member in members]),
            "individualized": [member.type for member in members].count("individualized"),
            **self._collect_counters(),
        }

    def expire_history(self, trace: TraceWriter) -> None:
        """Under `lifecycle.enabled`, remove the old rounds from `trace` and the reports, once per `history_rounds`."""
        lifecycle, finished_rounds = self._scenario.lifecycle, self.progress.finished_rounds
        if not lifecycle.enabled:
            return
        is_due = finished_rounds % lifecycle.history_rounds == 0 and finished_rounds > self._expired_at_round
        if is_due or self._directory.trace.stat().st_size > MAX_TRACE_BYTES:
            self._expired_at_round, first_round = finished_rounds, finished_rounds - lifecycle.history_rounds + 1
            trace.rewrite_file(lambda path: trim_trace(path, first_round, MAX_TRACE_BYTES // 2))
            trim_reports(self._directory, lambda round: round >= first_round)

    def set_state(self, state: str, waiting_for: str = "") -> None:
        """Set the status entries `state` and `waiting_for`. A changed `state` is written immediately."""
        state_changed = state != self._state
        self._state, self._waiting_for = state, waiting_for
        self.write_status() if state_changed else self.refresh_status()

    def refresh_status(self) -> None:
        """Write status.json if the status interval has elapsed."""
        period_s = STATUS_INTERVAL_S * max(1, len(self.registry.members) / MEMBERS_PER_STATUS_INTERVAL)
        if time.monotonic() - self._written_at >= period_s:
            self.write_status()

    def write_status(self) -> None:
        """Write status.json and pass its contents to the observer."""
        status = self.build_status()
        write_document(self._directory.status, status)
        self._written_at = time.monotonic()
        self._observer(status)

    def build_status(self) -> dict[str, Any]:
        """Return the contents of status.json."""
        members = sorted(self.registry.members.items())
        return {
            "state": self._state,
            "waiting_for": self._waiting_for,
            "round": self.progress.finished_rounds,
            **self._build_common_entries(),
            "rounds": self._scenario.rounds,
            "metric": self._summarize_metric(),
            "last_measured": self._last_measured,
            "subnodes": {subnode_id: self._describe_member(member) for subnode_id, member in members},
        }

    def write_final_reports(self) -> None:
        """Write the last round's row, summary.json and the final status."""
        progress = self.progress
        fine_tuning_s = 0.0
        if progress.open_row:
            if any(member.is_fine_tuned for member in self.registry.list_active_members()):
                # The row reports the fine-tuned models' metric, so its times must include the fine-tuning.
                fine_tuning_s = progress.emulated_s - progress.open_row["emulated_s"]
                progress.open_row |= {"wall_s": progress.wall_s, "emulated_s": progress.emulated_s}
            progress.open_row |= {
                key: progress.open_row[key] + value for key, value in self._collect_counters().items()
            }
            active_members = self.registry.list_active_members()
            progress.open_row["individualized"] = sum(member.individualized for member in active_members)
        self.measurements.lacks_global_metric = False
        self._write_open_row(measured_in_round=None)
        if self.global_status.has_initial_weights:
            self._discard_global_metrics()
        progress.holdout_metrics = {}  # the launcher adds all holdout metrics to the summary
        measured = [member for member in self.registry.list_active_members() if self._task.metric in member.metrics]
        other_metric_names = sorted({name for member in measured for name in member.metrics} - {self._task.metric})
        test_row_count = sum(member.test_rows for member in measured)
        metric = self._summarize_metric() | self._summarize_global_metric()
        weighted_sum = sum(member.metrics[self._task.metric] * member.test_rows for member in measured)
        metric |= {
            "weighted_mean": weighted_sum / test_row_count if test_row_count else None,
            "validation_mean": self._compute_validation_mean(),
            "others": {
                name: _compute_mean([member.metrics[name] for member in measured if name in member.metrics])
                for name in other_metric_names
            },
            "left_out": sorted(self.registry.members.keys() - {member.id for member in measured}),
        }
        subnodes = {}
        for subnode_id, member in sorted(self.registry.members.items()):
            model_path = self._directory.get_model_path(subnode_id)
            subnodes[subnode_id] = self._describe_member(member) | {
                "global_metric": member.global_metric if member.id in self.registry.active else None,
                "metrics": member.metrics,
                **({"logged_metrics": member.logged_metrics} if member.logged_metrics else {}),
                "model": model_path.relative_to(self._directory.path).as_posix() if model_path.exists() else None,
            }
            if subnode_id not in self.registry.active:
                subnodes[subnode_id] |= self.previous_models.describe_absent(subnode_id)
        common_entries = self._build_common_entries()
        summary = {"rounds": progress.finished_rounds, "stopped_by": progress.stopped_by, **common_entries}
        summary["fine_tuning_s"] = fine_tuning_s
        if self._scenario.training.auto_tune:
            summary["tuning"] = summarize_tuning(self._scenario, progress)
        summary |= {"lost_rounds": progress.unaggregated_rounds, "rejected_uploads": progress.rejected_uploads}
        individualized_counts = (
            row.split(b",")[ROUND_COLUMNS.index("individualized")]
            for row in read_complete_lines(self._directory.rounds)[1:]
        )
        summary["global_untrained"] = (
            self._get_untrained_reason(any(map(int, individualized_counts))) or self.global_status.get_refusal_reason()
        )
        write_document(self._directory.summary, summary | {"metric": metric, "subnodes": subnodes})
        self.set_state("finished")

    def _discard_global_metrics(self) -> None:
        for member in self.registry.members.values():
            member.global_metric = None
        header, *rows = (line.split(b",") for line in read_complete_lines(self._directory.rounds))
        for row in rows:
            row[ROUND_COLUMNS.index("global_mean")] = b""
        _write_lines(self._directory.rounds, [b",".join(row) for row in (header, *rows)])

    def _write_open_row(self, measured_in_round: int | None) -> None:
        """Append the open row to the reports. `measured_in_round` is None for the measurements after the last round."""
        row = self.progress.open_row
        measured, lacks_global = self.measurements.pop_measurements()
        if row is None:
            return
        if self.progress.holdout_round == row["round"]:
            measured |= self._get_holdout_metrics()
        row = row | (self._summarize_metric() if measured else {}) | {"validation": self._compute_validation_mean()}
        if measured and not lacks_global:
            row |= self._summarize_global_metric()
        if measured:
            self._last_measured = {key: row[key] for key in ("round", "mean", "worst")}
        self._add_logged_columns(logged_metrics := row.get("logged", {}))
        cells = (row.get(column, logged_metrics.get(column)) for column in self._columns)
        line = ",".join(
            "" if cell is None else f"{cell:.9g}" if isinstance(cell, float) else str(cell) for cell in cells
        )
        with self._directory.rounds.open("ab") as file:
            file.write(f"{line}\n".encode())
        with self._directory.measurements.open("ab") as measurements_file:
            timing = {"measured_in_round": measured_in_round, "measured_by_s": self.progress.emulated_s}
            record = {"round": row["round"], **timing, "subnodes": dict(sorted(measured.items()))}
            measurements_file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))

    def _add_logged_columns(self, names: Iterable[str]) -> None:
        """Rewrite rounds.csv with a column for each of `names` that the method has logged for the first time."""
        new_names = [name for name in names if name not in self._columns]
        if new_names := new_names[: len(ROUND_COLUMNS) + MAX_LOGGED_METRICS - len(self._columns)]:
            self._columns += new_names
            path = self._directory.rounds
            _write_lines(path, upgrade_round_rows(read_complete_lines(path), self._columns))

    def _collect_counters(self) -> dict[str, float]:
        counters, progress = vars(self.radio.pop_counters()), self.progress
        progress.totals = {key: progress.totals.get(key, 0) + value for key, value in counters.items()}
        return counters

    def _build_common_entries(self) -> dict[str, Any]:
        scenario, progress = self._scenario, self.progress
        return {
            "method": scenario.federation.method,
            "policy": scenario.selection.policy,
            "wall_s": progress.wall_s,
            "emulated_s": progress.emulated_s,
            "totals": progress.totals or vars(TrafficCounters()),
            **({"lifecycle": self._summarize_lifecycle()} if scenario.is_continuous else {}),
            **self._get_extra_entries(),
        }

    def _summarize_lifecycle(self) -> dict[str, Any]:
        progress, period_count = self.progress, self.progress.prequential_count
        return {
            "prequential_mean": progress.prequential_sum / period_count if period_count else None,
            "scored_periods": period_count,
            "drift_checks": progress.drift_checks,
            "drift_reports": progress.drift_reports,
            "retrainings": progress.retraining_count,
            "idle_rounds": progress.idle_rounds,
            "retraining": progress.retraining_ids,
        }

    def _summarize_metric(self) -> dict[str, Any]:
        task = self._task
        members = self.registry.list_active_members()
        values = [member.metrics[task.metric] for member in members if task.metric in member.metrics]
        values += self._get_holdout_metrics().values()
        return {"name": task.metric, "higher_is_better": task.higher_is_better, **self._compute_mean_and_worst(values)}

    def _summarize_global_metric(self) -> dict[str, float | None]:
        """Return `global_mean` and `global_worst`; both are None unless every measured member has a global metric."""
        metric, members = self._task.metric, self.registry.list_active_members()
        reported = [member.global_metric for member in members if metric in member.metrics]
        values = [value for value in reported if value is not None]
        all_values = [*values, *self._get_holdout_metrics().values()] if len(values) == len(reported) else []
        aggregates = self._compute_mean_and_worst(all_values)
        return {f"global_{key}": value for key, value in aggregates.items()}

    def _get_holdout_metrics(self) -> dict[str, float]:
        return {name: math.nan if value is None else value for name, value in self.progress.holdout_metrics.items()}

    def _compute_mean_and_worst(self, values: Sequence[float]) -> dict[str, float | None]:
        mean, worst = _compute_mean(values), (min if self._task.higher_is_better else max)(values, default=None)
        return {"mean": mean, "worst": mean if mean is not None and math.isnan(mean) else worst}

    def _compute_validation_mean(self) -> float | None:
        is_attacker = self._scenario.attack.is_attacker
        members = [member for member in self.registry.list_active_members() if not is_attacker(member.id)]
        return _compute_mean([member.validation_metric for member in members if member.validation_metric is not None])

    def _describe_member(self, member: Member) -> dict[str, Any]:
        return {
            "type": member.type,
            "group": member.group,
            "metric": member.metrics.get(self._task.metric),
            "rounds_selected": member.rounds_selected,
            "last_counted_round": member.last_upload_round,
            "own_share": member.own_share if member.individualized else None,
            "training_rows": member.training_rows,
            "test_rows": member.test_rows,
            "present": member.id in self.registry.active,
            "cell": member.cell,
            **({"attacker": attack.is_attacker(member.id)} if (attack := self._scenario.attack).kind != "none" else {}),
        }


def _compute_mean(values: Sequence[float]) -> float | None:
    """Return the mean of `values`, exactly rounded so that it is independent of their order, or None if empty."""
    if not sum(map(abs, values)) < 1e300:
        return math.nan
    return statistics.fmean(values) if values else None


def _write_lines(path: Path, lines: Sequence[bytes]) -> None:
    write_atomically(path, b"".join(line + b"\n" for line in lines))
