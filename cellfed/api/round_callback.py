"""Passes each new row of a run's rounds.csv to the `on_round` callback."""

import logging
from collections.abc import Callable
from typing import Any

from cellfed.cli.display import Display
from cellfed.traces.curves import read_round_rows
from cellfed_core.storage.run_directory import RunDirectory

RoundCallback = Callable[[dict[str, Any]], object]


class CallbackDisplay(Display):
    """A display wrapper that calls `on_round` once per round, even if the round is replayed after a restart."""

    def __init__(self, display: Display, on_round: RoundCallback | None) -> None:
        self._display, self._on_round = display, on_round
        self._run_directory: RunDirectory | None = None
        self._reported_round = 0

    def watch_directory(self, run_directory: RunDirectory) -> RunDirectory:
        """Start reporting the rows added to `run_directory` from now on, and return `run_directory`."""
        self._run_directory = run_directory
        self._reported_round = max((row["round"] for row in read_round_rows(run_directory)), default=0)
        return run_directory

    def show_status(self, status: dict[str, Any]) -> None:
        self._display.show_status(status)
        if self._on_round and self._run_directory:
            for row in read_round_rows(self._run_directory, after_round=self._reported_round):
                self._reported_round = row["round"]
                self._on_round(row)

    def log_line(self, line: str, level: int = logging.INFO) -> None:
        self._display.log_line(line, level)
