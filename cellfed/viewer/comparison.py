"""Builds the data for comparing runs: a study's rows with their seeds, or a pair of runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cellfed.api.results import Result
from cellfed.studies.differences import CONFIDENCE_LEVEL, collect_scores, compare_with_best
from cellfed.studies.entries import StudyEntry, compute_curve_band, read_entries, read_references
from cellfed.studies.progress import PROGRESS_FILE
from cellfed.studies.run_metrics import aggregate_run_metrics, compute_mean_if_complete
from cellfed.studies.run_warnings import collect_run_warnings
from cellfed.studies.study_directory import is_study_running
from cellfed.traces.curves import subsample_stages
from cellfed.traces.metrics import get_metric_scale, load_task_metric
from cellfed.traces.reader import read_run_settings
from cellfed.traces.records import sort_naturally
from cellfed.viewer.learning import Document, build_metric_document
from cellfed_core.storage.run_directory import RunDirectory

MAX_POINTS = 400
CENTRALIZED_METHOD = "pooled"
"""A bound for the federated methods, and therefore never the winner."""
DIFFERENCE_COLUMNS = ("versus", "difference", "difference_low", "difference_high")


def build_study_document(path: Path, runs: Mapping[str, Path]) -> Document:
    """Return the comparison for the study at `path`.

    `runs` maps keys to all its run directories, including tuning runs and those of previous commands.
    """
    entries = read_entries(path)
    # A run may have finished since `runs` was listed.
    keys = defaultdict(str, {run: key for key, run in runs.items()})
    tabulated_paths = {run.path for entry in entries for run in entry.runs}
    unlisted_runs = [
        {"key": key, "settings": _read_main_settings(run)} for key, run in runs.items() if run not in tabulated_paths
    ]
    has_tables = (path / "table.csv").exists() and not (path / PROGRESS_FILE).exists()
    return _build_comparison(entries, keys) | {
        "state": "finished" if has_tables else "running" if is_study_running(path) else "stopped",
        "others": unlisted_runs,
        "references": read_references(path) if has_tables else [],
    }


def _read_main_settings(run: Path) -> list[object]:
    settings = read_run_settings(RunDirectory(run))
    setting_keys = (("federation", "method"), ("selection", "policy"), ("training", "learning_rate"))
    return [*(settings.get(section, {}).get(key) for section, key in setting_keys), settings.get("seed")]


def build_pair_document(runs: Sequence[tuple[str, Path]]) -> Document:
    """Return the comparison of two `runs`, given as (key, path), with the settings in which they differ."""
    entries = [StudyEntry({"method": key}, [Result(path)]) for key, path in runs]
    first, second = (_get_settings_document(entry.runs[0]) for entry in entries)
    differences = list(_diff_settings(first, second))
    keys = {path: key for key, path in runs}
    return _build_comparison(entries, keys) | {"differences": differences}


def _build_comparison(entries: Sequence[StudyEntry], keys: Mapping[Any, str]) -> Document:
    """Return `entries` in groups of one metric and unit. Entries without a run are in the first group."""
    scales = [get_metric_scale(entry.runs[0].directory) if entry.runs else None for entry in entries]
    default_scale = next(filter(None, scales), None)
    groups = defaultdict[object, dict[int, StudyEntry]](dict)
    for index, (entry, scale) in enumerate(zip(entries, scales, strict=True)):
        groups[scale or default_scale][index] = entry
    return {"groups": [_build_group(group, keys) for group in groups.values()], "confidence": CONFIDENCE_LEVEL}


def _build_group(entries: Mapping[int, StudyEntry], keys: Mapping[Any, str]) -> Document:
    runs = [run for entry in entries.values() for run in entry.runs]
    metric = load_task_metric(runs[0].directory) if runs else None
    subnode_ids = sort_naturally({name for run in _select_finished(runs) for name in run.summary["subnodes"]})
    documents = {index: _build_entry(index, entry, keys, subnode_ids) for index, entry in entries.items()}
    means = {index: document["figures"].get("mean") for index, document in documents.items()}
    ranking = sorted(
        (index for index, mean in means.items() if mean is not None and not documents[index]["is_bound"]),
        key=lambda index: means[index],
        reverse=bool(metric and metric.higher_is_better),
    )
    for index, entry in entries.items():
        competitor = next((entries[other_index] for other_index in ranking if other_index != index), None)
        documents[index]["difference"] = _compute_difference(entry, competitor) if competitor else {}
    return {
        "metric": build_metric_document(metric) if metric else None,
        "entries": list(documents.values()),
        "ranking": ranking,
        "subnodes": subnode_ids,
    }


def _build_entry(index: int, entry: StudyEntry, keys: Mapping[Any, str], subnode_ids: Sequence[str]) -> Document:
    finished_runs = _select_finished(entry.runs)
    settings = [read_run_settings(run.directory) for run in entry.runs]
    return {
        "index": index,
        "name": entry.name,
        "is_bound": any(fields.get("federation", {}).get("method") == CENTRALIZED_METHOD for fields in settings),
        "has_radio": entry.has_radio,
        "runs": [
            {"key": keys[run.path], "seed": fields.get("seed")}
            for run, fields in zip(entry.runs, settings, strict=True)
        ],
        "run_count": entry.run_count,
        "errors": list(entry.errors),
        "missing": list(entry.missing_seeds),
        "warnings": collect_run_warnings(finished_runs),
        "figures": entry.table_row or aggregate_run_metrics(finished_runs),
        "bands": {column: _build_curve_band(entry.runs, column) for column in ("round", "emulated_s")},
        "subnodes": [_compute_subnode_mean(finished_runs, subnode_id) for subnode_id in subnode_ids],
    }


def _compute_difference(entry: StudyEntry, competitor: StudyEntry) -> Document:
    """Return the difference of `entry` from `competitor` on their common seeds, or table.csv's if a run is missing."""
    if entry.missing_seeds or competitor.missing_seeds:
        return {key: entry.table_row.get(key) for key in DIFFERENCE_COLUMNS} if entry.table_row.get("versus") else {}
    scores = collect_scores(_select_finished(competitor.runs))
    paired_runs = [run for run in _select_finished(entry.runs) if run.scenario.seed in scores]
    return compare_with_best(paired_runs, {competitor.name: scores})


def _select_finished(runs: Sequence[Result]) -> list[Result]:
    return [run for run in runs if run.directory.summary.exists()]


def _build_curve_band(runs: Sequence[Result], column: str) -> list[list[float]]:
    rows = compute_curve_band(runs, column).tolist()
    return [rows[index] for index in subsample_stages(range(len(rows)), MAX_POINTS)]


def _compute_subnode_mean(runs: Sequence[Result], subnode_id: str) -> float | None:
    """Return the mean metric of `subnode_id` over `runs`, or None if any run excludes it from its mean."""
    is_counted = all(subnode_id not in run.summary["metric"]["left_out"] for run in runs)
    if is_counted:
        return compute_mean_if_complete([run.summary["subnodes"].get(subnode_id, {}).get("metric") for run in runs])
    return None


def _get_settings_document(run: Result) -> Document:
    return run.scenario.model_dump(mode="json") if run.directory.scenario.exists() else {}


def _diff_settings(first: Document, second: Document, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for key in first | second:
        values = first.get(key), second.get(key)
        if isinstance(values[0], dict) and isinstance(values[1], dict):
            yield from _diff_settings(values[0], values[1], f"{prefix}{key}.")
        elif values[0] != values[1]:
            # Only one run has this section, so its settings have nothing to be compared with.
            texts = ["set" if isinstance(value, dict) else _format_setting_value(value) for value in values]
            yield f"{prefix}{key}", texts[0], texts[1]


def _format_setting_value(value: object) -> str:
    """Return `value` as text: a list of scalars on one line, and a list of tables with one line per table."""
    if isinstance(value, dict):
        items = ((key, item) for key, item in value.items() if item not in (None, "", [], {}))
        return ", ".join(f"{key.replace('_', ' ')}: {_format_setting_value(item)}" for key, item in items) or "none"
    if isinstance(value, list):
        separator = "\n" if any(isinstance(item, dict | list) for item in value) else ", "
        return separator.join(map(_format_setting_value, value)) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    return "not set" if value in (None, "") else str(value).removesuffix(".0" * isinstance(value, float))
