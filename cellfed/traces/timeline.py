"""A round's timeline: who trained when, and what became of each upload. The viewer, the report and `explain` use it."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from cellfed.traces.curves import read_round_rows
from cellfed.traces.filters import Filter
from cellfed.traces.reader import read_run_settings
from cellfed.traces.records import (
    ANALOG_SUM,
    ROUND_PHASES,
    UNAVAILABLE_STATES,
    Record,
    format_enum_value,
    parse_cell_number,
    sort_naturally,
)
from cellfed.traces.trace_index import TraceIndex
from cellfed_core.storage.run_directory import RunDirectory

TIMELINE_RECORDS = Filter(
    messages=(
        *("Selection", "LocalTraining", "LocalModelUpload", "UploadLost", ANALOG_SUM, "Rejected"),
        *("Left", "Handover", "CellLost", "Aggregation", "RoundLost", "Idle"),
    )
)
INSTRUCTION_RECORDS = Filter(messages=("Selection", "Aggregation", "UploadLost"))
UPLOAD_STEPS = ("S22", "S1107")


@dataclass
class TrainingBar:
    """One subnode's download, training and upload. Times are in seconds since the timeline's round began."""

    subnode: str
    cell: int | None
    instruction_round: int
    outcome: str = "in_flight"
    """At the end of the round: "aggregated", "lost", "rejected", "abandoned" (the subnode left), "in_flight", or
    "arrived" if the upload is in no aggregate."""
    reason: str = ""
    staleness: int = 0
    """The rounds since `instruction_round`."""
    has_trained: bool = False
    """False until the subnode reports its training. Until then the times are 0."""
    type: str = ""
    resource_block: int | None = None
    start_s: float = 0.0
    downlink_s: float = 0.0
    training_s: float = 0.0
    uplink_s: float = 0.0
    end_s: float = 0.0
    retransmissions: int = 0
    mcs: int | None = None
    transport_blocks: int = 0
    harq_retransmissions: int = 0

    @property
    def has_ended(self) -> bool:
        """Whether the upload's transmission ended within the round, even if it was lost."""
        return self.outcome not in ("in_flight", "abandoned")


@dataclass
class RoundTimeline:
    """The timeline of the last attempt at a round."""

    round: int
    is_buffered: bool
    start_s: float = 0.0
    """The emulated time at which the round began."""
    length_s: float = 0.0
    """As in rounds.csv, less `finalization_s`. For a round without a row, the time until its last upload so far."""
    finalization_s: float = 0.0
    """After the run's last round: the time of the final delivery and fine-tuning that rounds.csv adds to it."""
    is_complete: bool = False
    bars: list[TrainingBar] = field(default_factory=list)
    last_uploader: str | None = None
    """The subnode whose upload ended last within the round, unless all ended together."""
    previous_starts_s: list[tuple[int, float]] = field(default_factory=list)
    """The number and relative start of each previous round that a bar spans."""
    unselected: list[str] = field(default_factory=list)
    unavailable: dict[str, list[str]] = field(default_factory=dict)
    """The members that were not candidates, by cause."""
    catching_up: list[str] = field(default_factory=list)
    fine_tuning_s: dict[str, float] = field(default_factory=dict)
    """The duration of each subnode's training after the last round."""
    loss_reason: str = ""
    idle_reason: str = ""

    @property
    def straggler(self) -> str | None:
        """The subnode that all others waited for. A buffered round has none."""
        return None if self.is_buffered else self.last_uploader

    def find_bar(self, subnode: str) -> TrainingBar | None:
        """Return the bar of `subnode`, or None if it was neither selected nor still training."""
        return next((bar for bar in self.bars if bar.subnode == subnode), None)


def build_round_timeline(trace_index: TraceIndex, round_number: int) -> RoundTimeline:
    """Return the timeline of `round_number` in `trace_index`, including the uploads in flight from previous rounds."""
    federation = read_run_settings(trace_index.run_directory).get("federation", {})
    builder = _TimelineBuilder(federation.get("timing") == "buffered")
    max_staleness = federation.get("max_staleness", round_number) if builder.is_buffered else 0
    for replayed_round in range(_find_oldest_instruction(trace_index, round_number, max_staleness), round_number + 1):
        builder.begin_round(replayed_round)
        for _, record in trace_index.iter_round_records(replayed_round, TIMELINE_RECORDS):
            builder.add_record(record)
    timeline = builder.finish_round()
    _set_times(timeline, trace_index)
    return timeline


def list_round_lengths_s(trace_index: TraceIndex) -> dict[int, float]:
    """Return the `RoundTimeline.length_s` of each round in rounds.csv, by round number."""
    ends_s = _read_round_ends_s(trace_index.run_directory)
    lengths_s = {number: end_s - ends_s[number - 1] for number, end_s in ends_s.items() if number - 1 in ends_s}
    if lengths_s and _find_finish(trace_index, last_round := max(lengths_s)):
        lengths_s[last_round] = build_round_timeline(trace_index, last_round).length_s
    return lengths_s


def _find_oldest_instruction(trace_index: TraceIndex, round_number: int, max_staleness: int) -> int:
    """Return the round of the oldest instruction whose upload was in flight during `round_number`."""
    pending_ids, oldest_round = set[str](), round_number
    while oldest_round > max(1, round_number - max_staleness):
        records = [record for _, record in trace_index.iter_round_records(oldest_round, INSTRUCTION_RECORDS)]
        selections = [record for record in records if record["message"] == "Selection"]
        if oldest_round == round_number:
            pending_ids = {subnode for record in records for subnode in record["destinations"]}
            pending_ids.update(*(record["fields"].get("busy", ()) for record in selections))
        pending_ids.difference_update(*(record["destinations"] for record in selections))
        if not pending_ids:
            break
        oldest_round -= 1
    return oldest_round


class _TimelineBuilder:
    """Follows each instruction from its selection to its outcome. Times are still absolute."""

    def __init__(self, is_buffered: bool) -> None:
        self.is_buffered = is_buffered
        self._bars: dict[str, TrainingBar] = {}

    def begin_round(self, round_number: int) -> None:
        self._timeline = RoundTimeline(round_number, self.is_buffered)
        self._bars = {subnode: bar for subnode, bar in self._bars.items() if bar.outcome == "in_flight"}
        self._selections: dict[str, Record] = {}

    def add_record(self, record: Record) -> None:
        fields, timeline, destinations = record["fields"], self._timeline, record["destinations"]
        match record["message"]:
            case "Selection":
                self._add_selection(record)
            case "LocalTraining":
                self._add_training(record["source"], fields)
            case "LocalModelUpload" if record["step"] in UPLOAD_STEPS and record.get("counted", True):
                self._add_upload_attempt(record)
            case "UploadLost":
                self._set_outcome(destinations, "in_flight", "lost")
            case "AnalogSum" if fields.get("discarded"):
                self._set_outcome(record["sources"], "arrived", "lost", "the analog sum was too noisy")
            case "Rejected":
                self._set_outcome(destinations, "arrived", "rejected", fields.get("reason", ""))
            case "Left":
                self._set_outcome(destinations, "in_flight", "abandoned", fields.get("reason", ""))
            case "Handover" if fields["outcome"] == "completed":
                self._set_outcome(destinations, "in_flight", "abandoned", "it was handed over")
            case "CellLost":
                subnodes = [subnode for subnode, bar in self._bars.items() if bar.cell == fields["cell"]]
                self._set_outcome(subnodes, "in_flight", "abandoned", "its central node was lost")
            case "Aggregation":
                self._set_outcome(destinations, "arrived", "aggregated")
                timeline.is_complete = True
            case "RoundLost":
                timeline.loss_reason, timeline.is_complete = fields.get("reason", ""), True
            case "Idle" if not destinations:
                timeline.idle_reason, timeline.is_complete = fields.get("reason", ""), True

    def finish_round(self) -> RoundTimeline:
        timeline, selections = self._timeline, [record["fields"] for record in self._selections.values()]
        timeline.bars = sorted(map(self._bars.__getitem__, sort_naturally(self._bars)), key=lambda bar: bar.cell or 0)
        for bar in timeline.bars:
            bar.staleness = timeline.round - bar.instruction_round
        candidate_ids = {subnode for fields in selections for subnode in fields.get("subnodes", ())}
        timeline.unselected = sort_naturally(candidate_ids - self._bars.keys())
        for state in UNAVAILABLE_STATES:
            if subnodes := {subnode for fields in selections for subnode in fields.get(state, ())} - self._bars.keys():
                timeline.unavailable[state] = sort_naturally(subnodes)
        return timeline

    def _add_selection(self, record: Record) -> None:
        cell = parse_cell_number(record["source"])
        if record["source"] in self._selections:  # A round that misses its quorum is repeated.
            busy_ids = set(record["fields"].get("busy", ()))
            self._bars = {id: bar for id, bar in self._bars.items() if bar.cell != cell or id in busy_ids}
        self._selections[record["source"]] = record
        self._bars |= {subnode: TrainingBar(subnode, cell, self._timeline.round) for subnode in record["destinations"]}

    def _add_training(self, subnode: str, fields: Record) -> None:
        bar = self._bars.get(subnode)
        if fields.get("iterations", 0) is None:
            self._timeline.fine_tuning_s[subnode] = fields["training_s"]
        elif not bar or bar.has_trained or bar.outcome != "in_flight":
            self._timeline.catching_up.append(subnode)
        else:
            bar.has_trained, bar.type = True, format_enum_value(fields.get("type", ""))
            bar.resource_block, bar.start_s = fields.get("resource_block"), fields.get("start_s") or 0
            bar.downlink_s, bar.training_s, bar.uplink_s = (fields.get(f"{phase}_s") or 0 for phase in ROUND_PHASES)
            bar.end_s = bar.start_s + bar.downlink_s + bar.training_s + bar.uplink_s

    def _add_upload_attempt(self, record: Record) -> None:
        if (bar := self._bars.get(record["source"])) and bar.outcome == "in_flight":
            bar.retransmissions, bar.mcs = record.get("retransmission", 0), record.get("mcs")
            bar.transport_blocks = record.get("transport_blocks", 0)
            bar.harq_retransmissions = record.get("harq_retransmissions", 0)
            bar.outcome = "in_flight" if record.get("lost") else "arrived"

    def _set_outcome(self, subnodes: list[str], previous_outcome: str, outcome: str, reason: str = "") -> None:
        for bar in filter(None, map(self._bars.get, subnodes)):
            if bar.outcome == previous_outcome:
                bar.outcome, bar.reason = outcome, reason


def _set_times(timeline: RoundTimeline, trace_index: TraceIndex) -> None:
    """Set the start and length of `timeline`, and make the times of its bars relative to that start."""
    ends_s, number = _read_round_ends_s(trace_index.run_directory), timeline.round
    bars = [bar for bar in timeline.bars if bar.has_trained]
    awaited_bars = [bar for bar in bars if bar.has_ended or not timeline.is_buffered]
    start_s = ends_s.get(number - 1)
    if start_s is None:  # A round's row is written when the next one ends.
        new_starts_s = [bar.start_s for bar in bars if not bar.staleness]
        start_s = min(new_starts_s or [bar.end_s for bar in bars], default=0.0)
    last_upload_s = max([start_s, *(bar.end_s for bar in awaited_bars)])
    end_s = ends_s.get(number, last_upload_s)
    if number in ends_s and (finish := _find_finish(trace_index, number)):  # The last row includes any fine-tuning.
        end_s = min(end_s, finish["fields"].get("rounds_ended_s", last_upload_s if timeline.fine_tuning_s else end_s))
        timeline.finalization_s = ends_s[number] - end_s
    timeline.start_s, timeline.length_s = start_s, end_s - start_s
    last_bar = max(awaited_bars, key=lambda bar: bar.end_s, default=None)
    if last_bar and (timeline.is_buffered or any(bar.end_s < last_bar.end_s for bar in awaited_bars)):
        timeline.last_uploader = last_bar.subnode
    for bar in bars:
        bar.start_s, bar.end_s = bar.start_s - start_s, bar.end_s - start_s
    previous_rounds = range(min((bar.instruction_round for bar in bars), default=number), number)
    timeline.previous_starts_s = [(n, ends_s[n - 1] - start_s) for n in previous_rounds if n - 1 in ends_s]


def _find_finish(trace_index: TraceIndex, round_number: int) -> Record | None:
    """Return the Finished event if the run ended after `round_number`, or else None."""
    if round_number != max(_read_round_ends_s(trace_index.run_directory)):
        return None
    records = trace_index.trace.scan_backward(Filter(messages=("Finished", "Selection", "Idle", "Resumed")))
    _, record = next(records, (0, None))
    return record if record and record["message"] == "Finished" else None


def _read_round_ends_s(run_directory: RunDirectory) -> dict[int, float]:
    """Return the emulated time at the end of round 0 and of each round in rounds.csv. The result is shared."""
    status = run_directory.rounds.stat() if run_directory.rounds.exists() else None
    return _parse_round_ends_s(run_directory.path, status and (status.st_size, status.st_mtime_ns))


@lru_cache(1)
def _parse_round_ends_s(path: Path, _file_version: object) -> dict[int, float]:
    return {0: 0.0} | {row["round"]: row.get("emulated_s") or 0.0 for row in read_round_rows(RunDirectory(path))}
