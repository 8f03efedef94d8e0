"""A study's results as rows, CSV files and text."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cellfed.api.results import Row
from cellfed.cli.display import align_columns, find_small_test_sets, format_number
from cellfed.studies.differences import CONFIDENCE_LEVEL
from cellfed.studies.privacy_cost import describe_privacy_cost
from cellfed.studies.progress import PROGRESS_FILE
from cellfed.studies.run_metrics import collect_results, compute_run_metrics
from cellfed.studies.run_warnings import collect_warnings, describe_warnings
from cellfed.studies.trials import Outcome
from cellfed_core.errors import escape_unprintable
from cellfed_core.models.trivial_baselines import TRIVIAL_BASELINES
from cellfed_core.storage.run_directory import write_atomically
from cellfed_core.storage.spreadsheet import escape_csv_cell

HEADINGS = {
    "learning_rate": "rate",
    "global_mean": "global",
    "weighted_mean": "weighted",
    "uplink_bytes": "up MB",
    "downlink_bytes": "down MB",
    "emulated_s": "time s",
    "time_to_target_s": "to target s",
    "mean_age_s": "age s",
    "jain_index": "Jain",
    "airtime_s": "airtime s",
    "energy_j": "energy J",
    "lost_rounds": "lost rounds",
    "rejected_uploads": "rejected",
}


@dataclass(frozen=True)
class Findings:
    """The results of `compare` or `sweep`. `str()` formats them as a table."""

    path: Path
    table: list[Row]
    """One row per configuration, with means over its seeds."""
    outcomes: list[Outcome]
    """Every run that the table aggregates, with its `result` or its `error`."""
    printed_columns: Sequence[str]
    """The columns of the printed table."""
    tuning: Sequence[Outcome] = ()
    """The runs that were used for hyperparameter tuning."""
    references: Sequence[Row] = ()
    """A row for each reference line, such as kNN."""

    @property
    def runs(self) -> list[Row]:
        return [self._build_run_row(outcome) for outcome in self.outcomes]

    @property
    def is_complete(self) -> bool:
        return not any(row["failed"] for row in self.table)

    def write(self) -> None:
        """Write the CSV tables to `path`, and delete those that have no rows and the progress log."""
        tuning = [self._build_run_row(outcome) for outcome in self.tuning]
        files = {"table": self.table, "runs": self.runs, "tuning": tuning, "references": self.references}
        for name, rows in files.items():
            if rows:
                write_atomically(self.path / f"{name}.csv", _format_csv(rows).encode())
            else:
                (self.path / f"{name}.csv").unlink(missing_ok=True)
        (self.path / PROGRESS_FILE).unlink(missing_ok=True)

    def __str__(self) -> str:
        metrics = dict.fromkeys(row["metric"] for row in self.table if "metric" in row)
        columns = [*self.printed_columns, *["metric"] * (len(metrics) > 1), *["failed"] * (not self.is_complete)]
        columns += [key for key in ("lost_rounds", "rejected_uploads") if any(row.get(key) for row in self.table)]
        notes = []
        if any(find_small_test_sets(result.summary) for result in collect_results(self.outcomes)):
            columns.insert(columns.index("worst") + 1, "weighted_mean")
            notes.append("Some subnodes have only one or two test rows; `weighted` is the mean weighted by test rows.")
        headings = HEADINGS | {"mean": next(iter(metrics))} if len(metrics) == 1 else HEADINGS
        lines = [[escape_unprintable(headings.get(column, column)) for column in columns]]
        lines += [[_format_cell(column, row.get(column)) for column in columns] for row in self.table]
        lines += [
            [row["reference"], *(_format_cell(key, row.get(key, "")) for key in columns[1:])] for row in self.references
        ]
        baseline_values = ((key, row.get(f"other_{key}")) for key in TRIVIAL_BASELINES for row in self.table)
        scores = dict.fromkeys(
            f"{TRIVIAL_BASELINES[key]} gives {format_number(value)}"
            for key, value in baseline_values
            if value is not None
        )
        # If the rows use different data, their trivial baselines differ too and appear only in table.csv.
        if self.table and "versus" in self.table[0] and self._has_differing_subnode_sets():
            notes.append("The means cover different subnodes (`left_out`); the differences cover those in common.")
        notes += [f"For comparison, {score}." for score in scores if len(scores) == 1]
        notes += [
            escape_unprintable(f"{self._format_row_name(row)} was still improving at the end of its grid for {key}.")
            for row in self.table
            for key in row.get("at_edge", ())
        ]
        differences = [
            *self._format_differences("", "the best other"),
            *self._format_differences("reference_", "the best baseline without a network"),
        ]
        notes += describe_privacy_cost(self.outcomes, self.tuning)
        notes += self._describe_unbeaten_references()
        return "\n".join([*align_columns(lines), *notes, *describe_warnings(self.outcomes), *differences])

    def _describe_unbeaten_references(self) -> list[str]:
        means = [row["mean"] for row in self.table if row.get("mean") is not None]
        results = collect_results(self.outcomes)
        sign = -1 if results and results[0].summary["metric"]["higher_is_better"] else 1
        unbeaten = (row for row in self.references if means and all(sign * row["mean"] < sign * mean for mean in means))
        return [f"No method beats {row['reference']}." for row in unbeaten]

    def _has_differing_subnode_sets(self) -> bool:
        exclusions = {(run.scenario.seed, *run.summary["metric"]["left_out"]) for run in collect_results(self.outcomes)}
        return len(exclusions) > len({seed for seed, *_ in exclusions})

    def _format_differences(self, prefix: str, competitor: str) -> list[str]:
        lines, columns = [], ("versus", "difference", "difference_low", "difference_high")
        for row in (row for row in self.table if f"{prefix}versus" in row):
            versus, difference, low, high = (row[prefix + column] for column in columns)
            interval = "" if low is None else f"[{low:+.3g}, {high:+.3g}]"
            lines.append(
                [escape_unprintable(f"{self._format_row_name(row)} - {versus}"), f"{difference:+.3g}", interval]
            )
        title = f"Differences from {competitor}, paired by seed, with {CONFIDENCE_LEVEL:.0%} intervals:"
        return ["", title, *align_columns(lines)] if lines else []

    def _format_row_name(self, row: Row) -> str:
        return " under ".join(
            row[key] for key in ("method", "policy", "timing", "access") if key in self.printed_columns
        )

    def _build_run_row(self, outcome: Outcome) -> Row:
        trial, result = outcome.trial, outcome.result
        metrics = {**compute_run_metrics(result), "warnings": " | ".join(collect_warnings([outcome]))} if result else {}
        directory = Path(result.path).relative_to(self.path).as_posix() if result else None
        return {**trial.labels, "seed": trial.scenario.seed, "folder": directory, "error": outcome.error, **metrics} | {
            **trial.labels  # a swept `rounds` column shows the grid value, as in the table
        }


def _format_csv(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_to_csv_value(row.get(column)) for column in columns] for row in rows)]
    text = io.StringIO()
    csv.writer(text).writerows(
        [escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in line] for line in lines
    )
    return text.getvalue()


def _to_csv_value(value: Any) -> Any:
    return json.dumps(value, default=str) if isinstance(value, bool | list | tuple | dict) else value


def _format_cell(column: str, value: Any) -> str:
    if column == "settings" and value != "":
        return escape_unprintable(
            " ".join(
                f"{key.rpartition('.')[2].removeprefix('server_')}={setting_value:g}"
                for key, setting_value in value.items()
            )
        )
    if value is None or isinstance(value, float):
        value = value / 1e6 if value and column in ("uplink_bytes", "downlink_bytes") else value
        return f"{value:.0f}" if value and 1e4 <= abs(value) < 1e9 else format_number(value)
    return escape_unprintable(str(_to_csv_value(value)))
