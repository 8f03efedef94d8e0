"""Commands that run individual nodes, and that manage their authentication keys."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cellfed.cli.options import CentralOption, CredentialsOption, KeysOption, OutOption, PluginOption

if TYPE_CHECKING:
    from cellfed_core.config import Scenario
    from cellfed_core.storage.run_directory import RunDirectory

app = typer.Typer()

ListenOption = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="The listen address. TLS is on off loopback, or after tls://.")
]
MetricsOption = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The Prometheus metrics address.")]
AssignmentsOption = Annotated[
    list[str] | None, typer.Option("--set", envvar="CELLFED_SET", metavar="KEY=VALUE", help="Change a setting.")
]


@app.command()
def central_node(
    scenario: Annotated[str | None, typer.Argument(metavar="SCENARIO", help="A TOML file, or a built-in name.")] = None,
    assignments: AssignmentsOption = None,
    out: OutOption = None,
    listen: ListenOption = "127.0.0.1:50051",
    manager: Annotated[str, typer.Option(metavar="HOST:PORT", help="The management node.")] = "127.0.0.1:50052",
    redis: Annotated[str | None, typer.Option(metavar="URL", help="Without it, broadcasts go over gRPC.")] = None,
    cell: Annotated[int | None, typer.Option(min=0, max=999, help="The cell to serve; takes no scenario.")] = None,
    advertise: Annotated[str, typer.Option(metavar="HOST:PORT", help="With --cell: the address for subnodes.")] = "",
    plugin: PluginOption = None,
    metrics: MetricsOption = None,
    keys: KeysOption = None,
) -> None:
    """Run the central node, or with --cell one of several. On restart, it resumes its unfinished run."""
    from cellfed.runtime.process import run_service
    from cellfed.runtime.services.central import Addresses, serve_central
    from cellfed.runtime.services.shutdown_lock import wait_for_commands_on_exit
    from cellfed_core.common.registry import load_plugins
    from cellfed_core.errors import CellfedError
    from cellfed_core.transport.addresses import require_free_port, split_address

    load_plugins(plugin or [])
    addresses = Addresses(listen, manager, redis, metrics)
    if cell is None:
        if scenario is None or advertise:
            raise CellfedError("--advertise requires --cell" if advertise else "name a scenario, or a cell with --cell")
        coordinator = _prepare_coordinator(scenario, assignments, out, listen, metrics, is_multi_cell=False)
        with coordinator as (settings, run_directory, shards, options):
            run_service(serve_central(settings, run_directory, shards, addresses, keys, **options))
        return
    from cellfed.runtime.services.cell import serve_cell

    if scenario or out:
        raise CellfedError("with --cell, the scenario and --out go to `cellfed ai-mgmt-node --scenario`")
    _reject_assignments(assignments, "with --cell, --set goes to `cellfed ai-mgmt-node --scenario`")
    host, port = split_address(advertise or listen)
    if host in ("0.0.0.0", "[::]") or not port:
        raise CellfedError(f"subnodes cannot be sent to {advertise or listen}; give its address with --advertise")
    require_free_port(*split_address(listen))
    print(f"The central node of cell {cell} listens on {listen}, under {manager}", flush=True)
    with wait_for_commands_on_exit():
        run_service(serve_cell(cell, addresses, advertise or listen, None, keys))
    print("Finished. The management node has the trace and the models")


@app.command()
def ai_mgmt_node(
    listen: ListenOption = "127.0.0.1:50052",
    scenario: Annotated[str | None, typer.Option(help="Lead a run with several central nodes.")] = None,
    assignments: AssignmentsOption = None,
    out: OutOption = None,
    plugin: PluginOption = None,
    metrics: MetricsOption = None,
    keys: KeysOption = None,
) -> None:
    """Run the AI model management node, until its run ends."""
    from cellfed.runtime.process import run_service
    from cellfed.runtime.services.manager import serve_manager
    from cellfed_core.common.registry import load_plugins
    from cellfed_core.errors import CellfedError

    load_plugins(plugin or [])
    if scenario is None:
        if out:
            raise CellfedError("--out requires --scenario")
        _reject_assignments(assignments, "--set requires --scenario")
        return run_service(serve_manager(listen, None, keys, metrics))
    from cellfed.runtime.services.leader import serve_leader

    coordinator = _prepare_coordinator(scenario, assignments, out, listen, metrics, is_multi_cell=True)
    with coordinator as (settings, run_directory, shards, options):
        run_service(serve_leader(settings, run_directory, shards, listen, keys, metrics, **options))


def _reject_assignments(assignments: list[str] | None, message: str) -> None:
    """Reject `--set` on a node without a scenario. `CELLFED_SET` is allowed, since all nodes may share it."""
    from cellfed_core.errors import CellfedError

    if assignments and assignments != os.environ.get("CELLFED_SET", "").split():
        raise CellfedError(message)


@contextmanager
def _prepare_coordinator(
    scenario: str,
    assignments: list[str] | None,
    out: Path | None,
    listen: str,
    metrics: str | None,
    is_multi_cell: bool,
) -> Iterator[tuple["Scenario", "RunDirectory", Sequence[str], dict[str, Any]]]:
    """Set up and finalize the service that coordinates the rounds: the only central node, or the management node."""
    from cellfed.cli.display import PlainTextDisplay
    from cellfed.inference.holdout_evaluation import create_holdout_scorer, score_test_only_subnodes
    from cellfed.runtime.output_directories import open_service_directory
    from cellfed.runtime.preflight.scenario_checks import check_scenario
    from cellfed.runtime.preflight.unused_settings import find_unused_settings, warn_of_unused_settings
    from cellfed.runtime.resume.resumption import read_inherited_settings
    from cellfed.runtime.services.shutdown_lock import wait_for_commands_on_exit
    from cellfed.scenarios import get_scenario_name, load_scenario
    from cellfed_core.config.loading import apply_overrides, parse_assignments
    from cellfed_core.data.sources import open_source
    from cellfed_core.data.validation.overview import log_source_notes
    from cellfed_core.errors import CellfedError
    from cellfed_core.transport.addresses import require_free_port, split_address

    loaded_scenario = load_scenario(scenario, parse_assignments(assignments or []))
    if is_multi_cell != (loaded_scenario.federation.central_nodes > 1):
        expected_command = "`cellfed central-node`" if is_multi_cell else "`cellfed ai-mgmt-node --scenario`"
        raise CellfedError(
            f"federation.central_nodes is {loaded_scenario.federation.central_nodes}, "
            f"so give the scenario to {expected_command}"
        )
    preflight_result = check_scenario(loaded_scenario)
    warn_of_unused_settings(find_unused_settings(preflight_result.scenario, get_scenario_name(scenario)))
    log_source_notes(preflight_result.source)
    for address in filter(None, (listen, metrics)):
        require_free_port(*split_address(address))
    run_directory = open_service_directory(preflight_result.scenario, get_scenario_name(scenario), out)
    if inherited := read_inherited_settings(run_directory):
        preflight_result = check_scenario(apply_overrides(loaded_scenario, inherited))
    settings, shards, display = preflight_result.scenario, preflight_result.shards, PlainTextDisplay()
    holdout_scorer = create_holdout_scorer(settings, preflight_result.source)
    options = {"observer": display.show_status, "holdout_scorer": holdout_scorer}
    del preflight_result  # free the rows; the node needs only the shard ids
    display.log_line(f"Running in {run_directory.path}, listening on {listen}")
    with wait_for_commands_on_exit():
        yield settings, run_directory, shards, options
        if settings.data.test_path or settings.data.split_by:
            score_test_only_subnodes(run_directory, open_source(settings.data, settings.seed))
        display.log_line(f"Finished. The trace and the models are in {run_directory.path}")


@app.command()
def subnode(
    central: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", help="By default the newest run's here. Repeat it for fallback addresses."),
    ] = None,
    count: Annotated[int, typer.Option(min=1, max=20_000, help="How many subnodes this process hosts.")] = 1,
    data: Annotated[Path | None, typer.Option(help="A private file of rows, instead of a leased shard.")] = None,
    test_data: Annotated[Path | None, typer.Option(help="A private file of test rows; requires --data.")] = None,
    id: Annotated[str, typer.Option(help="By default the file's subnode_by value or name, or the shard's.")] = "",
    models: Annotated[Path | None, typer.Option(help="The directory to keep the active models in.")] = None,
    serve: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve the active models over HTTP.")] = None,
    credentials: CredentialsOption = None,
    plugin: PluginOption = None,
    mu: Annotated[float, typer.Option(min=0, help="Used where the scenario leaves mu to the subnode.")] = 0.01,
    capability: Annotated[float, typer.Option(min=0, help="Samples per second, for groups by capability.")] = 0.0,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to keep trying to reach the central node.")] = 5.0,
    keys: KeysOption = None,
) -> None:
    """Run subnodes, which attach to a central node at any time."""
    from cellfed.runtime.process import run_service
    from cellfed.runtime.services.operator import get_local_address
    from cellfed.runtime.services.subnodes import serve_subnodes
    from cellfed_core.common.registry import load_plugins
    from cellfed_core.errors import CellfedError
    from cellfed_core.security.keys import Keys, get_state_directory
    from cellfed_core.transport.addresses import split_address

    if count > 1 and (data or id):
        raise CellfedError("--data and --id describe one subnode, so they are incompatible with --count")
    if test_data and not data:
        raise CellfedError("--test-data requires --data")
    if credentials and not serve:
        raise CellfedError("--credentials requires --serve")
    for path in (data, test_data):
        if path and not (path.is_file() or (path == data and path.is_dir())):
            raise CellfedError(f"{path} is not a file")
    address, *fallback_addresses = addresses = central or [get_local_address()]
    for candidate in addresses:
        split_address(candidate)
    if models:
        models.mkdir(mode=0o700, parents=True, exist_ok=True)  # detect an invalid `models` path before training
    if invited_id := Keys("subnode", keys).invited_subnode_id:
        if count > 1 or id not in ("", invited_id):
            raise CellfedError(f"the invitation admits one subnode, with the id {invited_id!r}")
        id = invited_id
    load_plugins(plugin or [])
    # Import after the argument checks but before connecting, or the central node would wait for torch to load.
    import subnode.learners.supervised  # noqa: F401

    subnodes = [(id, data)] * count
    subnode_directory = get_state_directory() / "subnodes"
    settings = {"state_directory": subnode_directory, "mu": mu, "capability": capability, "connect_timeout_s": wait}
    settings |= {"fallback_addresses": fallback_addresses, "always_saves_models": models is not None}
    settings |= {"private_tests": test_data, "model_directory": models, "is_standalone": True}
    with ExitStack() as stack:
        if serve:
            from cellfed.serving.server import serve_subnode_models

            command_key = addresses, id, data and data.resolve(), models and models.resolve()
            server = serve_subnode_models(serve, credentials, plugin or [], command_key)
            settings |= {"on_history_opened": stack.enter_context(server)}
            settings |= dict.fromkeys(("connect_timeout_s", "reconnect_timeout_s"), math.inf)
        run_service(serve_subnodes(address, subnodes, keys, True, **settings))


@app.command(name="keys")
def make_keys(
    directory: Annotated[Path | None, typer.Argument(help="By default the user's directory.")] = None,
) -> None:
    """Generate tokens and certificates, in a subdirectory for each role. Existing ones are kept."""
    from cellfed_core.errors import CellfedError
    from cellfed_core.security.keys import generate_keys, get_keys_directory, list_roles_without_keys

    generate_keys(directory := directory or get_keys_directory())
    if missing_roles := list_roles_without_keys(directory):
        raise CellfedError(
            f"{directory} has keys, but none for {', '.join(missing_roles)}; remove the others to regenerate"
        )
    print(f"The keys are in {directory}")


@app.command()
def invite(
    id: Annotated[str, typer.Option(help="The one id that it admits; by default it holds the shared token.")] = "",
    max_rows: Annotated[int | None, typer.Option(min=1, help="With --id: the most rows that count as weight.")] = None,
    output: Annotated[Path | None, typer.Option(help="The file to write; by default the terminal.")] = None,
    keys: KeysOption = None,
) -> None:
    """Write the credentials that another machine needs: `cellfed subnode --central HOST:PORT --keys FILE`."""
    from cellfed_core.coordination.member import find_id_error
    from cellfed_core.errors import CellfedError
    from cellfed_core.security.keys import Keys, write_secret

    if max_rows and not id:
        raise CellfedError("--max-rows needs --id, since the shared token does not identify a subnode")
    if id and (error_message := find_id_error(id)):
        raise CellfedError(error_message)
    text = Keys("central", keys).create_invitation(id, max_rows)
    write_secret(output, text) if output else print(text)


@app.command()
def revoke(
    id: Annotated[str, typer.Argument(metavar="ID")], central: CentralOption = None, keys: KeysOption = None
) -> None:
    """Revoke a subnode's access to a running cluster and Redis, and its invitations for later runs."""
    from cellfed.runtime.services.operator import call_central_node, fetch_status, get_local_address
    from cellfed_core.errors import CellfedError, escape_unprintable, suggest_choice
    from cellfed_core.protocol import pb
    from cellfed_core.transport.methods import REVOKE

    address = central or get_local_address()
    response = pb.RevokeResponse.FromString(call_central_node(address, REVOKE, pb.RevokeRequest(subnode=id), keys))
    if not response.is_known:
        hint = suggest_choice(id, fetch_status(address, keys)["subnodes"])
        raise CellfedError(f"no member was removed: the id {id!r} is revoked, but the run has never had it; {hint}")
    print(escape_unprintable(f"{id} is revoked."))
    if response.has_shared_token:
        print("It holds the shared token, so it could join under another id. `cellfed invite --id` prevents that.")


@app.command()
def handover(
    subnode: Annotated[str, typer.Argument(metavar="SUBNODE")],
    cell: Annotated[int, typer.Argument(metavar="CELL", min=0, max=999, help="Cells count from 0.")],
    central: CentralOption = None,
    keys: KeysOption = None,
) -> None:
    """Hand a subnode over to another central node, before the next round."""
    from cellfed.runtime.services.operator import call_central_node, get_local_address
    from cellfed_core.errors import escape_unprintable
    from cellfed_core.protocol import pb
    from cellfed_core.transport.methods import ORDER_HANDOVER

    request = pb.OrderHandoverRequest(subnode=subnode, cell=cell)
    response = call_central_node(central or get_local_address(), ORDER_HANDOVER, request, keys)
    source = pb.OrderHandoverResponse.FromString(response).source
    print(escape_unprintable(f"{subnode} will be handed over from cell {source} to cell {cell} before the next round."))


@app.command()
def health(address: Annotated[str, typer.Argument(metavar="HOST:PORT")], keys: KeysOption = None) -> None:
    """Succeed if the central or management node passes its gRPC health check."""
    from cellfed.runtime.services.health import check_health

    check_health(address, keys)
