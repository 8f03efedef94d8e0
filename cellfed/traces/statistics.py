"""Statistics that require a full pass over the trace: the traffic and each subnode's history.

Records are grouped by stage. A record's stage is its round until that round's aggregation, and the next round
afterwards, as in rounds.csv and the checkpoints. The final delivery therefore has the stage last round + 1.
"""

import time
from collections import defaultdict
from typing import Any

from cellfed.traces.cells import CELL_EVENTS, CellHistory
from cellfed.traces.describe import describe_record
from cellfed.traces.history import KEY_EVENTS, SubnodeHistory
from cellfed.traces.reader import TraceFile
from cellfed.traces.records import (
    TYPE_ASSIGNING_MESSAGES,
    Record,
    get_assigned_type,
    list_selection_members,
    list_subnode_endpoints,
)
from cellfed.traces.traffic import TrafficCounters
from cellfed_core.tracing.writer import format_central_name

RUN_EVENTS = {
    "Tuning": "Training settings were chosen",
    "Retraining": "Retraining began",
    "RoundLost": "The round was lost",
}


class TraceStatistics:
    """Traffic, subnode histories and cell events, accumulated incrementally from a trace."""

    def __init__(self) -> None:
        self.offset, self.is_behind = 0, False
        self.traffic = TrafficCounters()
        self.histories: dict[str, SubnodeHistory] = defaultdict(SubnodeHistory)
        self.cells = CellHistory()
        self.measured_stages: set[int] = set()
        self.mixing_rounds: set[int] = set()
        self.run_events: list[dict[str, Any]] = []
        """The decisions about the whole run: changed training settings, retraining and lost rounds."""
        self.prequential_means: dict[int, float] = {}
        """The mean metric on new rows before training on them, by stage."""
        self._last_aggregated_round, self._has_finished = 0, False
        self._selected_by: dict[str, str] = {}
        """The central node that last listed each subnode as a member."""

    def read_new_records(self, trace: TraceFile, budget_s: float = float("inf")) -> None:
        """Read `trace` from `offset` for at most `budget_s`, so that a large trace can be displayed incrementally."""
        deadline = time.monotonic() + budget_s
        for offset, record in trace.scan_forward(start=self.offset):
            if time.monotonic() > deadline and offset > self.offset:
                self.offset, self.is_behind = offset, True
                return
            self._add_record(offset, record)
        self.offset, self.is_behind = trace.end_offset, False

    def _add_record(self, offset: int, record: Record) -> None:
        name, round_number = record["message"], record["round"]
        if self._has_finished and name != "Resumed":  # shutdown messages are sent after the summary is written
            return
        stage = round_number if round_number > self._last_aggregated_round else self._last_aggregated_round + 1
        if record["kind"] == "message":
            self.traffic.add_record(record, stage)
        else:
            self._add_event(record, stage)
        if name in RUN_EVENTS:
            text = f"{RUN_EVENTS[name]}: {describe_record(record)}."
            self.run_events.append({"at": offset, "round": round_number, "text": text})
        elif name in CELL_EVENTS:
            self.cells.add_record(offset, record, stage)
        elif name == "Measurement":
            self.histories[record["source"]].record_measurement(stage, record["fields"].get("metrics", {}))
            self.measured_stages.add(stage)
        elif name in TYPE_ASSIGNING_MESSAGES and (model_type := get_assigned_type(record)):
            self.histories[record["destinations"][0]].record_type(record, stage, model_type)
        if name in KEY_EVENTS or name == "TypeDecision":
            for subnode in list_subnode_endpoints(record):
                self.histories[subnode].record_key_event(offset, record, stage)

    def _add_event(self, record: Record, stage: int) -> None:
        match record["message"]:
            case "Selection":
                members = set(list_selection_members(record))
                central: str = record["source"]
                self._selected_by |= dict.fromkeys(members, central)
                for subnode in members | self.histories.keys():
                    if self._selected_by.get(subnode, central) == central:
                        self.histories[subnode].membership.set_value(stage, subnode in members)
            case "Left" | "Returned":
                for subnode in record["destinations"]:
                    self.histories[subnode].membership.set_value(stage, record["message"] == "Returned")
            case "CellLost":  # rounds.csv excludes a lost cell's subnodes in that round, even if already aggregated
                # The row is already written if the final measurements have begun.
                lost_stage = stage if stage in self.measured_stages else record["round"]
                lost_central = format_central_name(record["fields"]["cell"])
                for subnode in (subnode for subnode, central in self._selected_by.items() if central == lost_central):
                    self.histories[subnode].membership.set_value(lost_stage, False)
            case "Handover" if record["fields"]["outcome"] == "completed":
                self.histories[record["destinations"][0]].membership.set_value(stage, True)
                self._selected_by.pop(record["destinations"][0], None)
            case "PrequentialScore":
                self.prequential_means[stage] = record["fields"]["mean"]
            case "Mixing":
                self.mixing_rounds.add(record["round"])
            case "Aggregation" | "RoundLost":
                self._last_aggregated_round = record["round"]
            case "Finished":
                self._has_finished = True
            case "Resumed":
                self._discard_after(record["fields"].get("finished_rounds", 0))

    def _discard_after(self, last_stage: int) -> None:
        self._last_aggregated_round, self._has_finished = last_stage, False
        self.traffic.discard_after(last_stage)
        self.run_events = [event for event in self.run_events if event["round"] <= last_stage]
        self.prequential_means = {stage: mean for stage, mean in self.prequential_means.items() if stage <= last_stage}
        self.cells.discard_after(last_stage)
        self.mixing_rounds = {round_number for round_number in self.mixing_rounds if round_number <= last_stage}
        self.measured_stages = {stage for stage in self.measured_stages if stage <= last_stage}
        for history in self.histories.values():
            history.discard_after(last_stage)
