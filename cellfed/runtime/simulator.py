"""Runs the production nodes in one process, with in-memory links and a virtual clock."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any

from ai_mgmt_node.cells.leader import MultiCellCoordinator
from ai_mgmt_node.federation.cell_tier import CellTier
from ai_mgmt_node.service.direct_link import DirectLink
from ai_mgmt_node.service.node import ManagementNode
from cellfed.inference.departed_evaluation import score_departed_subnodes
from cellfed.inference.holdout_evaluation import create_holdout_scorer, score_test_only_subnodes
from cellfed.runtime.preflight.scenario_checks import CheckedScenario
from cellfed.runtime.process import tune_process
from cellfed.runtime.torch_state import preserve_torch_state
from cellfed_core.common.portability import wait_for_first_future
from cellfed_core.config import Scenario
from cellfed_core.config.schema.data import Data
from cellfed_core.coordination.node import CoordinatingNode
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.reports.writer import Observer
from cellfed_core.data.shard import Shard, Source
from cellfed_core.data.splitting.pooling import pool_training_rows
from cellfed_core.errors import CellfedError
from cellfed_core.methods.registry import build_method
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, format_central_name
from cellfed_core.transport.memory import MemoryBroadcastBus, MemoryServer, VirtualTimeLoop
from central_node.backhaul.node import CellNode
from central_node.node import CentralNode
from subnode.client.host import Host
from subnode.client.node import Subnode
from subnode.client.subnode_group import run_subnode_group
from subnode.execution.cohort import Backend, InlineBackend
from subnode.execution.executor import CohortExecutor

# STALL_TIMEOUT_S is in virtual time, which elapses immediately when all nodes are blocked.
STALL_TIMEOUT_S = 1e6
CHECKPOINT_INTERVAL_S = 30.0
INTERRUPT_TIMEOUT_S = 10.0


def simulate_scenario(
    directory: RunDirectory,
    checked_scenario: CheckedScenario,
    observer: Observer | None = None,
    default_worker_count: int | None = None,
    resumable: bool = False,
    stop_immediately: bool = False,
) -> None:
    """Simulate `checked_scenario` into `directory`. `simulation.worker_count` overrides `default_worker_count`.

    `resumable` enables checkpoints. `stop_immediately` writes the results without running another round.
    """
    checkpointer = _PeriodicCheckpointer() if resumable else None
    worker_count = checked_scenario.scenario.simulation.worker_count or default_worker_count

    async def cluster() -> None:
        with _open_backend(checked_scenario.scenario, worker_count) as backend:
            await _run_cluster(directory, checked_scenario, observer, backend, checkpointer, stop_immediately)

    with directory.hold_lock(), tune_process(), preserve_torch_state(checked_scenario.scenario):
        directory.address.unlink(missing_ok=True)
        run_on_virtual_clock(cluster, checkpointer.wait_for_final_checkpoint if checkpointer else lambda: None)
        score_departed_subnodes(directory, checked_scenario.source, checked_scenario.started_ids)
        score_test_only_subnodes(directory, checked_scenario.source)


def simulate_until(
    event: asyncio.Event,
    run_directory: RunDirectory,
    checked_scenario: CheckedScenario,
    create_subnode: Callable[[Host, str], Subnode],
) -> None:
    """Simulate without checkpoints, and cancel every node once `event` is set."""

    async def run_until_event() -> None:
        cluster = _run_cluster(run_directory, checked_scenario, None, InlineBackend(1), None, False, create_subnode)
        tasks = [asyncio.create_task(cluster), asyncio.create_task(event.wait())]
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()

    with run_directory.hold_lock(), tune_process(), preserve_torch_state(checked_scenario.scenario):
        run_on_virtual_clock(run_until_event)


class _PeriodicCheckpointer:
    """Saves checkpoints on a wall-clock interval, since a checkpoint costs more than a simulated round."""

    def __init__(self) -> None:
        self._due_at = time.monotonic() + CHECKPOINT_INTERVAL_S
        self._is_interrupted, self._saved = False, threading.Event()

    def save_if_due(
        self, nodes: Sequence[ManagementNode | CellNode], subnodes: Sequence[Subnode], progress: Progress
    ) -> bool:
        """Checkpoint `nodes` and `subnodes` if the interval has elapsed or the run is ending. Return whether it did."""
        is_last = self._is_interrupted
        if not (is_last or progress.stopped_by or time.monotonic() >= self._due_at):
            return False
        for node in nodes:
            node.save_checkpoint(durable=False)
        for subnode in subnodes:
            subnode.save_state()
        self._due_at = time.monotonic() + CHECKPOINT_INTERVAL_S
        if is_last:
            self._saved.set()
        return True

    def wait_for_final_checkpoint(self) -> None:
        """Wait up to `INTERRUPT_TIMEOUT_S` for the current round to finish and be saved."""
        self._is_interrupted = True
        self._saved.wait(INTERRUPT_TIMEOUT_S)


def run_on_virtual_clock(
    main: Callable[[], Coroutine[Any, Any, None]], on_interrupt: Callable[[], None] = lambda: None
) -> None:
    """Run `main` on a virtual-time loop in a separate thread, since a notebook's thread already runs an event loop."""
    loop = VirtualTimeLoop()
    task = loop.create_task(main())

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_until_complete(task)

    with ThreadPoolExecutor(1, "simulation") as thread:
        try:
            wait_for_first_future(thread.submit(run)).result()
        except KeyboardInterrupt:
            on_interrupt()
            raise
        finally:
            with suppress(RuntimeError):  # the loop is already closed
                loop.call_soon_threadsafe(task.cancel)


@contextmanager
def _open_backend(scenario: Scenario, worker_count: int | None) -> Iterator[Backend]:
    if scenario.data.task == "echo":  # it needs no torch
        yield InlineBackend(1)
        return
    from subnode.execution.workers.pool import WorkerPool

    with closing(WorkerPool(worker_count)) as pool:
        yield pool


async def _run_cluster(
    directory: RunDirectory,
    checked_scenario: CheckedScenario,
    observer: Observer | None,
    backend: Backend,
    checkpointer: _PeriodicCheckpointer | None,
    stop_immediately: bool,
    create_subnode: Callable[[Host, str], Subnode] = Subnode,
) -> None:
    scenario, broadcast_bus = checked_scenario.scenario, MemoryBroadcastBus()

    def should_checkpoint(progress: Progress) -> bool:
        return checkpointer is not None and checkpointer.save_if_due(other_nodes, members, progress)

    central, other_nodes, servers = _create_nodes(
        directory, checked_scenario, broadcast_bus, should_checkpoint, observer
    )
    source = (
        _PooledSource(checked_scenario.source, checked_scenario.started_ids, scenario.data)
        if build_method(scenario).pools_rows
        else checked_scenario.source
    )
    executor = CohortExecutor(backend, virtual_clock=True)
    state_directory = directory.checkpoint / "subnodes" if checkpointer else None
    host = Host(
        servers[min(servers)].open_link,
        broadcast_bus,
        executor,
        state_directory,
        False,
        keeps_state=True,
        model_directory=directory.subnode_models,
        source=source,
        connect_to=lambda address: servers[address].open_link(),
    )
    members: list[Subnode] = [create_subnode(host, subnode) for subnode in checked_scenario.started_ids]
    if stop_immediately:
        central.request_stop()
    cell_nodes = [node for node in other_nodes if isinstance(node, CellNode)]
    training_task = asyncio.create_task(_run_nodes(central, cell_nodes))
    subnodes = asyncio.create_task(run_subnode_group(members, scenario.limits.joins_per_second))
    # retrieve both exceptions, so that asyncio does not log the one that is not raised
    for task in (training_task, subnodes):
        task.add_done_callback(lambda finished_task: finished_task.cancelled() or finished_task.exception())
    try:
        await _supervise_training(central, training_task, subnodes, directory)
    finally:  # Stop the nodes before the subnodes, or the trace would record the shutdown as departures.
        training_task.cancel()
        await asyncio.wait([training_task])


async def _supervise_training(
    central: CoordinatingNode,
    training_task: asyncio.Task[None],
    subnodes: asyncio.Task[Any],
    directory: RunDirectory,
) -> None:
    """Wait for `training_task`. Raise CellfedError if it stalls, or if `subnodes` ends first."""
    while not (
        await asyncio.wait([training_task, subnodes], timeout=STALL_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
    )[0]:
        status = central.get_status()
        if status["state"] == "waiting":
            raise CellfedError(f"the run cannot continue: it waits for {status['waiting_for']}; see {directory.trace}")
    if not training_task.done():
        rejections = subnodes.result()
        await asyncio.wait([training_task], timeout=1)
        if not training_task.done():
            raise CellfedError(f"no subnode is left{f'; {rejections[0]}' if rejections else ''}")
    await training_task


def _create_nodes(
    directory: RunDirectory,
    checked_scenario: CheckedScenario,
    broadcast_bus: MemoryBroadcastBus,
    should_checkpoint: Callable[[Progress], bool],
    observer: Observer | None,
) -> tuple[CoordinatingNode, Sequence[ManagementNode | CellNode], dict[str, MemoryServer]]:
    """Return the node that leads the rounds, the other nodes, and the central nodes' servers by address."""
    scenario = checked_scenario.scenario
    run_arguments = scenario, directory, checked_scenario.shards, checked_scenario.initial_count
    options: dict[str, Any] = {
        "is_live": False,
        "should_checkpoint": should_checkpoint,
        "supervised_subnodes": checked_scenario.started_ids,
        "observer": observer,
        "holdout_scorer": create_holdout_scorer(scenario, checked_scenario.source),
    }
    if scenario.federation.central_nodes == 1:
        manager = ManagementNode(lambda _: directory.checkpoint / "manager")
        link = MemoryServer(manager.serve_link) if scenario.federation.topology == "relay" else DirectLink(manager)
        central = CentralNode(*run_arguments, link.open_link, broadcast_bus, **options)
        return central, [manager], {CENTRAL_NODE_NAME: MemoryServer(central.accept_link)}
    leader = MultiCellCoordinator(*run_arguments, **options)
    connect_leader = MemoryServer(leader.serve_link).open_link

    def create_cell_node(cell: int) -> CellNode:
        return CellNode(
            cell,
            format_central_name(cell),
            connect_leader,
            broadcast_bus,
            lambda _: directory.checkpoint / f"cell-{cell}",
            CellTier,
            live=False,
        )

    cells = list(map(create_cell_node, range(scenario.federation.central_nodes)))
    return leader, cells, {node.address: MemoryServer(node.accept_link) for node in cells}


async def _run_nodes(leading_node: CoordinatingNode, cells: Sequence[CellNode]) -> None:
    tasks = [asyncio.create_task(node.run()) for node in cells]
    try:
        await asyncio.gather(leading_node.run(), *tasks)
    finally:
        for task in tasks:
            task.cancel()


class _PooledSource:
    """Source whose first subnode has the training rows of all subnodes."""

    def __init__(self, source: Source, subnodes: Sequence[str], settings: Data) -> None:
        self._source, self._subnodes, self._settings = source, subnodes, settings
        self.list_shard_ids, self.get_default_subnode_count = source.list_shard_ids, source.get_default_subnode_count

    def load(self, shard_id: str, environment: str = "") -> Shard:
        shard = self._source.load(shard_id, environment)
        if shard_id != self._subnodes[0]:
            return shard
        return pool_training_rows(shard, list(map(self._source.load, self._subnodes)), self._settings)
