"""The history of one subnode: its model type, membership, measurements and key events."""

import math
from array import array
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Generic, TypeVar

from cellfed.traces.describe import describe_record
from cellfed.traces.records import Record, format_enum_value

Value = TypeVar("Value")

KEY_EVENTS = {
    "Moved": "It moved",
    "AnomalyReport": "It reported a jump in its loss",
    "Rejected": "What it sent was left out",
    "Left": "It was no longer a member",
    "UploadLost": "Its upload was lost",
    "StateLost": "It reconnected without its state",
    "RowsChanged": "Its rows changed",
    "Returned": "It reconnected",
    "Handover": "Handover",
    "DriftReport": "It reported drift",
    "ActivationReport": "Its active model changed",
}


class ChangeLog(Generic[Value]):
    """A rarely changing value, indexed by round. The last value set in a round applies to that round."""

    def __init__(self) -> None:
        self.entries: list[tuple[int, Value]] = []

    def set_value(self, round_number: int, value: Value) -> None:
        """Set `value` from `round_number` onwards, replacing any later entries."""
        self.discard_after(round_number - 1)
        if not self.entries or self.entries[-1][1] != value:
            self.entries.append((round_number, value))

    def get_entry(self, round_number: int) -> tuple[int, Value] | None:
        """Return (start round, value) of the entry in effect in `round_number`, or None."""
        index = bisect_right(self.entries, round_number, key=itemgetter(0))
        return self.entries[index - 1] if index else None

    def discard_after(self, round_number: int) -> None:
        """Discard the entries after `round_number`."""
        del self.entries[bisect_right(self.entries, round_number, key=itemgetter(0)) :]


@dataclass
class MetricSeries:
    """One metric's measurements, stored in typed arrays because a long run has millions."""

    stages: "array[int]" = field(default_factory=lambda: array("i"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


class SubnodeHistory:
    """The type changes, membership, measurements and key events of one subnode."""

    def __init__(self) -> None:
        self._type_changes: list[tuple[int, int, str]] = []
        """The stage, round and new type of each type change."""
        self.measured_types = ChangeLog[str]()
        """The type of the measured model, indexed by stage."""
        self.membership = ChangeLog[bool]()
        self.series: dict[str, MetricSeries] = defaultdict(MetricSeries)
        self.key_events: list[dict[str, Any]] = []
        self._last_instruction = (0, "")

    @property
    def types(self) -> list[tuple[int, str]]:
        """The rounds in which the model type changed, each with the type at the end of that round."""
        changes = ChangeLog[str]()
        for _, round_number, model_type in self._type_changes:
            changes.set_value(round_number, model_type)
        return changes.entries

    def get_type_in_round(self, round_number: int) -> str:
        """Return the model type at the end of `round_number`, or "" if none was assigned."""
        newest_first = reversed(self._type_changes)
        return next((model_type for _, start_round, model_type in newest_first if start_round <= round_number), "")

    def is_member_in_stage(self, stage: int) -> bool:
        """Return whether the subnode was a member in `stage`."""
        entry = self.membership.get_entry(stage)
        return bool(entry and entry[1])

    def record_type(self, record: Record, stage: int, model_type: str) -> None:
        """Record that `record` assigned `model_type` in `stage`."""
        if not self._type_changes or self._type_changes[-1][2] != model_type:
            self._type_changes.append((stage, record["round"], model_type))
        if record["message"] == "TrainingInstruction":
            self._last_instruction = stage, model_type

    def record_measurement(self, stage: int, metrics: dict[str, float | None]) -> None:
        """Append the `metrics` measured in `stage`."""
        self.membership.set_value(stage, True)
        self.measured_types.set_value(stage, self._last_instruction[1])
        for name, value in metrics.items():
            series = self.series[name]
            series.stages.append(stage)
            series.values.append(math.nan if value is None else value)

    def record_key_event(self, offset: int, record: Record, stage: int) -> None:
        """Add `record`, at byte `offset` and in `stage`, to `key_events` if it has a description."""
        if text := _describe_key_event(record):
            event = {"at": offset, "round": record["round"], "stage": stage, "message": record["message"], "text": text}
            self.key_events.append(event | {"after_measuring": self._last_instruction[0] == stage})

    def discard_after(self, last_stage: int) -> None:
        """Discard all history after `last_stage`."""
        for changes in (self.measured_types, self.membership):
            changes.discard_after(last_stage)
        for series in self.series.values():
            index = bisect_right(series.stages, last_stage)
            del series.stages[index:], series.values[index:]
        self.key_events = [event for event in self.key_events if event["stage"] <= last_stage]
        self._type_changes = [change for change in self._type_changes if change[0] <= last_stage]
        self._last_instruction = (0, "")


def _describe_key_event(record: Record) -> str:
    name, fields = record["message"], record["fields"]
    if name == "TypeDecision":
        previous_type, new_type = format_enum_value(fields.get("previous") or ""), format_enum_value(fields.get("type"))
        if not previous_type:
            return f"It attached as {new_type}."
        return f"It switched to {new_type} after a test (trigger: {fields.get('trigger')})." * (
            previous_type != new_type
        )
    if name == "ActivationReport":  # Every retraining activates or rejects candidates; only the exceptions are listed.
        is_exception = any(word in str(fields.get("outcome")) for word in ("FALLBACK_TO", "ROLLED_BACK"))
        return f"{KEY_EVENTS[name]}: {describe_record(record)}." * is_exception
    if name == "Moved":
        return f"{KEY_EVENTS[name]} to {fields.get('surroundings')}."
    details = describe_record(record) if record["kind"] == "event" else ""
    return f"{KEY_EVENTS[name]}{': ' * bool(details)}{details}."
