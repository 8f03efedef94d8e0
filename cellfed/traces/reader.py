"""Reads a trace in blocks of complete lines. No index is needed, so opening time is independent of file size."""

import re
import time
import tomllib
from collections.abc import Callable, Iterator
from itertools import filterfalse
from pathlib import Path
from typing import Any

import orjson

from cellfed.traces.filters import ALL_ROUNDS, Filter
from cellfed.traces.records import REQUIRED_KEYS, Record
from cellfed_core.errors import CellfedError
from cellfed_core.storage.formats import FORMAT_VERSION, validate_format_version
from cellfed_core.storage.migrations.trace import RecordUpgrade, build_record_upgrade
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.tracing.writer import MANAGER_NODE_NAME

BLOCK_BYTES = 1 << 18
POLL_INTERVAL_S = 0.1
START_TIMEOUT_S = 15.0
MATCH_ALL = Filter()
MANAGER_ENDPOINT_PATTERN = re.compile(rf'{MANAGER_NODE_NAME}"(?:,"destinations"|\],"mode")'.encode())


class TraceFile:
    """The complete lines of the trace at `path` at the time of opening. A byte offset identifies each record."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size if path.exists() else 0
        self.end_offset = self.find_line_start(self.size)
        self._upgrade_record: RecordUpgrade | None = None
        self.first_record = self.read_record(0) if self.end_offset else None
        if self.first_record:
            validate_format_version(version := self.first_record["fields"].get("format_version", FORMAT_VERSION), path)
            self._upgrade_record = build_record_upgrade(int(version), RunDirectory(path.parent).scenario)

    def read_record(self, offset: int) -> Record:
        """Return the record whose line starts at byte `offset`."""
        with self.path.open("rb") as file:
            file.seek(offset)
            return self._parse_record(file.readline(), offset)

    def scan_forward(
        self, record_filter: Filter = MATCH_ALL, start: int = 0, before: int | None = None
    ) -> Iterator[tuple[int, Record]]:
        """Yield (offset, record) for the matches of `record_filter`, from byte `start` up to byte `before`."""
        end = self.end_offset if before is None else min(before, self.end_offset)
        while start < end:
            with self.path.open("rb") as file:
                file.seek(start)
                block = file.read(min(BLOCK_BYTES, end - start) - 1) + file.readline()
            if not block:  # the file was truncated after it was opened
                return
            yield from self._scan_block(block, start, record_filter)
            start += len(block)

    def scan_backward(
        self, record_filter: Filter = MATCH_ALL, before: int | None = None
    ) -> Iterator[tuple[int, Record]]:
        """Yield (offset, record) for the matches of `record_filter` that precede byte `before`, newest first."""
        end = self.end_offset if before is None else min(before, self.end_offset)
        while end > 0:
            start = self.find_line_start(max(0, end - BLOCK_BYTES))
            yield from reversed(list(self._scan_block(self._read_bytes(start, end), start, record_filter)))
            end = start

    def iter_records(self, record_filter: Filter = MATCH_ALL, start: int = 0) -> Iterator[Record]:
        """Iterate over the records that match `record_filter`, from byte `start`."""
        return (record for _, record in self.scan_forward(record_filter, start))

    def read_record_containing(self, offset: int) -> Record:
        """Return the record whose line contains byte `offset`."""
        return self.read_record(self.find_line_start(offset))

    def read_last_round(self) -> int:
        """Return the round of the last record, or 0 if the trace is empty."""
        return int(self.read_record_containing(self.end_offset - 1)["round"]) if self.end_offset else 0

    def _read_bytes(self, start: int, end: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    def find_line_start(self, offset: int) -> int:
        """Return the offset of the start of the line that contains byte `offset`."""
        while offset > 0:
            start = max(0, offset - 8192)
            if (newline := self._read_bytes(start, offset).rfind(b"\n")) >= 0:
                return start + newline + 1
            offset = start
        return 0

    def _scan_block(self, block: bytes, start: int, record_filter: Filter) -> Iterator[tuple[int, Record]]:
        if self._is_outside_rounds(block, start, record_filter.rounds):
            return
        pattern_groups = []
        for patterns in record_filter.search_substrings:
            pattern_groups.append([pattern for pattern in patterns if pattern in block])
            if not pattern_groups[-1]:
                return
        lines = block.split(b"\n")[:-1]
        for patterns in pattern_groups:
            # Without its opening quote, a pattern starts with a rarer byte, which speeds up the search.
            lines = list(filter(re.compile(b"|".join(re.escape(pattern[1:]) for pattern in patterns)).search, lines))
        if record_filter.radio_only:
            lines = list(filterfalse(MANAGER_ENDPOINT_PATTERN.search, lines))
        line_offset, has_skipped_lines = 0, bool(pattern_groups) or record_filter.radio_only
        for line in lines:
            line_offset = block.index(line, line_offset) if has_skipped_lines else line_offset
            if record_filter.matches_record(record := self._parse_record(line, start + line_offset)):
                yield start + line_offset, record
            line_offset += len(line) + 1

    def _is_outside_rounds(self, block: bytes, start: int, rounds: range) -> bool:
        """Return True if `block`, which is at byte `start`, cannot contain a record of `rounds`.

        Round numbers only increase unless a run resumes, so the first and the last line bound those of a block. A
        restarted central node writes a few records of round 0 before it loads its checkpoint.
        """
        if rounds == ALL_ROUNDS:
            return False
        last_start = block.rfind(b"\n", 0, -1) + 1
        first_round = self._parse_record(block[: block.find(b"\n")], start)["round"]
        last_round = self._parse_record(block[last_start:], start + last_start)["round"]
        is_outside_range = 0 < first_round <= last_round and (last_round < rounds.start or first_round >= rounds.stop)
        return is_outside_range and b'"Resumed"' not in block

    def _parse_record(self, line: bytes, offset: int) -> Record:
        try:
            record = orjson.loads(line)
        except orjson.JSONDecodeError:
            record = None
        if not isinstance(record, dict) or not record.keys() >= REQUIRED_KEYS:
            raise CellfedError(f"{self.path} is damaged: the line at byte {offset} is not a trace record")
        if self._upgrade_record:
            self._upgrade_record(record)
        return record


def open_trace(directory: RunDirectory) -> TraceFile:
    """Open the trace of the run in `directory`. Raise CellfedError if it does not exist."""
    if not directory.trace.exists():
        raise CellfedError(f"{directory.trace} does not exist yet")
    return TraceFile(directory.trace)


def read_run_settings(run_directory: RunDirectory) -> dict[str, Any]:
    """Return the parsed scenario.toml of `run_directory`, or {} if it does not exist."""
    try:
        return (
            tomllib.loads(run_directory.scenario.read_text(encoding="utf-8")) if run_directory.scenario.exists() else {}
        )
    except ValueError as error:
        raise CellfedError(f"{run_directory.scenario} is damaged: {error}") from None


def list_attackers(settings: dict[str, Any]) -> list[str]:
    """Return the ids of the attackers in the parsed scenario `settings`."""
    attack = settings.get("attack", {})
    return list(attack.get("subnodes", ())) if attack.get("kind", "none") != "none" else []


def read_trace(directory: RunDirectory, record_filter: Filter = MATCH_ALL) -> Iterator[Record]:
    """Iterate over the complete records of the trace in `directory` that match `record_filter`."""
    return open_trace(directory).iter_records(record_filter)


def follow_trace(directory: RunDirectory, record_filter: Filter, on_idle: Callable[[], object]) -> Iterator[Record]:
    """Yield records in `directory` that match `record_filter` until the run ends, calling `on_idle` between polls."""
    start, deadline = 0, time.monotonic() + START_TIMEOUT_S
    while not (directory.is_live() or TraceFile(directory.trace).end_offset) and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_S)
    while True:
        is_live = directory.is_live()  # Check before reading, so that the last read follows the release of the lock.
        trace = TraceFile(directory.trace) if is_live else open_trace(directory)
        yield from trace.iter_records(record_filter, start)
        start = trace.end_offset
        on_idle()
        if not is_live:
            return
        time.sleep(POLL_INTERVAL_S)
