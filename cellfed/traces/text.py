"""Text formats of a trace. Each record is formatted as it is read, so they can follow a live run."""

import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence

import orjson
from rich.cells import cell_len, set_cell_size

from cellfed.traces.describe import (
    describe_delivery,
    describe_record,
    format_byte_count,
    format_count,
    format_truncated_list,
)
from cellfed.traces.records import (
    Record,
    find_central_endpoint,
    get_sources,
    list_subnode_endpoints,
    parse_cell_number,
    sort_naturally,
)
from cellfed_core.errors import escape_unprintable
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, MANAGER_NODE_NAME, is_central

RADIO_LANE_WIDTH = 22
BACKHAUL_LANE_WIDTH = 4
STROKES = {"unicast": "─", "multicast": "═", "broadcast": "≈", "analog": "∿"}
MAX_NAME_WIDTH = 24
MAX_LISTED_RECEIVERS = 16
NARROW_TERMINAL_WIDTH = 100


def format_jsonl(records: Iterable[Record], _: int) -> Iterator[str]:
    """Yield one JSON line for each of `records`."""
    for record in records:
        line = orjson.dumps(record).decode()
        # JSON allows some unescaped control characters that a terminal would interpret.
        yield line if line.isprintable() else json.dumps(record, separators=(",", ":"))


def format_table(records: Iterable[Record], width: int) -> Iterator[str]:
    """Yield a heading and one table row for each of `records`, for a terminal of `width` columns."""
    is_narrow = width < NARROW_TERMINAL_WIDTH

    def format_row(time: str, round_: str, step: str, route: str, message: str, mode: str, size_text: str) -> str:
        if is_narrow:
            return f"{time:>7} {round_:>3} {step:<5} {_pad_to_width(route, 21)} {message:<22} {mode}"
        return f"{time:>8} {round_:>5} {step:<5} {_pad_to_width(route, 29)} {message:<22} {mode:<17} {size_text:>8}"

    heading = format_row("time", "rnd" if is_narrow else "round", "step", "from > to", "message", "mode", "bytes")
    yield _append_details(heading, "" if is_narrow else "details", width)
    for record in records:
        endpoints = filter(None, (_format_node_list(get_sources(record)), _format_node_list(record["destinations"])))
        is_message = record["kind"] == "message"
        line = format_row(
            f"{record['time']:.3f}",
            str(record["round"]),
            escape_unprintable(record["step"]),
            escape_unprintable(
                " > ".join(_abbreviate_node(endpoint) if is_narrow else endpoint for endpoint in endpoints)
            ),
            escape_unprintable(record["message"]),
            escape_unprintable(describe_delivery(record)) if is_message else "event",
            format_byte_count(record["bytes"]) if is_message else "",
        )
        yield _append_details(line, "" if is_narrow else describe_record(record), width)


def format_ladder(records: Iterable[Record], width: int, fixed_lanes: Sequence[str] = ()) -> Iterator[str]:
    """Yield a ladder diagram of `records`, for a terminal of `width` columns.

    All subnodes share the first lane and each row is labelled with its subnode, so the width does not depend on their
    number. A central node that is not in `fixed_lanes` gets a lane when it first appears.
    """
    centrals = list(fixed_lanes)
    name_width, current_round = len("12 subnodes"), None
    for record in records:
        subnodes = list_subnode_endpoints(record)
        name = escape_unprintable(_format_node_list(subnodes))
        has_layout_changed = name_width < min(cell_len(name), MAX_NAME_WIDTH)
        name_width = min(cell_len(name), MAX_NAME_WIDTH) if has_layout_changed else name_width
        if (central := find_central_endpoint(record)) and central not in centrals:
            centrals = sort_naturally([*centrals, central])
            has_layout_changed = has_layout_changed or central != CENTRAL_NODE_NAME
        if has_layout_changed or record["round"] != current_round:
            yield from [""] * (current_round is not None)
            current_round = record["round"]
            title = f"round {current_round}"
            yield f"{title:<{name_width + 7}} subnodes{_format_server_headings(centrals or [CENTRAL_NODE_NAME])}"
        margin = (
            f"{record['time']:7.3f} {escape_unprintable(record['step']):<5} "
            f"{' ' * (name_width - cell_len(name))}{name} "
        )
        line = f"{margin}{_draw_lanes(record, centrals or [CENTRAL_NODE_NAME])} {escape_unprintable(record['message'])}"
        size_text = format_byte_count(record["bytes"]) if record["kind"] == "message" else ""
        details = ", ".join(filter(None, (describe_record(record), size_text)))
        if len(subnodes) <= 1 and record["message"] != "GroupNumber":
            yield _append_details(line, details, width)
            continue
        # Wrap a row with many subnodes onto continuation lines, so that ids and group numbers are not truncated.
        yield line
        receivers = format_truncated_list(sort_naturally(subnodes), MAX_LISTED_RECEIVERS)
        continuation = details if record["message"] == "GroupNumber" else f"{details}: {receivers}".removeprefix(": ")
        indent = " " * cell_len(margin) + "│   "
        text_width = max(width - len(indent), 30)
        wrapped_lines = textwrap.wrap(escape_unprintable(continuation), text_width, break_on_hyphens=False)
        yield from (indent + wrapped_line for wrapped_line in wrapped_lines)


def _format_server_headings(centrals: list[str]) -> str:
    if centrals == [CENTRAL_NODE_NAME]:
        return f"{CENTRAL_NODE_NAME:>{RADIO_LANE_WIDTH + 3}}  {MANAGER_NODE_NAME}"
    cell_labels = "".join(f"{parse_cell_number(central)!s:<{BACKHAUL_LANE_WIDTH + 1}}" for central in centrals)
    return f"{CENTRAL_NODE_NAME:>{RADIO_LANE_WIDTH - 1}} {cell_labels}{MANAGER_NODE_NAME}"


def _draw_lanes(record: Record, centrals: list[str]) -> str:
    columns = {
        node: RADIO_LANE_WIDTH + 1 + index * (BACKHAUL_LANE_WIDTH + 1)
        for index, node in enumerate([*centrals, MANAGER_NODE_NAME])
    }
    row = [" "] * (columns[MANAGER_NODE_NAME] + 1)
    for column in (0, *columns.values()):
        row[column] = "│"
    start = columns.get(record["source"], 0)
    if record["kind"] == "event":
        row[start] = "●"
        return "".join(row)
    end = columns.get(record["destinations"][0], 0) if record["destinations"] else 0
    left, right = sorted((start, end))
    stroke = STROKES.get(record["mode"], "─")
    label = "" if left else f" {escape_unprintable(describe_delivery(record))} "
    shaft = label.center(min(RADIO_LANE_WIDTH, right - left - 1) - 1, stroke).ljust(right - left - 2, stroke)
    if start < end:
        row[start:end] = f"├{shaft}{'x' if record.get('lost') else '►'}"
    else:
        row[end + 1 : start + 1] = f"◄{shaft}┤"
    return "".join(row)


def _abbreviate_node(node: str) -> str:
    return node.replace("-node", "") if node == MANAGER_NODE_NAME or is_central(node) else node


def _format_node_list(nodes: list[str]) -> str:
    return format_count(len(nodes), "subnode") if len(nodes) > 1 else "".join(nodes)


def _pad_to_width(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))


def _append_details(line: str, details: str, width: int) -> str:
    """Append `details` to `line`, truncating only `details` to fit `width`."""
    available_width, details = width - cell_len(line) - 2, escape_unprintable(details)
    if cell_len(details) > available_width:
        details = set_cell_size(details, available_width - 1) + "…" if available_width >= 8 else ""
    return f"{line}  {details}".rstrip()
