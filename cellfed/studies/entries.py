"""Reads a study from its CSV tables or progress log: each row's name, its runs, and their learning curve over seeds."""

import csv
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cellfed.api.results import Result, Row
from cellfed.studies.progress import PROGRESS_FILE, read_trials
from cellfed.traces.reader import read_run_settings
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import RunDirectory

VALUE_ONLY_LABELS = ("method", "policy", "timing", "access", "federation.method", "selection.policy")
TUNED_COLUMN = "learning_rate"
"""The column that `compare` tunes per row, and that is therefore not part of the row's name."""


@dataclass(frozen=True)
class StudyEntry:
    """One row of a study's table, with its runs."""

    labels: Mapping[str, str]
    """The settings that distinguish this row from the study's other rows."""
    runs: Sequence[Result]
    errors: Sequence[str] = ()
    """The seed and error message of each failed run."""
    missing_seeds: Sequence[str] = ()
    """The seeds of the runs that runs.csv lists, but whose directories no longer have a result."""
    pending_count: int = 0
    table_row: Row = field(default_factory=dict)
    """The statistics in table.csv; empty until the study has written it."""

    @property
    def run_count(self) -> int:
        return len(self.runs) + len(self.errors) + len(self.missing_seeds) + self.pending_count

    @property
    def has_radio(self) -> bool:
        """Whether the runs model transfer times and energy."""
        return all("radio" in read_run_settings(run.directory) for run in self.runs)

    @property
    def name(self) -> str:
        return format_labels(self.labels)


def format_labels(labels: Mapping[str, str]) -> str:
    """Return a display name for a row with the settings in `labels`."""
    short_keys = [key.rpartition(".")[2] for key in labels]
    keys = short_keys if len(set(short_keys)) == len(labels) else labels
    pairs = zip(keys, labels.items(), strict=True)
    label_texts = (value if key in VALUE_ONLY_LABELS else f"{short_key}={value}" for short_key, (key, value) in pairs)
    return ", ".join(label_texts) or "all"


def read_entries(study_directory: Path) -> list[StudyEntry]:
    """Return one entry for each row of the study in `study_directory`, including those of an unfinished command."""
    if (study_directory / PROGRESS_FILE).exists() or not (study_directory / "table.csv").exists():
        return _read_planned_entries(study_directory)
    table = _read_csv_rows(study_directory / "table.csv", "seeds", "failed")
    keys = list(takewhile(lambda column: column != "seeds", table[0]))
    runs_by_settings = defaultdict(list)
    for run in _read_csv_rows(study_directory / "runs.csv", "folder", "seed", "error"):
        runs_by_settings[tuple(run.get(key) for key in keys)].append(run)
    entries, label_keys = [], _select_label_keys(keys, table)
    for row in table:
        results, errors, missing_seeds = [], [], []
        for run in runs_by_settings[tuple(row[key] for key in keys)]:
            if not run["folder"]:
                errors.append(f"seed {run['seed']}: {run['error']}")
            elif result := _find_finished_run(study_directory, Path(run["folder"]).name):
                results.append(result)
            else:
                missing_seeds.append(run["seed"])
        table_row = {key: _parse_cell(text) for key, text in row.items() if key not in keys}
        labels = {key: row[key] for key in label_keys}
        entries.append(StudyEntry(labels, results, errors, missing_seeds, table_row=table_row))
    return entries


def _read_planned_entries(study_directory: Path) -> list[StudyEntry]:
    trials_by_settings = defaultdict(list)
    for trial in read_trials(study_directory):
        trials_by_settings[tuple(trial["labels"].items())].append(trial)
    rows = [dict(settings) for settings in trials_by_settings]
    entries, label_keys = [], _select_label_keys(list(rows[0]), rows) if rows else []
    for row, trials in zip(rows, trials_by_settings.values(), strict=True):
        results = [result for trial in trials if (result := _find_finished_run(study_directory, trial["name"]))]
        errors = [f"seed {trial['seed']}: {trial['error']}" for trial in trials if trial["error"]]
        pending_count = len(trials) - len(results) - len(errors)
        entries.append(StudyEntry({key: row[key] for key in label_keys}, results, errors, pending_count=pending_count))
    return entries


def _select_label_keys(keys: Sequence[str], rows: Sequence[Mapping[str, str]]) -> Sequence[str]:
    return [key for key in keys if key != TUNED_COLUMN and len({row[key] for row in rows}) > 1] or keys[:1]


def _find_finished_run(study_directory: Path, name: str) -> Result | None:
    directory = RunDirectory(study_directory / "runs" / name)
    return Result(directory.path) if directory.summary.exists() and directory.scenario.exists() else None


def _parse_cell(text: str) -> float | str | None:
    try:
        return float(text)
    except ValueError:
        return text or None


def read_references(study_directory: Path) -> list[Row]:
    """Return the name, mean, spread and worst-subnode metric of each reference line in `study_directory`."""
    path, statistic_columns = study_directory / "references.csv", ("mean", "spread", "worst")
    rows = _read_csv_rows(path, "reference", *statistic_columns) if path.exists() else []
    try:
        return [
            {"name": row["reference"]} | {key: float(row[key]) if row[key] else None for key in statistic_columns}
            for row in rows
        ]
    except ValueError as error:
        raise CellfedError(f"{path} is damaged: {error}") from None


def _read_csv_rows(path: Path, *required_columns: str) -> list[dict[str, str]]:
    if not path.exists():
        raise CellfedError(f"{path.parent} has no {path.name}; the study's command regenerates it")
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file, restval=""))
    except (ValueError, csv.Error) as error:
        raise CellfedError(f"{path} is damaged: {error}") from None
    if not rows or not rows[0].keys() >= set(required_columns):
        raise CellfedError(
            f"{path} is damaged: it lacks the column {required_columns[0]!r}; the study's command regenerates it"
        )
    return rows


def compute_curve_band(runs: Sequence[Result], column: str) -> NDArray[np.float64]:
    """Return an array of shape (points, 4): `column` of rounds.csv, and the mean, minimum and maximum over `runs`.

    Round end times differ between seeds, so each curve is sampled at all of them with a zero-order hold.
    """
    curves = [curve for run in runs if len(curve := _get_learning_curve(run, column))]
    if not curves:
        return np.empty((0, 4))
    points = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    points = points[points >= max(curve[0, 0] for curve in curves)]
    values = np.array([curve[np.searchsorted(curve[:, 0], points, "right") - 1, 1] for curve in curves])
    return np.column_stack([points, values.mean(axis=0), values.min(axis=0), values.max(axis=0)])


def _get_learning_curve(run: Result, column: str) -> NDArray[np.float64]:
    return np.array([(row[column], row["mean"]) for row in run.rounds if row["mean"] is not None], float)
