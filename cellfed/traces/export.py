"""Implements `cellfed trace`: reads, filters and writes a trace in one pass."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path

from cellfed.traces.explain import read_run_settings
from cellfed.traces.filters import Filter
from cellfed.traces.mermaid import format_mermaid
from cellfed.traces.pcapng import build_tshark_command, format_pcapng
from cellfed.traces.perfetto import format_perfetto
from cellfed.traces.reader import MATCH_ALL, TraceFile, follow_trace, read_trace
from cellfed.traces.records import Record, list_record_names, sort_naturally
from cellfed.traces.text import format_jsonl, format_ladder, format_table
from cellfed_core.errors import CellfedError, escape_unprintable, suggest_choice
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.tracing.writer import format_central_name

Formatter = Callable[[Iterable[Record], int], Iterator[str] | Iterator[bytes]]
FORMATS: dict[str, Formatter] = {
    "table": format_table,
    "ladder": format_ladder,
    "jsonl": format_jsonl,
    "mermaid": format_mermaid,
    "perfetto": format_perfetto,
    "pcapng": format_pcapng,
}
PIPE_WIDTHS = {"ladder": 120, "table": 200}
MAX_FIXED_LANES = 8


def export_trace(
    run_directory: RunDirectory, trace_filter: Filter, format_name: str, output: Path | None, follow: bool
) -> None:
    """Write the records of `run_directory` that match `trace_filter` to `output`, or stdout, as `format_name`.

    If `follow` is set, keep reading while the run is live.
    """
    if format_name not in FORMATS:
        raise CellfedError(f"unknown format {format_name!r}; {suggest_choice(format_name, FORMATS)}")
    for name in trace_filter.messages:
        if name not in list_record_names() and not any(
            TraceFile(run_directory.trace).iter_records(Filter(messages=[name]))
        ):
            raise CellfedError(f"no message or event is called {name!r}; {suggest_choice(name, list_record_names())}")
    on_terminal = output is None and sys.stdout.isatty()
    if format_name == "pcapng" and on_terminal:
        raise CellfedError("pcapng is binary; name a file with --output")
    reject_run_file_output(output, run_directory)
    width = shutil.get_terminal_size().columns if on_terminal else PIPE_WIDTHS.get(format_name, 0)
    records = (
        follow_trace(run_directory, trace_filter, lambda: stream.flush())
        if follow
        else read_trace(run_directory, trace_filter)
    )
    with output.open("wb") if output else nullcontext(sys.stdout.buffer) as stream:
        first_record = next(records, None)
        formatter = (
            partial(format_ladder, fixed_lanes=_list_central_lanes(run_directory))
            if format_name == "ladder"
            else FORMATS[format_name]
        )
        for chunk in formatter(chain([first_record] if first_record else [], records), width):
            stream.write(chunk if isinstance(chunk, bytes) else f"{chunk}\n".encode())
        stream.flush()
    trace = TraceFile(run_directory.trace)
    if first_record is None:
        _print_notice(_explain_empty_output(trace, trace_filter))
    if trace.end_offset < trace.size and not run_directory.is_live():
        _print_notice(f"the last line of {run_directory.trace} is truncated and is skipped")
    if format_name == "pcapng" and output:
        _print_notice(f"decode it with: {build_tshark_command(output)}")


def _list_central_lanes(run_directory: RunDirectory) -> list[str]:
    """Return the central nodes with a fixed ladder lane. Above MAX_FIXED_LANES, lanes are added on first use."""
    count = read_run_settings(run_directory).get("federation", {}).get("central_nodes", 1)
    return [format_central_name(cell) for cell in range(count)] if 1 < count <= MAX_FIXED_LANES else []


def reject_run_file_output(output: Path | None, run_directory: RunDirectory) -> None:
    """Raise CellfedError if writing `output` would overwrite a file of `run_directory`."""
    run_files = (
        run_directory.trace,
        run_directory.scenario,
        run_directory.rounds,
        run_directory.measurements,
        run_directory.status,
        run_directory.summary,
    )
    if output and output.exists() and any(path.exists() and output.samefile(path) for path in run_files):
        raise CellfedError(f"{output} is a file of the run; choose another --output")


def _explain_empty_output(trace: TraceFile, trace_filter: Filter) -> str:
    for node in trace_filter.nodes:
        if not any(trace.iter_records(Filter(nodes=[node]))):
            return f"nothing matches: {describe_unknown_node(trace, node)}"
    return (
        "the trace is empty"
        if trace_filter == MATCH_ALL
        else f"nothing matches in rounds 0 to {trace.read_last_round()}"
    )


def describe_unknown_node(trace: TraceFile, node: str) -> str:
    """Return an error message that `node` is not in `trace`, with a spelling suggestion."""
    requests = trace.iter_records(Filter(messages=["JoinRequest"]))
    joined = {name for record in requests for name in (record["source"], *record["destinations"])}
    hint = f"; {suggest_choice(node, sort_naturally(joined))}" if joined else ""
    return f"the trace has no node {node!r}{hint}"


def _print_notice(text: str) -> None:
    print(f"cellfed: {escape_unprintable(text)}", file=sys.stderr)
