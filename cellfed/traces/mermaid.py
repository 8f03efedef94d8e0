"""Formats a trace as a Mermaid sequence diagram."""

import re
from collections.abc import Iterable, Iterator

from cellfed.traces.describe import describe_delivery, describe_record, format_truncated_list
from cellfed.traces.records import Record, get_sources, parse_cell_number
from cellfed_core.errors import escape_unprintable

ARROWS = {"unicast": "->>", "multicast": "-)", "broadcast": "--)", "analog": "->>"}


def format_mermaid(records: Iterable[Record], _: int) -> Iterator[str]:
    """Yield the diagram lines for `records`. A multicast or broadcast is one arrow to its resource's participant."""
    yield "sequenceDiagram"
    aliases: dict[tuple[bool, str], str] = {}
    current_round = None
    for record in records:
        is_published = record["mode"] in ("multicast", "broadcast")
        is_analog_sum = record["mode"] == "analog"
        endpoints = [(True, "analog sum") if is_analog_sum else (False, record["source"])]
        if record["kind"] == "message":
            endpoints.append(
                (True, _format_resource_name(record)) if is_published else (False, "".join(record["destinations"]))
            )
        for endpoint in endpoints:
            if endpoint not in aliases:
                aliases[endpoint] = f"n{len(aliases)}"
                yield f"    participant {aliases[endpoint]} as {_escape_mermaid(endpoint[1])}"
        source = aliases[endpoints[0]]
        if record["round"] != current_round:
            current_round = record["round"]
            yield f"    Note over n0: round {current_round}"
        label = f"{record['step']} {record['message']}".strip()
        if record["destinations"] and (is_published or record["kind"] == "event"):
            label += f" for {format_truncated_list(record['destinations'], 3)}"
        if is_analog_sum:
            label += f" from {format_truncated_list(get_sources(record), 3)}"
        if details := describe_record(record):
            label += f" ({details})"
        if record["kind"] == "event":
            yield f"    Note over {source}: {_escape_mermaid(label)}"
        else:
            arrow = "-x" if record.get("lost") else ARROWS[record["mode"]]
            yield f"    {source}{arrow}{aliases[endpoints[1]]}: {_escape_mermaid(label)}"


def _format_resource_name(record: Record) -> str:
    cell = parse_cell_number(record["source"])
    return describe_delivery(record) if cell is None else f"cell {cell} {describe_delivery(record)}"


def _escape_mermaid(text: str) -> str:
    """Escape `text` with entity codes, so that it cannot end a line, start a comment or open a tag."""
    return re.sub(r"[^\w .,()-]", lambda match: f"#{ord(match[0])};", escape_unprintable(text))
