"""The lower tier of hierarchical aggregation: only the cell's model crosses the backhaul, every `cell_rounds` rounds.

    cell round      C <- sum_k n_k M_k / sum_k n_k       over the cell's uploads
    global round    A  = sum_c w_c C_c / sum_c w_c       w_c is the sum of those n_k since the last global round

The method aggregates A as a single upload, and every cell continues from the result.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.config import Scenario
from cellfed_core.coordination.backhaul import Command
from cellfed_core.coordination.manager_client import ManagerClient
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.tiers import CellModel, is_global_round
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter
from central_node.rounds.accumulators.base import AccumulatorWrapper


@dataclass
class TierAccumulator(AccumulatorWrapper):
    """Averages the aggregates of `inner` into the cell's model."""

    tier: CellModel
    manager: ManagerClient
    """The client of `tier`."""
    scenario: Scenario
    progress: Progress
    trace: TraceWriter

    async def close_round(self, result: pb.AggregationResult) -> Aggregate:
        await self.manager.send_aggregate(aggregate := await self.inner.close_round(result))
        result.MergeFrom(tier_result := self.tier.average_uploads())
        for subnode, reason in sorted(tier_result.rejected.items()):
            self.trace.record_event("Rejected", "S23", CENTRAL_NODE_NAME, [subnode], reason=reason)
        exported = self.tier.export_aggregate() if is_global_round(self.scenario, self.progress.round) else Aggregate()
        return replace(exported, lost=aggregate.lost)

    def conclude_round(self, command: Command, in_flight_versions: Mapping[str, int]) -> None:
        self.tier.end_round(in_flight_versions)
        self.tier.apply_global_model(command)
