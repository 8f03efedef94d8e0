"""Commands that read a run's trace. None of them needs a cluster."""

from pathlib import Path
from typing import Annotated

import typer

from cellfed.cli.options import RunArgument

app = typer.Typer()

RoundsOption = Annotated[str | None, typer.Option("--round", metavar="N[-M]", help="A round or a range: 3, 3-7, 3-.")]


@app.command()
def trace(
    run: RunArgument = None,
    output_format: Annotated[
        str, typer.Option("--format", metavar="FORMAT", help="table, ladder, jsonl, mermaid, perfetto or pcapng.")
    ] = "table",
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep reading until the run has ended.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to a file.")] = None,
    node: Annotated[list[str] | None, typer.Option(metavar="ID", help="Sent by, sent to or about this node.")] = None,
    rounds: RoundsOption = None,
    message: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A message or event name.")] = None,
    mode: Annotated[list[str] | None, typer.Option(metavar="NAME", help="unicast, multicast or broadcast.")] = None,
    step: Annotated[list[str] | None, typer.Option(metavar="LABEL", help="A step or a range: S1101-S1107.")] = None,
    radio_only: Annotated[bool, typer.Option("--radio-only", help="Exclude the management node.")] = False,
) -> None:
    """Show or export a run's messages. Repeat a filter to allow several values."""
    from cellfed.traces.export import export_trace
    from cellfed.traces.filters import Filter
    from cellfed_core.storage.run_directory import RunDirectory

    trace_filter = Filter.parse_options(node or (), rounds, message or (), mode or (), step or (), radio_only)
    export_trace(RunDirectory.find_existing(run), trace_filter, output_format, output, follow)


@app.command()
def view(
    directories: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUN]...", help="A run, two runs to compare, or a study; by default the newest."),
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 selects a free port.")] = 8080,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An additional host name that browsers may use.")
    ] = None,
) -> None:
    """Serve a run's ladder and charts to a browser, live or finished, or a study's curves and tables."""
    from cellfed.viewer.catalog import RunCatalog
    from cellfed.viewer.server import serve_viewer

    serve_viewer(RunCatalog(directories or []), host, port, allow_host or ())


@app.command()
def explain(
    subnode: Annotated[str, typer.Option(metavar="ID", help="The subnode to explain.")],
    run: RunArgument = None,
    round_number: Annotated[int | None, typer.Option("--round", metavar="N", help="By default the last.")] = None,
) -> None:
    """Explain a subnode's selection, its model type, and which models were mixed into its personalized model."""
    from cellfed.traces import explain as explanations
    from cellfed.traces.trace_index import TraceIndex
    from cellfed_core.storage.run_directory import RunDirectory

    trace_index = TraceIndex(RunDirectory.find_existing(run))
    round_number = trace_index.require_round(round_number)
    answers = explanations.explain_subnode(trace_index, subnode, round_number)
    print(*explanations.format_explanation(subnode, round_number, answers), sep="\n")


@app.command()
def report(
    run: RunArgument = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default report.html in the run directory.")
    ] = None,
) -> None:
    """Write a run's results, charts and explanations as one self-contained HTML file."""
    from cellfed.traces.export import reject_run_file_output
    from cellfed.viewer.report import render_report
    from cellfed_core.errors import escape_unprintable
    from cellfed_core.storage.run_directory import RunDirectory

    directory = RunDirectory.find_existing(run)
    output = output or directory.path / "report.html"
    reject_run_file_output(output, directory)
    output.write_text(render_report(directory), encoding="utf-8")
    print(escape_unprintable(str(output)))
