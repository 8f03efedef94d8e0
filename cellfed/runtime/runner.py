"""Runs a scenario to a finished run directory. Shared by the command line and the Python API."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from cellfed.api.round_callback import CallbackDisplay, RoundCallback
from cellfed.cli.display import Display
from cellfed.runtime.launcher.cluster import Cluster, LaunchOptions
from cellfed.runtime.output_directories import create_run_directory
from cellfed.runtime.resume.resumption import Resumption, RunRequest, plan_resumption
from cellfed_core.common.registry import plugin_scope
from cellfed_core.config import Scenario
from cellfed_core.config.loading import read_scenario
from cellfed_core.data.shard import Source
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from cellfed.runtime.preflight.scenario_checks import CheckedScenario


def run_simulation(
    request: RunRequest, display: Display, source: Source | None = None, on_round: RoundCallback | None = None
) -> RunDirectory:
    """Simulate or resume `request` in this process, and return its run directory. `on_round` is called per round."""
    from cellfed.runtime.simulator import simulate_scenario

    resumption = plan_resumption(request, display.log_line) if request.resume else None
    if resumption and resumption.is_complete:
        return resumption.directory
    scenario = resumption.scenario if resumption else request.scenario
    with _guard_extension(resumption), plugin_scope(scenario.plugins):
        checked_scenario = _run_preflight(scenario, request.name, source, resumption, live=False)
        display = CallbackDisplay(display, on_round)
        directory = display.watch_directory(_open_run_directory(request, resumption, checked_scenario))
        simulate_scenario(directory, checked_scenario, display.show_status, resumable=True)
    return directory


def finalize_interrupted_run(directory: RunDirectory, display: Display) -> None:
    """Write the models and summary of the interrupted run in `directory`, as of its last finished round."""
    from cellfed.runtime.preflight.scenario_checks import check_scenario
    from cellfed.runtime.resume.run_restoration import restore_initial_subnodes
    from cellfed.runtime.simulator import simulate_scenario
    from cellfed_core.coordination.checkpoint import read_finished_round_count
    from cellfed_core.models import CUSTOM_MODEL

    scenario, round_count = read_scenario(directory.scenario), read_finished_round_count(directory)
    if not round_count:
        raise CellfedError(f"{directory.path} has saved no round, so there are no models")
    state_subdirectory = "cell-0" if scenario.federation.central_nodes > 1 else "manager"
    if scenario.federation.topology == "relay" and not (directory.checkpoint / state_subdirectory).exists():
        raise CellfedError(
            f"the nodes of {directory.path} keep their state elsewhere; start them again, then stop the run"
        )
    if scenario.model.structure == CUSTOM_MODEL or (scenario.data.source == "table" and not scenario.data.path):
        raise CellfedError(
            f"{directory.path} needs your model or data; resume it as it was started, with rounds={round_count}"
        )
    with plugin_scope(scenario.plugins):
        checked_scenario = restore_initial_subnodes(check_scenario(scenario, live=False), directory)
        simulate_scenario(directory, checked_scenario, display.show_status, resumable=True, stop_immediately=True)


def launch_run(
    request: RunRequest,
    display: Display,
    options: LaunchOptions,
    source: Source | None = None,
    on_round: RoundCallback | None = None,
) -> RunDirectory:
    """Run or resume `request` as local processes, and return its run directory. `on_round` is called per round."""
    resumption = plan_resumption(request, display.log_line) if request.resume else None
    if resumption and resumption.is_complete:
        return resumption.directory
    scenario = resumption.scenario if resumption else request.scenario
    watcher = CallbackDisplay(display, on_round)
    with (
        _guard_extension(resumption),
        Cluster.start(scenario, options, watcher) as cluster,
        plugin_scope(scenario.plugins),
    ):
        checked_scenario = _run_preflight(scenario, request.name, source, resumption, live=True)
        from cellfed.runtime.preflight.size_checks import require_generated_rows_fit

        require_generated_rows_fit(checked_scenario.source, len(checked_scenario.started_ids))
        directory = cluster.run(
            checked_scenario,
            lambda: watcher.watch_directory(_open_run_directory(request, resumption, checked_scenario)),
            source is not None,
        )
        from cellfed.inference.departed_evaluation import score_departed_subnodes
        from cellfed.inference.holdout_evaluation import score_test_only_subnodes

        score_departed_subnodes(directory, checked_scenario.source, checked_scenario.started_ids)
        score_test_only_subnodes(directory, checked_scenario.source)
    return directory


def _guard_extension(resumption: Resumption | None) -> AbstractContextManager[None]:
    if not resumption:  # a new run starts its processes before it imports the nodes
        return nullcontext()
    from cellfed.runtime.resume.run_restoration import restore_on_failure

    return restore_on_failure(resumption.directory)


def _run_preflight(
    scenario: Scenario, name: str, source: Source | None, resumption: Resumption | None, live: bool
) -> "CheckedScenario":
    from cellfed.runtime.preflight.scenario_checks import check_scenario
    from cellfed.runtime.preflight.unused_settings import find_unused_settings, warn_of_unused_settings
    from cellfed.runtime.resume.run_restoration import restore_initial_subnodes
    from cellfed_core.data.validation.overview import log_source_notes

    checked_scenario = check_scenario(scenario, source, live)
    warn_of_unused_settings(find_unused_settings(scenario, name))
    log_source_notes(checked_scenario.source)
    return restore_initial_subnodes(checked_scenario, resumption.directory) if resumption else checked_scenario


def _open_run_directory(
    request: RunRequest, resumption: Resumption | None, checked_scenario: "CheckedScenario"
) -> RunDirectory:
    if resumption:
        return resumption.reopen_run_directory()
    directory = create_run_directory(checked_scenario.scenario, request.name, request.out)
    request.save_settings(directory)
    return directory
