"""The management node of a run with several central nodes, as a service."""

from collections.abc import Sequence
from pathlib import Path

from ai_mgmt_node.cells.leader import MultiCellCoordinator
from cellfed.runtime.services.central import report_full_disk
from cellfed.runtime.services.metrics import collect_central_metrics, collect_manager_metrics, expose_metrics
from cellfed_core.config import Scenario
from cellfed_core.coordination.reports.holdout import HoldoutScorer
from cellfed_core.coordination.reports.writer import Observer
from cellfed_core.coordination.revocations import Revocations
from cellfed_core.security.keys import Keys
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.transport.grpc_server import build_stream_handler, serve_grpc
from cellfed_core.transport.methods import MANAGE


async def serve_leader(
    scenario: Scenario,
    directory: RunDirectory,
    shards: Sequence[str],
    listen: str,
    keys_directory: Path | None = None,
    metrics: str | None = None,
    observer: Observer | None = None,
    supervised: Sequence[str] = (),
    holdout_scorer: HoldoutScorer | None = None,
) -> None:
    """Lead the cells of `scenario` from the address `listen` until the run in `directory` ends."""
    keys, revocations = Keys("manager", keys_directory), Revocations.load_from_state_directory()
    initial_count = scenario.federation.subnodes or 1
    leader = MultiCellCoordinator(
        scenario,
        directory,
        shards,
        initial_count,
        supervised_subnodes=supervised,
        observer=observer,
        revocations=revocations,
        holdout_scorer=holdout_scorer,
    )
    with directory.hold_lock(), report_full_disk(directory):
        async with serve_grpc(
            listen, keys, {MANAGE: (keys["management_token"], build_stream_handler(leader.serve_link))}
        ):
            with expose_metrics(
                metrics,
                lambda: collect_manager_metrics(leader.node) | collect_central_metrics(leader.last_status),
                lambda: bool(scenario.privacy.active_setting),
            ):
                await leader.run()
