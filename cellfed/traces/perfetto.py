"""Formats a trace in the Trace Event format, for ui.perfetto.dev and chrome://tracing."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from cellfed.traces.records import ROUND_PHASES, Record, get_sources

SIGNALLING_PID, RADIO_PID = 1, 2
PROCESSES = {SIGNALLING_PID: "Signalling (the run's clock)", RADIO_PID: "Rounds (emulated time)"}
MARKER_DURATION_US = 1
TraceEvent = dict[str, Any]


def format_perfetto(records: Iterable[Record], _: int) -> Iterator[str]:
    """Yield the lines of the JSON document for `records`."""
    yield '{"displayTimeUnit":"ms","traceEvents":['
    for index, event in enumerate(_generate_events(records)):
        yield ("," if index else "") + json.dumps(event, separators=(",", ":"))
    yield "]}"


def _generate_events(records: Iterable[Record]) -> Iterator[TraceEvent]:
    for process, name in PROCESSES.items():
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
    threads: dict[tuple[int, str], int] = {}
    for process, node, event in _generate_node_events(records):
        if (process, node) not in threads:
            threads[process, node] = thread = len(threads) + len(PROCESSES) + 1
            yield {"ph": "M", "name": "thread_name", "pid": process, "tid": thread, "args": {"name": node}}
        yield {**event, "pid": process, "tid": threads[process, node]}


def _generate_node_events(records: Iterable[Record]) -> Iterator[tuple[int, str, TraceEvent]]:
    flow_id, next_free_us = 0, 0
    for record in records:
        # Records often have equal timestamps. Make them unique, so that each flow arrow binds to the correct slice.
        timestamp_us = max(round(record["time"] * 1e6), next_free_us)
        next_free_us = timestamp_us + 2 * MARKER_DURATION_US
        name, source = f"{record['step']} {record['message']}".strip(), record["source"]
        category = record["mode"] or "event"
        marker = {"ph": "X", "name": name, "cat": category, "ts": timestamp_us, "dur": MARKER_DURATION_US}
        yield SIGNALLING_PID, source, {**marker, "args": record}
        for destination in record["destinations"] if record["kind"] == "message" else ():
            flow_id += 1
            arrow = {"name": name, "cat": record["mode"], "id": flow_id}
            yield SIGNALLING_PID, source, {**arrow, "ph": "s", "ts": timestamp_us}
            arrival_marker = {**marker, "ts": timestamp_us + MARKER_DURATION_US, "args": {"source": source}}
            yield (SIGNALLING_PID, destination, arrival_marker)
            yield SIGNALLING_PID, destination, {**arrow, "ph": "f", "bp": "e", "ts": timestamp_us + MARKER_DURATION_US}
        for other_source in get_sources(record)[1:]:
            yield SIGNALLING_PID, other_source, {**marker, "args": {"with": source}}
        if record["message"] == "LocalTraining":
            yield from ((RADIO_PID, source, phase) for phase in _generate_phase_events(record))


def _generate_phase_events(record: Record) -> Iterator[TraceEvent]:
    fields = record["fields"]
    start_us = round((fields.get("start_s") or 0) * 1e6)
    arguments = {"round": record["round"], "resource_block": fields.get("resource_block")}
    for phase in ROUND_PHASES:
        if duration_us := int((fields.get(f"{phase}_s") or 0) * 1e6):
            yield {"ph": "X", "name": phase, "cat": "round", "ts": start_us, "dur": duration_us, "args": arguments}
            start_us += duration_us
