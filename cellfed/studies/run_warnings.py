"""Collects the warnings of a study's runs, both logged and derived from the summary."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from cellfed.api.results import Result
from cellfed.cli.display import get_warning_lines
from cellfed.studies.trials import Outcome
from cellfed_core.errors import escape_unprintable
from cellfed_core.storage.run_directory import RunDirectory, read_document, write_document

WARNINGS_FILE = "warnings.json"
MAX_PRINTED_WARNINGS = 30
NUMBER_PATTERN = re.compile(r"\d+(\.\d+)?(e[+-]?\d+)?")


class _WarningCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def record_warnings(run_directory: RunDirectory) -> Iterator[None]:
    """Save the warnings logged within the block in `run_directory`, so that a reused run still has them."""
    logger, collector = logging.getLogger("cellfed"), _WarningCollector()
    logger.addHandler(collector)
    try:
        yield
    finally:
        logger.removeHandler(collector)
    if collector.messages:
        write_document(run_directory.path / WARNINGS_FILE, {"warnings": _deduplicate_messages(collector.messages)})


def collect_warnings(outcomes: Iterable[Outcome]) -> list[str]:
    """Return the distinct warnings of the finished runs in `outcomes`."""
    return collect_run_warnings(outcome.result for outcome in outcomes if outcome.result)


def collect_run_warnings(results: Iterable[Result]) -> list[str]:
    """Return the distinct warnings of the finished runs `results`."""
    return _deduplicate_messages(line for result in results for line in _read_warnings(result))


def describe_warnings(outcomes: Sequence[Outcome]) -> list[str]:
    """Return a line for each warning in `outcomes`, with the settings that it applies to."""
    outcomes_by_setting, settings_by_warning = defaultdict[str, list[Outcome]](list), defaultdict[str, list[str]](list)
    for outcome in outcomes:
        outcomes_by_setting[" ".join(f"{key}={value}" for key, value in outcome.trial.labels.items())].append(outcome)
    for setting, seed_outcomes in outcomes_by_setting.items():
        for warning in collect_warnings(seed_outcomes):
            settings_by_warning[warning].append(setting)
    lines = [
        escape_unprintable(
            f"{'every row' if len(settings) == len(outcomes_by_setting) else '; '.join(settings)}: {warning}"
        )
        for warning, settings in settings_by_warning.items()
    ]
    if len(lines) > MAX_PRINTED_WARNINGS:
        lines[MAX_PRINTED_WARNINGS:] = [f"and {len(lines) - MAX_PRINTED_WARNINGS} more"]
    return ["", "Warnings, each from the first seed that had it; runs.csv has all:", *lines] if lines else []


def _read_warnings(result: Result) -> list[str]:
    path = result.directory.path / WARNINGS_FILE
    return [*get_warning_lines(result.summary), *(read_document(path)["warnings"] if path.exists() else [])]


def _deduplicate_messages(messages: Iterable[str]) -> list[str]:
    """Keep only the first of the `messages` that differ only in their numbers."""
    first_by_template: dict[str, str] = {}
    for message in messages:
        first_by_template.setdefault(NUMBER_PATTERN.sub("", message), message)
    return list(first_by_template.values())
