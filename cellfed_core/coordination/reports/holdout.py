"""Evaluates the global model, in each measured round, on the test sets that belong to no subnode."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from cellfed_core.config import Scenario
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.reports.models import GlobalModelStatus, ModelFileWriter
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.errors import describe_error, escape_unprintable
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Layout, Vectors
from cellfed_core.protocol.model_specs import has_local_scaling
from cellfed_core.storage.model_files import read_flag
from cellfed_core.storage.run_directory import RunDirectory

HoldoutScorer = Callable[[Path], dict[str, float]]
"""Takes a model file, and returns the task's metric by test set id."""


@dataclass
class HoldoutEvaluation:
    """Runs `scorer` on the global model and stores the metrics in `progress`."""

    scorer: HoldoutScorer | None
    """None if every test row belongs to a subnode."""
    get_global_model: Callable[[str, Layout], Awaitable[Vectors]]
    get_untrained_reason: Callable[[bool], str]
    scenario: Scenario
    directory: RunDirectory
    members: Mapping[str, Member]
    variants: VariantRegistry
    progress: Progress
    is_live: bool

    def __post_init__(self) -> None:
        self._has_warned = False

    async def measure_round(self) -> None:
        """Score the model of the round that just ended, if `measure_every` divides that round's number."""
        if not self._is_measurable():
            self.progress.holdout_metrics = {}
            return
        period = self.scenario.federation.measure_every
        if not period or self.progress.finished_rounds % period:
            return
        variant = next(iter(self.variants.values()))
        scratch_directory = RunDirectory(self.directory.checkpoint / "holdout")
        files = ModelFileWriter(scratch_directory, dict, lambda _: False, self.scenario, GlobalModelStatus())
        model = await self.get_global_model(variant.id, variant.layout)
        scratch_directory.models.mkdir(parents=True, exist_ok=True)
        try:
            files.save_model_file(variant, None, model, pb.SavedState())
            if has_local_scaling(variant.model.blueprint):
                # The scorer reads each subnode's scaling from its model file.
                for member in self.members.values():
                    if member.variant == variant.id:
                        files.save_model_file(variant, member.id, {}, pb.SavedState())
            await self._score_file(scratch_directory.get_model_path())
        finally:
            shutil.rmtree(scratch_directory.path)

    async def measure_final_model(self) -> None:
        """Score the saved global model, if there is one."""
        if self._is_measurable() and self.directory.get_model_path().exists():
            await self._score_file(self.directory.get_model_path())

    def _is_measurable(self) -> bool:
        """Return True if there is a scorer and a complete, trained global model."""
        return (
            self.scorer is not None
            and pb.PART_KEPT not in next(iter(self.variants.values())).layout
            and not self.get_untrained_reason(any(member.individualized for member in self.members.values()))
        )

    async def _score_file(self, path: Path) -> None:
        assert self.scorer
        if read_flag(path, "has_initial_weights"):
            return
        try:
            metrics = await asyncio.to_thread(self.scorer, path) if self.is_live else self.scorer(path)
        except Exception as error:  # An exception from the user's module or dataset must not end training.
            metrics = {}
            if not self._has_warned:
                reason = escape_unprintable(describe_error(error))
                logging.getLogger("cellfed").warning("cannot score the test rows that belong to no subnode: %s", reason)
            self._has_warned = True
        self.progress.holdout_metrics = {name: value for name, value in metrics.items() if name not in self.members}
        self.progress.holdout_round = self.progress.finished_rounds
