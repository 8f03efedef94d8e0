"""Commands that run a scenario, query or stop a run, and predict with its models."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cellfed.cli.options import (
    CentralOption,
    KeysOption,
    OutOption,
    PluginOption,
    RunArgument,
    ScenarioArgument,
    SetOption,
    VersionOption,
)

if TYPE_CHECKING:
    from cellfed.cli.display import Display
    from cellfed.runtime.resume.resumption import RunRequest
    from cellfed_core.storage.run_directory import RunDirectory

app = typer.Typer()

ResumeOption = Annotated[
    bool, typer.Option("--resume", help="Resume the run in --out, or the newest. --set rounds=N extends it.")
]


@app.command()
def run(
    scenario: ScenarioArgument,
    assignments: SetOption = None,
    out: OutOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The central node's port; 0 selects a free port.")] = 0,
    resume: ResumeOption = False,
    hosts: Annotated[int | None, typer.Option(min=1, help="The number of subnode host processes.")] = None,
    tls: Annotated[bool, typer.Option("--tls", help="Use TLS, although all traffic stays on this machine.")] = False,
) -> None:
    """Train with real processes, gRPC and Redis on this machine."""
    from cellfed.runtime.launcher.cluster import LaunchOptions
    from cellfed.runtime.runner import launch_run

    request = _build_request(scenario, assignments, out, resume)
    with _show_interruptible_progress() as display:
        directory = launch_run(request, display, LaunchOptions(port, hosts, tls))
    _print_summary(directory)


@app.command()
def simulate(
    scenario: ScenarioArgument, assignments: SetOption = None, out: OutOption = None, resume: ResumeOption = False
) -> None:
    """Train with the same nodes in one process, on a virtual clock."""
    from cellfed.runtime.process import reuse_freed_memory
    from cellfed.runtime.runner import run_simulation

    reuse_freed_memory()
    request = _build_request(scenario, assignments, out, resume)
    with _show_interruptible_progress() as display:
        directory = run_simulation(request, display)
    _print_summary(directory)


@app.command()
def stop(run: RunArgument = None, central: CentralOption = None, keys: KeysOption = None) -> None:
    """End a run after its current round, with models and a summary. An interrupted run ends at its last round."""
    from cellfed_core.errors import CellfedError
    from cellfed_core.storage.run_directory import RunDirectory

    _reject_run_with_central(run, central)
    directory = None if central else RunDirectory.find_existing(run)
    if directory and not directory.is_live():
        from cellfed.cli.display import Display
        from cellfed.runtime.runner import finalize_interrupted_run

        if not directory.summary.exists():
            finalize_interrupted_run(directory, Display())
        return _print_summary(directory)
    if directory and not directory.address.exists():
        raise CellfedError(f"{directory.path} is a simulation; interrupt it with Ctrl-C, and then stop it")
    from cellfed.runtime.services.operator import call_central_node, get_local_address
    from cellfed_core.protocol import pb
    from cellfed_core.transport.methods import STOP

    call_central_node(central or get_local_address(run), STOP, pb.StopRequest(), keys)
    print("The run ends after its current round.")


@app.command()
def status(
    run: RunArgument = None,
    central: CentralOption = None,
    keys: KeysOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a run's round, metric and subnodes."""
    import json

    from cellfed.cli.display import format_headline, format_subnode_table
    from cellfed_core.errors import escape_unprintable
    from cellfed_core.storage.run_directory import RunDirectory, read_document

    _reject_run_with_central(run, central)
    if central:
        from cellfed.runtime.services.operator import fetch_status

        location, document = central, fetch_status(central, keys)
    else:
        directory = RunDirectory.find_existing(run)
        location, document = str(directory.path), read_document(directory.status)
        if document["state"] != "finished" and not directory.is_live():
            document["state"] = "stopped"
    if as_json:
        print(json.dumps(document, indent=2))
        return
    print(
        escape_unprintable(f"{location}: {document['state']}, method {document['method']}, policy {document['policy']}")
    )
    print(format_headline(document), *format_subnode_table(document) if document["subnodes"] else (), sep="\n")


@app.command()
def test(
    subnodes: Annotated[list[str] | None, typer.Argument(help="By default every member.")] = None,
    central: CentralOption = None,
    keys: KeysOption = None,
) -> None:
    """Ask a running central node to test subnodes in its next round."""
    from cellfed.runtime.services.operator import call_central_node, get_local_address
    from cellfed_core.errors import escape_unprintable
    from cellfed_core.protocol import pb
    from cellfed_core.transport.methods import REQUEST_TEST

    request = pb.RequestTestRequest(subnodes=subnodes)
    response = call_central_node(central or get_local_address(), REQUEST_TEST, request, keys)
    print(escape_unprintable(f"To be tested: {', '.join(pb.RequestTestResponse.FromString(response).subnodes)}"))


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, or a model that a subnode saved.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Rows with the run's feature columns.")],
    subnode: Annotated[str | None, typer.Option(help="The subnode whose model to use; default: global.")] = None,
    output: Annotated[Path | None, typer.Option(help="The CSV file to write; by default the terminal.")] = None,
    version: VersionOption = None,
    plugin: PluginOption = None,
) -> None:
    """Predict with a trained model, in the original units of the data."""
    import sys

    from cellfed.api.results import Result
    from cellfed.inference.subnode_model import load_model

    if run.suffix == ".safetensors":
        model = load_model(run, plugins=plugin, version=version)
    else:
        model = Result(run, version=version).model(subnode, plugin)
    predictions = model.predict_file(file)
    if output is None:
        model.write_csv(predictions, sys.stdout)
        return
    with output.open("x", newline="", encoding="utf-8") as stream:
        model.write_csv(predictions, stream)


def _reject_run_with_central(run: Path | None, central: str | None) -> None:
    from cellfed_core.errors import CellfedError

    if run and central:
        raise CellfedError(f"RUN {run} and --central {central} both select a run; give only one of them")


@contextmanager
def _show_interruptible_progress() -> Iterator["Display"]:
    from cellfed.cli.display import open_progress_display

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_progress_display() as display:
        try:
            yield display
        except KeyboardInterrupt:
            display.log_line(
                "Interrupted. Finished rounds are saved: add --resume to continue, or end with `cellfed stop`."
            )
            raise typer.Exit(130) from None


def _build_request(scenario: str, assignments: list[str] | None, out: Path | None, resume: bool) -> "RunRequest":
    from cellfed.runtime.resume.resumption import RunRequest
    from cellfed.scenarios import get_scenario_name, load_scenario
    from cellfed_core.config.loading import parse_assignments

    overrides = parse_assignments(assignments or [])
    return RunRequest(load_scenario(scenario, overrides), get_scenario_name(scenario), out, list(overrides), resume)


def _print_summary(directory: "RunDirectory") -> None:
    from cellfed.cli.display import format_metric_lines
    from cellfed_core.common.portability import quote_shell_path
    from cellfed_core.errors import escape_unprintable
    from cellfed_core.storage.run_directory import read_document

    summary, path = read_document(directory.summary), escape_unprintable(quote_shell_path(directory.path))
    is_emulated = summary["totals"]["airtime_s"] > 0
    duration_text = (
        f"{summary['wall_s']:.1f} s" + f" ({summary['emulated_s']:.0f} s on the emulated radio)" * is_emulated
    )
    reasons = {
        "target": "at the target",
        "plateau": "once validation stopped improving",
        "movement": "once the models converged",
        "battery": "on empty batteries",
        "operator": "when stopped",
        "budget": "with the privacy budget spent",
    }
    reason = f", {reasons[summary['stopped_by']]}" if summary["stopped_by"] in reasons else ""
    print(f"\nFinished {summary['rounds']} rounds in {duration_text}{reason}.")
    if (privacy := summary.get("privacy")) and privacy["epsilon"] is not None:
        print(f"It spent epsilon {privacy['epsilon']:.3g} of {privacy['budget']:g}, at delta {privacy['delta']:g}.")
    for line in format_metric_lines(summary):
        print(line)
    print(f"\nTrace:  {escape_unprintable(str(directory.trace))}\nModels: {escape_unprintable(str(directory.models))}")
    print(f"Next:   cellfed view {path}\n        cellfed trace {path} --format ladder --round 1")
