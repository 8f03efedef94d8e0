"""Builds the rows of the viewer's list of runs and studies."""

from pathlib import Path

from cellfed.studies.entries import read_entries
from cellfed.studies.study_directory import STUDY_LOCK, is_study_directory, is_study_running
from cellfed.traces.curves import read_round_rows
from cellfed.traces.metrics import load_task_metric
from cellfed.traces.reader import read_run_settings
from cellfed.viewer.learning import Document, build_metric_document
from cellfed.viewer.run_view import get_run_state
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import RunDirectory, read_document


def build_listing_row(key: str, path: Path) -> Document:
    """Return the state, method, start time and result of the run or study at `path`, or the error that prevents it."""
    is_study = is_study_directory(path)
    try:
        fields = _describe_study(path) if is_study else _describe_run(RunDirectory(path))
    except (CellfedError, OSError) as error:
        fields = {"state": "unreadable", "error": str(error)}
    return {"key": key, "is_study": is_study} | fields


def _read_method(directory: RunDirectory) -> str:
    return str(read_run_settings(directory).get("federation", {}).get("method", ""))


def _describe_run(directory: RunDirectory) -> Document:
    if directory.summary.exists():
        summary = read_document(directory.summary)
        round_count, mean = summary["rounds"], summary["metric"]["mean"]
    else:
        rows = read_round_rows(directory)
        round_count, mean = len(rows), next((row["mean"] for row in reversed(rows) if row["mean"] is not None), None)
    return {
        "state": get_run_state(directory),
        "method": _read_method(directory),
        "started_at": directory.scenario.stat().st_mtime if directory.scenario.exists() else None,
        "rounds": round_count,
        "mean": mean,
        "metric": build_metric_document(load_task_metric(directory)),
    }


def _describe_study(path: Path) -> Document:
    entries = read_entries(path)
    finished_count = sum(len(entry.runs) for entry in entries)
    return {
        "state": "running study" if is_study_running(path) else "study",
        "method": ", ".join(dict.fromkeys(_read_method(entry.runs[0].directory) for entry in entries if entry.runs)),
        "started_at": (path / STUDY_LOCK).stat().st_mtime,
        "finished_count": finished_count,
        "run_count": sum(entry.run_count for entry in entries),
    }
