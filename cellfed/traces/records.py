"""The names that occur in trace records, and accessors for a record's fields."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from cellfed_core.storage.migrations.trace import REMOVED_MESSAGES
from cellfed_core.tracing.writer import MANAGER_NODE_NAME, is_central

Record = dict[str, Any]

REQUIRED_KEYS = {
    "kind", "time", "round", "message", "step", "source", "destinations", "mode", "group", "bytes", "fields",
}  # fmt: skip
DELIVERY_MODES = ("unicast", "multicast", "broadcast")
ROUND_PHASES = ("downlink", "training", "uplink")
UNAVAILABLE_STATES = {"busy": "still training", "out_of_energy": "out of energy", "in_outage": "in outage"}
"""The fields of a Selection event that list members who were not candidates, each with its display text."""
TYPE_ASSIGNING_MESSAGES = ("TrainingInstruction", "Admission", "TypeDecision")
GLOBAL_METRIC = "global_metric"
CATCH_UP_STEP = "S1105"
EVENT_NAMES = (
    *("Started", "Resumed", "Selection", "LocalTraining", "Aggregation", "Mixing", "TypeDecision", "Tuning"),
    *("Rejected", "Left", "Returned", "Moved", "Waiting", "UploadLost", "RoundLost", "Attack", "Finished"),
    *("JoinFailed", "JoinRefused", "RowsChanged", "StateLost", "Noise", "Unmasking", "Revoked"),
    *("Positions", "Handover", "CellLost", "CellJoined", "CellsCombined"),
    *("Idle", "Retraining", "PrequentialScore"),
)
RELAY_MESSAGES = ("LocalModelRelay", "HandoverRequest", "HandoverAcknowledgement", "HandoverComplete", "ContextRelease")
"""Messages to and from the management node that name a subnode in their fields."""
ANALOG_SUM = "AnalogSum"
"""A message without an envelope. Its mode is `analog`, and `sources` lists its simultaneous senders."""


def list_record_names() -> list[str]:
    """Return the sorted names of all messages and events."""
    from cellfed_core.protocol.pb import Envelope

    bodies = Envelope.DESCRIPTOR.oneofs_by_name["body"].fields
    body_names = (body.message_type.name for body in bodies if body.message_type)
    return sorted({*body_names, *EVENT_NAMES, *REMOVED_MESSAGES, ANALOG_SUM})


def get_sources(record: Record) -> list[str]:
    """Return the senders of `record`; only an analog sum has several."""
    sources: list[str] = record.get("sources") or [record["source"]]
    return sources


def list_subnode_endpoints(record: Record) -> list[str]:
    """Return the ids of the subnodes among the senders and destinations of `record`."""
    endpoints = (*get_sources(record), *record["destinations"])
    return [node for node in endpoints if node != MANAGER_NODE_NAME and not is_central(node)]


def find_central_endpoint(record: Record) -> str | None:
    """Return the id of the central node that sent or received `record`, or None."""
    return next(filter(is_central, (record["source"], *record["destinations"][:1])), None)


def parse_cell_number(central_id: str) -> int | None:
    """Return the cell number in `central_id`, or None for a single central node that serves all cells."""
    return int(digits) if (digits := central_id.rpartition("-")[2]).isdecimal() else None


def get_relayed_subnode(record: Record) -> str | None:
    """Return the subnode whose upload, personalized model or handover `record` relays to or from the manager."""
    return record["fields"].get("subnode") if record["message"] in RELAY_MESSAGES else record.get("owner")


def list_selection_members(selection: Record) -> list[str]:
    """Return the ids of all members in the Selection event `selection`, including busy and energy-depleted ones."""
    fields = selection["fields"]
    candidates = fields.get("subnodes", selection["destinations"])
    return [*candidates, *(subnode for state in UNAVAILABLE_STATES for subnode in fields.get(state, ()))]


def get_assigned_type(record: Record) -> str:
    """Return the model type that `record`, one of TYPE_ASSIGNING_MESSAGES, assigns to a subnode.

    Return "" for a catch-up instruction, whose type only identifies the starting model.
    """
    is_catch_up = record["message"] == "TrainingInstruction" and record["step"] == CATCH_UP_STEP
    return "" if is_catch_up else format_enum_value(record["fields"].get("type", ""))


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Return `names` sorted with embedded numbers compared by value."""
    from cellfed_core.data.readers.table import (
        compute_natural_sort_key,  # imported lazily: it loads NumPy, which would slow down command startup
    )

    return sorted(names, key=compute_natural_sort_key)


def format_enum_value(value: object) -> str:
    """Return `value` in lower case without its enum prefix: `MODEL_TYPE_GLOBAL` and `global` both give `global`."""
    return _format_enum_name(str(value))


@lru_cache(256)
def _format_enum_name(text: str) -> str:
    return re.sub(r"^(MODEL_TYPE|PART|TRIAL|COMPRESSION|RESULT_FORM|STATISTIC)_", "", text).lower().replace("_", " ")
