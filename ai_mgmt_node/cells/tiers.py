"""The upper tier of hierarchical aggregation: the method aggregates the cells' models in global rounds only."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ai_mgmt_node.cells.network import CellNetwork
from ai_mgmt_node.federation.method_runner import Federation
from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.coordination.backhaul import Report, encode_model
from cellfed_core.coordination.method_client import MethodClient
from cellfed_core.coordination.tiers import is_global_round
from cellfed_core.errors import CellfedError
from cellfed_core.privacy.sampling import is_sample_secret
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import MANAGER_NODE_NAME, format_central_name


@dataclass
class TieredMethodClient(MethodClient):
    """Runs the method's `aggregate` every `cell_rounds` rounds, and sends the result to every cell."""

    federation: Federation
    network: CellNetwork

    async def aggregate(
        self, aggregate: Aggregate, request: pb.AggregationRequest, reports: Mapping[int, Report]
    ) -> pb.AggregationResult:
        # A Poisson sample is released even if it is empty.
        quorum = 0 if reports and is_sample_secret(self.network.registry.scenario) else self.quorum
        result = pb.AggregationResult(
            aggregated=sum(len(report.body.accepted) for report in reports.values()) >= quorum
        )
        result.round_lost = request.uploads_lost and not result.aggregated
        if not (result.aggregated or result.round_lost):
            return result
        if aggregate.mean is not None:  # In a lost global round, it still includes the preceding cell rounds.
            if not (global_result := await self._submit_models(aggregate, request)).aggregated:
                return global_result
            result = result if result.round_lost else global_result
        for cell, report in reports.items():
            if result.aggregated and (ids := sorted(report.body.accepted)):
                self.trace.record_event("Aggregation", "S23", format_central_name(cell), ids, uploads=len(ids))
        self._distribute_global_model(reports)
        return result

    async def aggregate_final_models(self, request: pb.AggregationRequest) -> None:
        """Run one additional global aggregation if the run ends between two global rounds."""
        if is_global_round(self.network.registry.scenario, self.network.progress.finished_rounds):
            return
        reports = await self.network.run_step(pb.CELL_STEP_SUM)
        aggregate = Aggregate.from_messages([message for report in reports.values() for message in report.preceding])
        if aggregate.mean is not None and not (result := await self._submit_models(aggregate, request)).aggregated:
            raise CellfedError(f"the cells' final models were rejected: {min(result.rejected.values())}")
        self._distribute_global_model(reports)

    def queue_global_model(self, cells: Iterable[int]) -> None:
        """Queue the global model for the next step of `cells`, unless it is the initial one."""
        if self.federation.version:
            parts, payload = encode_model(self.federation.server.model.layout, self.federation.server.model.vectors)
            for cell in cells:
                self.network.queue_message(cell, pb.GlobalModel(parts=parts), payload)

    async def _submit_models(self, aggregate: Aggregate, request: pb.AggregationRequest) -> pb.AggregationResult:
        members = pb.AggregationRequest(retired=request.retired, absent=request.absent, census=request.census)
        members.best_models = request.best_models
        return await self.submit_aggregate(aggregate, members)

    def _distribute_global_model(self, reports: Mapping[int, Report]) -> None:
        if sums := {cell: body.samples for cell, report in reports.items() for body in report.get_bodies(pb.CellSum)}:
            self.trace.record_event(
                "CellsCombined", "S23", MANAGER_NODE_NAME, cells=list(sums), samples=list(sums.values())
            )
            self.queue_global_model(self.network.links)
