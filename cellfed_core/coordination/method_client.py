"""S22, S23: passes a round's aggregate to the method on the management node."""

from collections.abc import Mapping
from dataclasses import dataclass

from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.coordination.backhaul import Report
from cellfed_core.coordination.manager_client import ManagerClient
from cellfed_core.coordination.member import Member
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import TraceWriter


@dataclass
class MethodClient:
    """Runs the method's `aggregate` in every round."""

    manager: ManagerClient
    quorum: int
    members: Mapping[str, Member]
    trace: TraceWriter

    async def aggregate(
        self, aggregate: Aggregate, request: pb.AggregationRequest, reports: Mapping[int, Report]
    ) -> pb.AggregationResult:
        """Submit `aggregate` with `request`, and trace the outcome for the uploads that `reports` list as accepted."""
        staleness = {subnode: rounds for report in reports.values() for subnode, rounds in report.body.accepted.items()}
        if self.quorum > 1 and len(staleness) < self.quorum:  # A Poisson sample is released even if it is empty.
            aggregate = Aggregate(aggregate.uploads)
        result = await self.submit_aggregate(aggregate, request)
        if result.aggregated:
            ids = sorted(staleness.keys() - result.rejected.keys())
            fields = {"staleness": list(map(staleness.get, ids))} if any(map(staleness.get, ids)) else {}
            self.trace.record_event("Aggregation", "S23", self.manager.name, ids, uploads=len(ids), **fields)
        return result

    async def submit_aggregate(self, aggregate: Aggregate, request: pb.AggregationRequest) -> pb.AggregationResult:
        """Send `aggregate` and `request` to the management node, and return its result."""
        await self.manager.send_aggregate(aggregate)
        result = await self.manager.send_request(request, "S23", pb.AggregationResult)
        for subnode, reason in sorted(result.rejected.items()):
            destinations = [subnode] if subnode in self.members else []
            self.trace.record_event("Rejected", "S23", self.manager.name, destinations, reason=reason)
        return result
