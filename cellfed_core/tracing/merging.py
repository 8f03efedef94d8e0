"""Merges the traces of several nodes. Each node buffers its lines until a step ends.

Every cause of an event lies in a previous step or on the same node, so the merged order is causal despite clock skew.
"""

import asyncio
import heapq
import io
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path

from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, MANAGER_NODE_NAME, TraceWriter, reopen_after_rewrite

_TIME_KEY = b'"time":'


class CellTrace(TraceWriter):
    """A central node's in-memory trace, which is sent with each report."""

    def __init__(self, node_name: str) -> None:
        self._node_name, self._loop, self._file = node_name, asyncio.get_running_loop(), io.BytesIO()
        self._origin, self._flush_due, self.round = self._loop.time(), True, 0

    def set_clock(self, now_s: float, round_number: int) -> None:
        """Synchronize with the management node's trace time `now_s` and its `round_number`."""
        self._origin, self.round = self._loop.time() - now_s, round_number

    def drain_lines(self) -> bytes:
        """Return and clear the buffered lines."""
        return _drain_trace_buffer(self, self._node_name)


class MergedTrace(TraceWriter):
    """The run's trace file, written by the management node from its lines and the cells'."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._merged_file, self._file = self._file, io.BytesIO()
        self._last_s = 0.0
        self.awaits_cells = False
        """True during a step, when the management node's lines are also buffered."""

    @property
    def is_empty(self) -> bool:
        return not (self._merged_file.seek(0, io.SEEK_END) or self._file.tell())

    def merge_cell_traces(self, cell_traces: Sequence[bytes]) -> None:
        """Merge `cell_traces` by time, preserving each node's order. A late line gets the latest written timestamp."""
        self.awaits_cells = False
        timed_lines = map(_iter_timed_lines, (_drain_trace_buffer(self, MANAGER_NODE_NAME), *cell_traces))
        for time_s, line in heapq.merge(*timed_lines, key=itemgetter(0)):
            if time_s < self._last_s:
                kind_field, _, remaining_fields = line.split(b",", 2)
                line = b"%b,%b%a,%b" % (kind_field, _TIME_KEY, self._last_s, remaining_fields)
            self._last_s = max(self._last_s, time_s)
            self._merged_file.write(line)

    def flush(self) -> None:
        self._flush_due = False
        if not self._merged_file.closed:
            if not self.awaits_cells:
                self.merge_cell_traces(())
            self._merged_file.flush()

    def rewrite_file(self, rewrite: Callable[[Path], None]) -> None:
        self._merged_file = reopen_after_rewrite(self._merged_file, rewrite)

    def close(self) -> None:
        with self._merged_file, self._file:
            self.merge_cell_traces(())


def _drain_trace_buffer(trace: TraceWriter, node_name: str) -> bytes:
    """Return and clear the lines of `trace`, replacing the generic central node name with `node_name`."""
    buffer = trace._file
    buffer.seek(0)
    lines = buffer.read()
    buffer.seek(0)
    buffer.truncate()
    for template in ('"source":"{}"', '"destinations":["{}"]'):
        lines = lines.replace(template.format(CENTRAL_NODE_NAME).encode(), template.format(node_name).encode())
    return lines


def _iter_timed_lines(lines: bytes) -> Iterator[tuple[float, bytes]]:
    for line in io.BytesIO(lines):
        start = line.index(_TIME_KEY) + len(_TIME_KEY)
        yield float(line[start : line.index(b",", start)]), line
