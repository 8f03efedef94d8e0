"""The log of a study's planned and failed trials. It exists from the start of a command until it writes its tables."""

import json
from collections.abc import Iterable
from pathlib import Path

import orjson

from cellfed.api.results import Row
from cellfed.studies.trials import Trial
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import read_complete_lines

PROGRESS_FILE = "progress.jsonl"


def record_trials(study_directory: Path, trials: Iterable[Trial], error: str = "") -> None:
    """Append `trials` to the log in `study_directory`, as failed if `error` is not empty."""
    with (study_directory / PROGRESS_FILE).open("ab") as file:
        for trial in trials:
            labels = {key: _format_label_value(value) for key, value in trial.labels.items()}
            record = {"name": trial.name, "labels": labels, "seed": trial.scenario.seed, "error": error}
            file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))


def read_trials(study_directory: Path) -> list[Row]:
    """Return the latest record of each trial in the log in `study_directory`, in planning order."""
    path = study_directory / PROGRESS_FILE
    try:
        return list({record["name"]: record for record in map(orjson.loads, read_complete_lines(path))}.values())
    except (ValueError, KeyError, TypeError) as error:
        raise CellfedError(f"{path} is damaged: {error}") from None


def _format_label_value(value: object) -> str:
    """Return `value` as table.csv has it."""
    return json.dumps(value, default=str) if isinstance(value, bool | list | tuple | dict) else str(value)
