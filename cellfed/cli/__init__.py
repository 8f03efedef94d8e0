"""The `cellfed` command. Commands import their dependencies lazily, so that --help starts quickly."""

import io
import os
import sys
from typing import Annotated

import typer

from cellfed.cli import (
    data_commands,
    export_command,
    model_commands,
    node_commands,
    run_commands,
    study_commands,
    trace_commands,
)
from cellfed.cli.strict_command import StrictCommand
from cellfed_core.errors import TORCH_MISSING_MESSAGE, CellfedError, escape_unprintable

OPERATOR_COMMANDS = {"stop", "status", "test", "revoke", "handover", "invite", "trace", "explain", "models"}

app = typer.Typer(
    help="Personalized federated learning for wireless networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_module in (
    run_commands,
    export_command,
    model_commands,
    trace_commands,
    data_commands,
    study_commands,
    node_commands,
):
    for command in command_module.app.registered_commands:
        command.cls = StrictCommand
    app.add_typer(command_module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"cellfed {version('cellfed')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line, and report expected errors in one line."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's log would obscure the one-line errors
    for stream in (sys.stdout, sys.stderr):  # Windows code pages for pipes and files cannot encode most ids
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    if OPERATOR_COMMANDS.intersection(sys.argv[1:2]):
        from cellfed.runtime.services.shutdown_lock import acquire_shutdown_lock

        acquire_shutdown_lock()
    try:
        app()
    except (CellfedError, OSError) as error:
        sys.exit(f"cellfed: {escape_unprintable(str(error))}")
    except MemoryError as error:
        sys.exit(f"cellfed: out of memory: {escape_unprintable(str(error)) or 'an allocation failed'}")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        sys.exit(f"cellfed: this {TORCH_MISSING_MESSAGE}")
