"""S501, the coordinator's side: selects the initial subnodes, and has a model variant built for each size.

GATHER   the cells report their applicants
ENROL    the initial subnodes receive their group numbers; their profiles are then pooled
BUILD    one subnode of each size builds its variant
START    the cells multicast the variants, and admit the initial subnodes
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cellfed_core.aggregation.sum_decoder import SumDecoder
from cellfed_core.coordination.backhaul import Report
from cellfed_core.coordination.cells import Cohort, WaitingCallback, split_by_cell
from cellfed_core.coordination.signalling import SignalRelay
from cellfed_core.coordination.variants.architectures import compute_total_width
from cellfed_core.coordination.variants.profiles import ColumnSchema, describe_column_mismatch
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.model_specs import compute_variant_id


@dataclass
class FederationInitializer:
    """Starts a new run with `initial_count` subnodes. `shards` have priority, in lease order."""

    run_step: Callable[..., Awaitable[dict[int, Report]]]
    wait_for_change: Callable[[], Awaitable[None]]
    initial_count: int
    shards: Mapping[str, int]
    variants: VariantRegistry
    decoder: SumDecoder
    _failures: dict[str, str] = field(default_factory=dict)

    async def initialize_federation(self, report_waiting: WaitingCallback) -> None:
        """Run S501. `report_waiting` receives a description of the subnodes that are still missing."""
        cohort, profiles = await self._gather_initial_subnodes(report_waiting)
        groups: dict[ColumnSchema, dict[str, int]] = defaultdict(dict)
        for subnode, cell in cohort.items():
            groups[self.variants.extract_column_schema(profiles[subnode])][subnode] = cell
        refusals, majority = dict[str, str](), max(groups, key=lambda columns: len(groups[columns]))
        for columns in groups.keys() - {majority} if self.variants.scenario.model.alignment == "none" else ():
            refusals |= dict.fromkeys(groups.pop(columns), describe_column_mismatch(columns, majority))
        await self._run_for(pb.CELL_STEP_ENROL, cohort, refusals=refusals)

        pooled = [
            await self.decoder.pool_profiles(
                SignalRelay(self.run_step, group, "S501"), [profiles[key] for key in group]
            )
            for group in groups.values()
        ]
        all_profiles = [profile for group_profiles in pooled for profile in group_profiles]
        variant_ids: dict[str, str] = {}
        for group, group_profiles in zip(groups.values(), pooled, strict=True):
            model_spec = self.variants.build_model_spec(group_profiles, all_profiles)
            for variant_spec, variant_group in self._split_by_architecture(model_spec, group, profiles):
                if await self._build_variant(variant_spec, variant_group):
                    variant_ids |= dict.fromkeys(variant_group, compute_variant_id(variant_spec))
        if variant_ids:
            await self._run_for(pb.CELL_STEP_START, {}, variants=variant_ids)
        if self._failures.keys() >= variant_ids.keys():
            raise self._build_start_error()

    def _split_by_architecture(
        self, model_spec: pb.Blueprint, group: Cohort, profiles: Mapping[str, pb.DataProfile]
    ) -> list[tuple[pb.Blueprint, Cohort]]:
        """Return each spec in `group` with its subnodes. The widest is first, since it initializes the global model."""
        if not (assigner := self.variants.architectures).is_per_subnode:
            return [(model_spec, group)]
        groups: dict[str, tuple[pb.Blueprint, dict[str, int]]] = {}
        for subnode, cell in group.items():
            spec = assigner.specialize_spec(model_spec, subnode, profiles[subnode].capability)
            groups.setdefault(compute_variant_id(spec), (spec, {}))[1][subnode] = cell
        return sorted(groups.values(), key=lambda entry: -compute_total_width(entry[0]))

    async def _build_variant(self, model_spec: pb.Blueprint, group: Cohort) -> bool:
        """Have the subnodes of `group` build `model_spec` in turn, and return whether one succeeded."""
        for subnode, cell in group.items():
            await self._run_for(pb.CELL_STEP_BUILD, {subnode: cell}, blueprint=model_spec)
            if compute_variant_id(model_spec) in self.variants:
                return True
        if self.variants.architectures.is_per_subnode and (subnode := min(group)) in self.shards:
            raise CellfedError(f"the model of {subnode} cannot be used: {self._failures.get(subnode, 'it left')}")
        return False

    async def _gather_initial_subnodes(
        self, report_waiting: WaitingCallback
    ) -> tuple[Cohort, dict[str, pb.DataProfile]]:
        has_enough = False  # Profiles are requested only once the count suffices.
        while True:
            reports = await self.run_step(pb.CELL_STEP_GATHER, at_once=has_enough)
            count = sum(report.body.selected + len(report.body.rejected) for report in reports.values())
            if has_enough and count >= self.initial_count:
                break
            if not (has_enough := count >= self.initial_count):
                report_waiting(f"{self.initial_count - count} of the {self.initial_count} initial subnodes")
                await self.wait_for_change()
        cells, profiles = {}, {}
        for cell, report in reports.items():
            for applicant in report.get_bodies(pb.SubnodeProfile):
                cells[applicant.subnode], profiles[applicant.subnode] = cell, applicant.profile
        if not cells:
            self._record_failures(reports)
            raise self._build_start_error()
        ranked_ids = sorted(cells, key=lambda subnode: (self.shards.get(subnode, len(self.shards)), subnode))
        return {subnode: cells[subnode] for subnode in sorted(ranked_ids[: self.initial_count])}, profiles

    async def _run_for(self, step: pb.CellStep.ValueType, cohort: Cohort, **fields: Any) -> None:
        fields_by_cell = {cell: {"subnodes": ids} for cell, ids in split_by_cell(cohort).items()}
        self._record_failures(await self.run_step(step, fields_by_cell=fields_by_cell, **fields))

    def _record_failures(self, reports: Mapping[int, Report]) -> None:
        for report in reports.values():
            self._failures.update(report.body.rejected)

    def _build_start_error(self) -> CellfedError:
        return CellfedError("no subnode could start; {}: {}".format(*min(self._failures.items())))
