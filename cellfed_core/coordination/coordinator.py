"""One round over all cells: select, train (S21), upload (S22), merge, invert the transforms, aggregate (S23)."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cellfed_core.aggregation.aggregate import Aggregate, SumLostError
from cellfed_core.aggregation.sum_decoder import SumDecoder
from cellfed_core.coordination.backhaul import Report
from cellfed_core.coordination.cells import CellClient
from cellfed_core.coordination.method_client import MethodClient
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.reports.writer import Membership
from cellfed_core.coordination.signalling import SignalRelay
from cellfed_core.coordination.triggers import RoundTrigger
from cellfed_core.coordination.tuning import Tuner
from cellfed_core.errors import BatteriesDepletedError
from cellfed_core.methods.logged_metrics import average_logged_metrics, filter_logged_metrics
from cellfed_core.protocol import pb

# The management node evicts its record of a subnode that has been absent for this many rounds.
RETIRED_AFTER_ROUNDS = 100


class RoundAttempt(NamedTuple):
    """The outcome of one attempt at a round."""

    result: pb.AggregationResult
    """Unless `aggregated` or `round_lost` is set, the round must be repeated."""
    selected_count: int
    length_s: float
    """The planned duration of the round."""
    rejected: dict[str, str]
    timed_out: dict[str, str]
    sum_loss_reason: str = ""


@dataclass
class Coordinator:
    """Runs each step of a round in all `cells`, and passes their merged aggregate to the method."""

    cells: CellClient
    trigger: RoundTrigger
    decoder: SumDecoder
    method: MethodClient
    registry: Membership
    progress: Progress
    tuner: Tuner

    async def run_round(
        self, excluded_ids: Collection[str], durable: bool, retraining_ids: Collection[str] = ()
    ) -> RoundAttempt:
        """Run one attempt, avoiding `excluded_ids` in the selection. `durable` requests a checkpoint synced to disk.

        If enough of `retraining_ids` remain for a quorum, only they are candidates.
        """
        members, quorum = self.registry.list_active_members(), self.trigger.scenario.federation.quorum
        retraining_ids = retraining_ids if len(set(retraining_ids).difference(excluded_ids)) >= quorum else ()
        required_count = self.trigger.count_required_uploads(len(retraining_ids or members))
        reports = await self.cells.run_step(
            pb.CELL_STEP_SELECT, subnodes=excluded_ids, min_selected=required_count, retraining=retraining_ids
        )
        cohort = {subnode: cell for cell, report in reports.items() for subnode in report.body.subnodes}
        bodies = [report.body for report in reports.values()]
        training_count = len(cohort) + sum(len(body.in_flight) for body in bodies)
        if training_count < quorum and any(body.batteries_empty for body in bodies):
            raise BatteriesDepletedError
        reports = await self.cells.run_step(
            pb.CELL_STEP_PLAY,
            sum=await self.decoder.prepare_sum(SignalRelay(self.cells.run_step, cohort, "S22"), members),
            length_s=min((body.length_s for body in bodies if body.length_s), default=0.0),
        )
        await self._await_trigger(reports, required_count)
        interference_w = sum((Counter(report.body.interference_w) for report in reports.values()), Counter[int]())
        reports = await self.cells.run_step(pb.CELL_STEP_COLLECT, interference_w=interference_w)
        return await self._aggregate_and_conclude(reports, durable)

    async def run_idle_round(self, durable: bool) -> None:
        """Advance every node to the next round without changing a model, as after a round whose uploads were lost."""
        request = build_aggregation_request(self.registry, self.progress.round)
        request.durable, request.uploads_lost = durable, True
        result = await self.method.aggregate(Aggregate(), request, {})
        await self.cells.run_step(pb.CELL_STEP_IDLE, result=result, durable=durable)

    async def _await_trigger(self, reports: Mapping[int, Report], required_count: int) -> None:
        while True:
            in_flight = [upload for report in reports.values() for upload in report.body.in_flight]
            missing_count = required_count - sum(len(report.body.accepted) for report in reports.values())
            if (ids := self.trigger.choose_arrivals(in_flight, missing_count, self.progress.finished_rounds)) is None:
                return
            reports = await self.cells.run_step(pb.CELL_STEP_ACCEPT, subnodes=ids)

    async def _aggregate_and_conclude(self, reports: Mapping[int, Report], durable: bool) -> RoundAttempt:
        bodies, members = [report.body for report in reports.values()], self.registry.members
        aggregate = Aggregate.from_messages([message for report in reports.values() for message in report.preceding])
        accepted_ids = sorted(subnode for body in bodies for subnode in body.accepted)
        attack = self.trigger.scenario.attack
        if attacker_ids := list(filter(attack.is_attacker, accepted_ids)):
            self.method.trace.record_event("Attack", "S22", self.method.manager.name, attacker_ids, attack=attack.kind)
        request = build_aggregation_request(self.registry, self.progress.round)
        request.durable, request.uploads_lost = durable, any(body.lost for body in bodies)
        request.training.update({upload.subnode: upload.version for body in bodies for upload in body.in_flight})
        loss_reason = max((body.sum_loss_reason for body in bodies), default="")
        min_staleness = min((staleness for body in bodies for staleness in body.accepted.values()), default=0)
        try:
            aggregate = await self.decoder.decode_sum(aggregate, [members[id] for id in accepted_ids], min_staleness)
        except SumLostError as error:
            aggregate, loss_reason, request.uploads_lost = Aggregate(), str(error), False
        decision = self.tuner.decide_round(self.registry.list_active_members(), set(accepted_ids))
        request.best_models = decision.best_models
        result = await self.method.aggregate(aggregate, request, reports)
        if result.aggregated:
            self.tuner.commit_decision(decision)
        counted_ids = [subnode for subnode in accepted_ids if result.aggregated and subnode not in result.rejected]
        for subnode in counted_ids:  # A cell may crash before its next report.
            members[subnode].last_upload_round = self.progress.round
        length_s = max((body.length_s for body in bodies), default=0.0)
        has_elapsed = result.aggregated or request.uploads_lost or loss_reason
        reports = await self.cells.run_step(
            pb.CELL_STEP_CONCLUDE, result=result, length_s=length_s if has_elapsed else 0, durable=durable
        )
        tables = (members[subnode].logged_metrics for subnode in counted_ids if not attack.is_attacker(subnode))
        self.progress.logged_metrics = filter_logged_metrics(
            average_logged_metrics(tables) | dict(result.logged_metrics)
        )
        return RoundAttempt(
            result,
            sum(body.selected for body in bodies),
            length_s,
            {subnode: reason for body in bodies for subnode, reason in body.rejected.items()} | dict(result.rejected),
            {subnode: reason for report in reports.values() for subnode, reason in report.body.late.items()},
            "" if result.aggregated else loss_reason,
        )


def build_aggregation_request(registry: Membership, round: int) -> pb.AggregationRequest:
    """Return the request for `round`, with the census and the ids of the absent and retired members of `registry`."""
    absent_since = {member.id: member.absent_since for member in registry.members.values() if member.absent_since}
    cutoff = round - RETIRED_AFTER_ROUNDS
    return pb.AggregationRequest(
        retired=[subnode for subnode, since in absent_since.items() if since == cutoff],
        absent=[subnode for subnode, since in absent_since.items() if since >= cutoff],
        census=registry.compute_active_census(),
    )
