"""S22 under `[privacy]` with `federation.cell_rounds` above 1: the cell unmasks its own sum and adds the noise."""

from collections.abc import Mapping, Sequence
from typing import Any

from cellfed_core.aggregation.aggregate import Aggregate, SumLostError
from cellfed_core.aggregation.cell_sums import CellBudget, CellLedger
from cellfed_core.aggregation.sum_decoder import SumDecoder
from cellfed_core.coordination.backhaul import MessageBatch, Report
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.signalling import SignalRelay
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import NO_PAYLOAD
from cellfed_core.tracing.writer import TraceWriter
from central_node.link.session import Session
from central_node.membership.joining import JoinProcedures
from central_node.membership.member_registry import MemberRegistry
from central_node.rounds.accumulators.base import Accumulator, AccumulatorWrapper
from central_node.rounds.signals import relay_signals
from central_node.rounds.training import Upload


class DecodedSumAccumulator(AccumulatorWrapper):
    """Runs a `SumDecoder` over the subnodes of one cell, so that its aggregate is a mean update."""

    def __init__(
        self, inner: Accumulator, joining: JoinProcedures, registry: MemberRegistry, trace: TraceWriter
    ) -> None:
        self.inner, self.progress = inner, joining.progress
        self._registry, self._radio, self._ledger = registry, joining.radio, CellLedger()
        self._decoder = SumDecoder(joining.scenario, self._ledger, joining.variants, self.progress, trace, CellBudget)
        self._decoder.quorum, self.min_selected = 1, self._decoder.summation.min_term_count

    async def negotiate_sum(self, request: pb.SumRequest, selected: Sequence[Session]) -> pb.SumRequest:
        self._ledger.is_repeated, self._contributors = request.term.repeated, list[Member]()
        self._staleness = list[int]()
        if self._decoder.budget:
            self._decoder.budget.noise_multiplier = request.noise_multiplier
        members = [session.member for session in self._registry.list_active_sessions()]
        if len(members if self._decoder.budget else selected) < self.min_selected:
            return pb.SumRequest(is_aborted=True, row_count=1)
        relay = SignalRelay(self._exchange_signals, {session.id: 0 for session in selected}, "S22")
        return await self._decoder.prepare_sum(relay, members) or request

    def begin_round(self, request: pb.SumRequest, selected: Sequence[Session]) -> None:
        self._request = request
        self.inner.begin_round(request, selected)

    async def add_upload(self, session: Session, upload: Upload, instruction: pb.TrainingInstruction) -> str | None:
        if not (reason := await super().add_upload(session, upload, instruction)):
            self._contributors.append(session.member)
            self._staleness.append(self.progress.finished_rounds - instruction.version)
        return reason

    async def close_round(self, result: pb.AggregationResult) -> Aggregate:
        if self._request.is_aborted:
            return Aggregate()
        reason = "too few masked terms or shares arrived in a cell"
        try:
            aggregate = await self._decoder.decode_sum(
                await self.inner.close_round(result), self._contributors, min(self._staleness, default=0)
            )
        except SumLostError as error:
            aggregate, reason = Aggregate(), str(error)
        if aggregate.mean is None and not aggregate.lost:
            return Aggregate(lost={member.id: reason for member in self._contributors})
        return aggregate

    async def _exchange_signals(
        self, step: pb.CellStep.ValueType, fields_by_cell: Mapping[int, Mapping[str, Any]], **fields: Any
    ) -> dict[int, Report]:
        command, report = pb.CellCommand(**fields, **fields_by_cell.get(0, {})), pb.CellReport()
        await relay_signals(command, self._registry, self._radio, self.progress.round, report)
        return {0: MessageBatch(report, NO_PAYLOAD, [])}
