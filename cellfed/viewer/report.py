"""Renders a run as a single HTML file, with the viewer's scripts, styles and data embedded."""

import base64
import hashlib
import html
from itertools import islice
from pathlib import Path

import orjson

from cellfed.traces.filters import Filter
from cellfed.traces.reader import open_trace
from cellfed.viewer import STATIC_DIRECTORY
from cellfed.viewer.learning import Document
from cellfed.viewer.run_view import RunView
from cellfed_core.storage.run_directory import RunDirectory, read_document

MAX_EXPLAINED_SUBNODES = 64
MAX_LADDER_ROWS = 300

PAGE_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src data:; script-src data: '{digest}'">
<title>{title} · cellfed report</title>
<link rel="stylesheet" href="{style}">
<script type="application/json" id="data">{data}</script>
<script type="importmap">{modules}</script>
<script type="module" src="{main}"></script>
<body class="report"></body>
</html>
"""


def render_report(run_directory: RunDirectory) -> str:
    """Return the self-contained HTML report of `run_directory`."""
    modules = {path.name: _encode_data_url(path, "text/javascript") for path in sorted(STATIC_DIRECTORY.glob("*.js"))}
    main_module = modules.pop("report.js")
    import_map = orjson.dumps({"imports": modules})
    return PAGE_TEMPLATE.format(
        digest=f"sha256-{base64.b64encode(hashlib.sha256(import_map).digest()).decode()}",
        title=html.escape(run_directory.path.resolve().name),
        style=_encode_data_url(STATIC_DIRECTORY / "style.css", "text/css"),
        # Escape "<", so that the data cannot close its script element.
        data=orjson.dumps(_build_report_data(run_directory)).decode().replace("<", "\\u003c"),
        modules=import_map.decode(),
        main=main_module,
    )


def _encode_data_url(path: Path, media_type: str) -> str:
    """Return `path` as a data URL. Relative imports cannot resolve there, so they are rewritten for the import map."""
    content = path.read_bytes().replace(b'from "./', b'from "')
    return f"data:{media_type};charset=utf-8;base64,{base64.b64encode(content).decode()}"


def _build_report_data(run_directory: RunDirectory) -> Document:
    has_started = open_trace(run_directory).read_last_round() > 0
    view = RunView(run_directory)
    round_document = view.build_round_document(None) if has_started else None
    if round_document:
        lines = view.trace_index.iter_round_records(round_document["round"], Filter())
    else:
        lines = view.trace_index.trace.scan_forward()
    explained_ids = view.trace_index.subnodes[:MAX_EXPLAINED_SUBNODES] if has_started else []
    return {
        "overview": view.build_overview(),
        "summary": read_document(run_directory.summary) if run_directory.summary.exists() else None,
        "learning": view.build_full_learning_document(),
        "round": round_document,
        "map": view.build_map_document(None, None) if has_started else None,
        "rows": [view.build_record_row(*line) for line in islice(lines, MAX_LADDER_ROWS)],
        "has_more_rows": any(lines),
        "explanations": [view.build_explanation(subnode, None) for subnode in explained_ids],
        "scenario": run_directory.scenario.read_text(encoding="utf-8") if run_directory.scenario.exists() else "",
    }
