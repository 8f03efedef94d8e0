"""Commands for a run's model versions: `models`, `rollback` and `serve`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from cellfed.cli.options import CredentialsOption, PluginOption
from cellfed_core.errors import CellfedError, escape_unprintable

app = typer.Typer()

RunArgument = Annotated[Path | None, typer.Argument(metavar="RUN", help="A run directory; by default the newest.")]


@app.command()
def models(
    run: RunArgument = None, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """List the retained model versions with their metrics. A version's number is its round."""
    import orjson

    from cellfed.api.results import Result
    from cellfed_core.storage.run_directory import RunDirectory

    rows = Result(RunDirectory.find_existing(run).path).list_versions()
    if as_json:
        return typer.echo(orjson.dumps(rows, option=orjson.OPT_INDENT_2))
    if not rows:
        return typer.echo("No version is published yet.")
    name = rows[-1]["metric"]
    table = [["version", f"mean {name}", f"worst {name}", "global model", "published", ""]]
    for row in rows:
        metrics = ["-" if row[key] is None else f"{row[key]:.4g}" for key in ("mean", "worst")]
        global_text = "-" if row["global_version"] is None else f"of round {row['global_version']}"
        published_at = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row["published_at"]))
        state = "active (rolled back)" if row["pinned"] else "active" * row["active"]
        table.append([str(row["version"]), *metrics, global_text, published_at, state])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        typer.echo(escape_unprintable("  ".join(map(str.ljust, cells, widths)).rstrip()))


@app.command()
def rollback(
    run: RunArgument = None,
    version: Annotated[int | None, typer.Option(min=0, help="The version to activate; see `cellfed models`.")] = None,
    release: Annotated[bool, typer.Option("--release", help="End a rollback: activate new versions again.")] = False,
) -> None:
    """Make an earlier version active, in the run directory and on every subnode."""
    from cellfed.api.results import Result
    from cellfed_core.storage.run_directory import RunDirectory

    if release == (version is not None):
        raise CellfedError("give either --version N or --release")
    directory = RunDirectory.find_existing(run)
    Result(directory.path).roll_back(version)
    outcome = "New versions become active again" if release else f"Version {version} is active until --release"
    typer.echo(f"{outcome}." + " The subnodes switch at the next round boundary." * directory.is_live())


@app.command()
def serve(
    run: Annotated[Path | None, typer.Argument(metavar="RUN", help="By default, whichever run is the newest.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    host: Annotated[str, typer.Option(help="Off loopback, TLS and a token are required.")] = "127.0.0.1",
    subnode: Annotated[str | None, typer.Option(help="Serve only this subnode's model.")] = None,
    credentials: CredentialsOption = None,
    plugin: PluginOption = None,
) -> None:
    """Serve a live or finished run's active models over HTTP, in the Open Inference Protocol."""
    from cellfed.api.results import Result
    from cellfed.serving.server import open_listener, run_server
    from cellfed.serving.sources import RunSource
    from cellfed_core.common.registry import load_plugins
    from cellfed_core.storage.run_directory import RunDirectory

    load_plugins(plugin or [])
    if run and RunDirectory.find_existing(run).summary.exists():  # A finished run will not get a usable model later.
        result = Result(run)
        files = result.open_models()
        has_global_model = files.get_path(None).exists() and not files.global_untrained_reason
        first_id = next((id for id in files.subnodes if files.get_path(id).exists()), None)
        result.model(subnode or (None if has_global_model else first_id))
    address = f"[{host}]:{port}" if ":" in host and "[" not in host else f"{host}:{port}"
    run_server(RunSource(run, subnode), *open_listener(address, credentials))
