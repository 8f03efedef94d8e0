"""The part of a node that coordinates a run: a single central node, or else the management node."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from cellfed_core.aggregation.sum_decoder import SumDecoder
from cellfed_core.config import Scenario
from cellfed_core.coordination.cells import CellClient
from cellfed_core.coordination.checkpoint import CheckpointStore
from cellfed_core.coordination.coordinator import Coordinator
from cellfed_core.coordination.loop import RoundLoop
from cellfed_core.coordination.manager_client import ManagerDisconnectedError
from cellfed_core.coordination.method_client import MethodClient
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.replay import ReloadLimit, ReplayRequiredError
from cellfed_core.coordination.reports.holdout import HoldoutEvaluation, HoldoutScorer
from cellfed_core.coordination.reports.models import ModelFileWriter
from cellfed_core.coordination.reports.writer import Membership, Observer, ReportWriter
from cellfed_core.coordination.revocations import Revocations
from cellfed_core.coordination.triggers import TRIGGERS
from cellfed_core.coordination.tuning import Tuner
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.coordination.versions import VersionPublisher
from cellfed_core.errors import CellfedError
from cellfed_core.methods.registry import build_method
from cellfed_core.radio.emulator import RadioEmulator
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.tracing.writer import TraceWriter

log = logging.getLogger("cellfed")


@dataclass
class CoordinatingNode:
    """Runs `scenario` in the run `directory`, and reloads a checkpoint whenever a round must be replayed."""

    scenario: Scenario
    directory: RunDirectory
    shards: Sequence[str]
    initial_subnode_count: int
    _: KW_ONLY
    is_live: bool = True
    """False on a virtual clock."""
    should_checkpoint: Callable[[Progress], bool] | None = None
    """For a simulation, which checkpoints only some rounds. Returns True after saving the other nodes' state."""
    supervised_subnodes: Collection[str] = ()
    """Ids of the subnodes that the run requires in order to continue."""
    observer: Observer | None = None
    revocations: Revocations = field(default_factory=Revocations)
    holdout_scorer: HoldoutScorer | None = None

    def __post_init__(self) -> None:
        self.last_status: dict[str, Any] | None = None
        self._loop: RoundLoop | None = None
        self._stop_event = asyncio.Event()

    async def run(self) -> None:
        """Run to completion."""
        trace, replay, reload_limit = self._open_trace(), None, ReloadLimit()
        try:
            while True:
                try:
                    return await self._run_from_checkpoint(trace, replay)
                except (ReplayRequiredError, ManagerDisconnectedError) as cause:
                    disconnection = ReplayRequiredError("the AI model management node disconnected")
                    replay = cause if isinstance(cause, ReplayRequiredError) else disconnection
                    reload_limit.record_reload(self._loop.progress.finished_rounds if self._loop else 0, str(replay))
                    replay.log_warning()
        finally:
            trace.close()

    def get_status(self) -> dict[str, Any]:
        """Return the current status report."""
        if self._loop is None:
            raise CellfedError("the central node is waiting for the AI model management node")
        return self._loop.reports.build_status()

    def request_stop(self) -> None:
        """End the run after its current round."""
        if self._loop and not self._loop.coordinator.registry.members:
            raise CellfedError("training has not begun, so there are no models; interrupt the run instead")
        self._stop_event.set()

    def _open_trace(self) -> TraceWriter:
        return TraceWriter(self.directory.trace)

    async def _run_from_checkpoint(self, trace: Any, replay: ReplayRequiredError | None) -> None:
        """Load the newest checkpoint that `replay` allows, and run the remaining rounds."""
        raise NotImplementedError

    def _open_checkpoints(self) -> CheckpointStore:
        self.revocations.bind_to_run(self.directory)
        should_checkpoint = self.should_checkpoint or (lambda _: True)
        return CheckpointStore(self.directory, self.scenario.federation.method, should_checkpoint)

    def _create_writers(
        self, registry: Membership, radio: RadioEmulator, decoder: SumDecoder, progress: Progress
    ) -> tuple[ReportWriter, ModelFileWriter]:
        scenario, directory = self.scenario, self.directory
        reports = ReportWriter(
            scenario,
            directory,
            registry,
            radio,
            progress,
            self._publish_status,
            lambda: decoder.build_report() | self._get_cell_status(),
            self._get_untrained_reason,
        )
        is_retained = reports.previous_models.is_retained
        self._files = ModelFileWriter(
            directory, decoder.build_model_metadata, is_retained, scenario, reports.global_status
        )
        return reports, self._files

    def _create_loop(
        self,
        cells: CellClient,
        method: MethodClient,
        decoder: SumDecoder,
        variants: VariantRegistry,
        reports: ReportWriter,
        save_checkpoint: Callable[[bool], None],
    ) -> RoundLoop:
        scenario, registry, progress = self.scenario, reports.registry, reports.progress
        holdout = HoldoutEvaluation(
            self.holdout_scorer,
            method.manager.fetch_global_model,
            self._get_untrained_reason,
            scenario,
            self.directory,
            registry.members,
            variants,
            progress,
            self.is_live,
        )
        versions = VersionPublisher(
            cells,
            partial(method.manager.fetch_global_model, is_traced=False),
            self._get_untrained_reason,
            variants,
            reports,
            self._files,
            method.trace,
            method.manager.name,
            self.is_live,
        )
        trigger = TRIGGERS[scenario.federation.timing](scenario)
        tuner = Tuner(scenario, progress, method.trace)
        coordinator = Coordinator(cells, trigger, decoder, method, registry, progress, tuner)
        self._loop = RoundLoop(
            scenario, coordinator, reports, save_checkpoint, self._stop_event, method.trace, holdout, versions
        )
        return self._loop

    def _get_untrained_reason(self, has_individualized: bool) -> str:
        return build_method(self.scenario).why_global_is_untrained(self.scenario, has_individualized)

    def _get_cell_status(self) -> dict[str, Any]:
        return {}

    def _publish_status(self, status: dict[str, Any]) -> None:
        self.last_status = status
        if self.observer:
            self.observer(status)
