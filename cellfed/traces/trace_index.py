"""An incrementally updated index of a trace's nodes and round offsets."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from cellfed.traces.filters import Filter
from cellfed.traces.reader import TraceFile
from cellfed.traces.records import Record, list_selection_members, list_subnode_endpoints, sort_naturally
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, format_central_name

INDEXED_RECORDS = Filter(messages=("JoinRequest", "GroupNumber", "CellJoined", "Resumed"))
MEMBERSHIP_RECORDS = Filter(messages=("Selection", "Left", "Returned", "Measurement", "CellLost", "Finished"))


class Restart(NamedTuple):
    """A resumption from a checkpoint, which invalidates the records written after that checkpoint."""

    last_retained_round: int
    """The last round whose records remain valid."""
    discarded_offsets: range
    """The byte offsets from that round's checkpoint to the Resumed record."""


class TraceIndex:
    """The subnodes, groups, cells and restarts in the trace of `run_directory`."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self.run_directory = run_directory
        self.trace = TraceFile(run_directory.trace)
        self.join_rounds: dict[str, int] = {}
        """The first round in which each subnode sent a JoinRequest."""
        self.group_changes: dict[str, list[tuple[int, int]]] = {}
        """The byte offset and the new group of each change of each subnode's group."""
        self._cells: set[int] = set()
        self._restarts: list[Restart] = []
        self._index_from_offset(0)

    def index_new_records(self, trace: TraceFile) -> None:
        """Index the records that were appended to `trace` since the last call."""
        start, self.trace = self.trace.end_offset, trace
        self._index_from_offset(start)

    def _index_from_offset(self, start: int) -> None:
        for offset, record in self.trace.scan_forward(INDEXED_RECORDS, start):
            if record["message"] == "Resumed":
                self._record_resumption(offset, record["fields"].get("finished_rounds", 0))
            elif record["message"] == "CellJoined":
                self._cells.add(record["fields"]["cell"])
            elif record["message"] == "GroupNumber":
                for subnode, group in record["fields"].get("groups", {}).items():
                    if self.find_group(subnode, offset) != group:
                        self.group_changes.setdefault(subnode, []).append((offset, group))
            else:
                for subnode in list_subnode_endpoints(record):
                    round_number: int = record["round"]
                    self.join_rounds[subnode] = min(round_number, self.join_rounds.get(subnode, round_number))

    def _record_resumption(self, offset: int, last_retained_round: int) -> None:
        """Record a restart at byte `offset`. The checkpoint immediately follows the aggregation of its round."""
        last_round_range = range(last_retained_round, last_retained_round + 1)
        round_end = Filter(rounds=last_round_range, messages=["Aggregation", "RoundLost"])
        previous_records = self.trace.scan_backward(round_end, offset)
        checkpoint, _ = next(previous_records, (0, None))
        self._restarts.append(Restart(last_retained_round, range(checkpoint + 1, offset)))

    @property
    def subnodes(self) -> list[str]:
        return sort_naturally(self.join_rounds)

    @property
    def central_nodes(self) -> list[str]:
        return [format_central_name(cell) for cell in sorted(self._cells)] or [CENTRAL_NODE_NAME]

    def find_group(self, subnode: str, offset: int) -> int | None:
        """Return the group of `subnode` at byte `offset`: its first one if it has none yet, or None if it never has."""
        changes = self.group_changes.get(subnode)
        return changes[max(bisect_right(changes, offset, key=itemgetter(0)) - 1, 0)][1] if changes else None

    def find_members(self) -> set[str]:
        """Return the current or final members. Before the first selection, all subnodes that sent a JoinRequest."""
        membership: dict[str, bool] = {}
        pending_centrals, oldest_round = set(self.central_nodes), 0
        for _, record in self.trace.scan_backward(MEMBERSHIP_RECORDS):
            if 0 < record["round"] < oldest_round:  # an empty cell writes no Selection record
                break
            if record["message"] == "Finished":
                membership, pending_centrals = {}, set(self.central_nodes)
            elif record["message"] == "CellLost":
                pending_centrals.discard(format_central_name(record["fields"]["cell"]))
            elif record["source"] in pending_centrals and record["message"] == "Selection":
                membership = dict.fromkeys(list_selection_members(record), True) | membership
                pending_centrals.remove(record["source"])
                oldest_round = oldest_round or record["round"] - 1
            elif record["message"] != "Selection":
                for subnode in list_subnode_endpoints(record):
                    membership.setdefault(subnode, record["message"] != "Left")
            if not pending_centrals:
                break
        if pending_centrals == set(self.central_nodes):
            membership = dict.fromkeys(self.join_rounds, True) | membership
        return {subnode for subnode, is_member in membership.items() if is_member}

    def require_round(self, round_number: int | None) -> int:
        """Return `round_number`, or the last round if it is None. Raise CellfedError if the trace lacks that round."""
        last_round = self.trace.read_last_round()
        if not last_round:
            raise CellfedError("no round has begun yet")
        if round_number is not None and not 1 <= round_number <= last_round:
            raise CellfedError(f"there is no round {round_number}; the trace has rounds 1 to {last_round}")
        return round_number or last_round

    def iter_round_records(self, round_number: int, trace_filter: Filter) -> Iterator[tuple[int, Record]]:
        """Yield (offset, record) for the matches of `trace_filter` in the last execution of `round_number`."""
        return self.trace.scan_forward(trace_filter, *self._find_round_offsets(round_number))

    def iter_records_backwards(self, round_number: int, trace_filter: Filter) -> Iterator[tuple[int, Record]]:
        """Yield the matches of `trace_filter` backwards from the end of `round_number`, skipping discarded records."""
        for offset, record in self.trace.scan_backward(trace_filter, self._find_round_offsets(round_number + 1)[0]):
            if not any(offset in restart.discarded_offsets for restart in self._restarts):
                yield offset, record

    def _find_round_offsets(self, round_number: int) -> tuple[int, int]:
        """Return the byte range of `round_number`. Rounds are non-decreasing between restarts, so bisection applies."""
        restart_ends = (offsets.stop for retained_round, offsets in self._restarts if retained_round < round_number)
        start = max(restart_ends, default=0)
        stop = min(
            (discarded_offsets.start for _, discarded_offsets in self._restarts if discarded_offsets.stop > start),
            default=self.trace.end_offset,
        )

        def find_round_start(target_round: int) -> int:
            return bisect_left(
                range(stop), target_round, start, key=lambda offset: self.trace.read_record_containing(offset)["round"]
            )

        return find_round_start(round_number), find_round_start(round_number + 1)
