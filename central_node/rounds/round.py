"""One cell's part of a round, as the steps that the coordinator commands."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.coordination.backhaul import Command, MessageBatch, Report
from cellfed_core.errors import BatteriesDepletedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import NO_PAYLOAD, ProtocolError
from central_node.evaluation.types import TypeAssigner
from central_node.link.session import MAX_CONCURRENT_PROCEDURES, EndCause, Session, filter_connected, run_in_batches
from central_node.membership.member_registry import MemberRegistry
from central_node.rounds.delivery import ModelDelivery, build_default_request
from central_node.rounds.instructions import InstructionBuilder
from central_node.rounds.planning import RoundPlan, RoundPlanner
from central_node.rounds.signals import relay_signals
from central_node.rounds.uploads import UploadReceiver


@dataclass
class Round:
    """Selects, tests, delivers (S24), has the subnodes train (S21), and accumulates their uploads (S22)."""

    measure_every: int
    registry: MemberRegistry
    planner: RoundPlanner
    type_assigner: TypeAssigner
    delivery: ModelDelivery
    instructions: InstructionBuilder
    uploads: UploadReceiver

    def __post_init__(self) -> None:
        self.radio = self.planner.radio
        self.progress = self.planner.progress
        self.accumulator = self.uploads.accumulator

    async def execute_step(self, command: Command) -> Report:
        """Execute `command`, and return the report with the aggregate's messages."""
        body, report, aggregate = command.body, pb.CellReport(), Aggregate()
        match body.step:
            case pb.CELL_STEP_EXCHANGE:
                aggregate = await relay_signals(body, self.registry, self.radio, self.progress.round, report)
            case pb.CELL_STEP_SELECT:
                await self._select_and_test(body, report)
            case pb.CELL_STEP_PLAY:
                await self._deliver_and_train(body)
                report.interference_w.update(self.accumulator.compute_interference_w())
            case pb.CELL_STEP_ACCEPT:
                await self.uploads.accept_arrivals(body.subnodes)
            case pb.CELL_STEP_COLLECT:
                self.radio.interference_w = body.interference_w
                aggregate = await self._close_accumulator(report)
            case pb.CELL_STEP_CONCLUDE:
                await self._conclude_round(command, report)
            case pb.CELL_STEP_IDLE:
                self.accumulator.conclude_round(command, {})
            case _:
                raise ProtocolError(f"the central node cannot execute step {body.step} now; do the versions differ?")
        if body.step not in (pb.CELL_STEP_EXCHANGE, pb.CELL_STEP_CONCLUDE):
            report.in_flight.extend(self.uploads.list_in_flight())
            report.accepted.update(self.uploads.received.staleness)
        return MessageBatch(report, NO_PAYLOAD, aggregate.to_messages())

    async def _select_and_test(self, command: pb.CellCommand, report: pb.CellReport) -> None:
        """A cell selects its proportion of the quorum and of `command.min_selected`."""
        members, grants = self.registry.list_active_sessions(), self.uploads.begin_round()
        if retraining_ids := set(command.retraining):
            members = [session for session in members if session.id in retraining_ids]
        fraction = Fraction(len(members), len(retraining_ids) or self.registry.compute_active_census().members or 1)
        quorum = math.ceil(fraction * self.planner.scenario.federation.quorum)
        min_selected, plan = math.ceil(fraction * command.min_selected), RoundPlan(members)
        try:
            if len(members) >= self.accumulator.min_selected:
                min_selected = max(min_selected, self.accumulator.min_selected)
                plan = self.planner.plan_round(members, set(command.subnodes), grants, quorum, min_selected)
        except BatteriesDepletedError:
            report.batteries_empty, plan = True, RoundPlan([])
        self.plan, busy = plan, [session for session in members if session.id in grants]
        self.uploads.restore_downlink_queues(plan, busy)
        await self.type_assigner.run_pre_training_tests(plan.members, plan.selected, busy)
        report.length_s = self.uploads.schedule_training(plan)
        report.subnodes[:] = [session.id for session in filter_connected(plan.selected)]

    async def _deliver_and_train(self, command: pb.CellCommand) -> None:
        plan, is_first_round = self.plan, self.progress.finished_rounds == 0
        sessions = filter_connected(plan.members if is_first_round and self._is_measured() else plan.selected)
        request = await self.accumulator.negotiate_sum(command.sum, filter_connected(plan.selected))
        self.accumulator.begin_round(request, filter_connected(plan.selected))
        relative_sizes = await self.delivery.deliver_models(map(build_default_request, sessions), "S24")
        for member in (session.member for session in plan.selected):
            member.downlink_load = relative_sizes.get(member.id, member.downlink_load)
        await self.type_assigner.deliver_piggybacked_models()
        selected_ids = {session.id for session in plan.selected}

        async def instruct_subnode(session: Session) -> pb.TrainingInstruction | None:
            """Return the instruction of a selected `session`. Any other only measures, and returns None."""
            iterations = self.instructions.count_iterations(session.member) if session.id in selected_ids else 0
            instruction = self.instructions.build_instruction(session, iterations)
            instruction.measure = self._is_measured() and session.member.test_rows > 0
            await self.type_assigner.extend_instruction(instruction, session)
            if session.id not in selected_ids:
                await self.uploads.training.send_idle_instruction(session, instruction, self.progress.round)
                return None
            if session.id in plan.blocks:
                instruction.resource_block = plan.blocks[session.id]
            self.accumulator.extend_instruction(instruction, session)
            return instruction

        if len(sessions) - len(selected_ids) > MAX_CONCURRENT_PROCEDURES:
            await run_in_batches([session for session in sessions if session.id not in selected_ids], instruct_subnode)
            sessions = filter_connected(plan.selected)
        await self.uploads.start_training(plan, sessions, instruct_subnode, command.length_s)

    async def _close_accumulator(self, report: pb.CellReport) -> Aggregate:
        self.plan, self._result = self.uploads.get_executed_plan(self.plan), pb.AggregationResult()
        received, aggregate = self.uploads.received, await self.accumulator.close_round(self._result)
        report.sum_loss_reason = max(aggregate.lost.values(), default="")
        received.lost_count += len(aggregate.lost)
        for subnode in (*self._result.rejected, *aggregate.lost):
            received.staleness.pop(subnode, None)
        report.rejected.update(received.rejected | dict(self._result.rejected))
        report.selected, report.length_s, report.lost = len(self.plan.selected), self.plan.length_s, received.lost_count
        return aggregate

    async def _conclude_round(self, command: Command, report: pb.CellReport) -> None:
        plan, result, received = self.plan, self._result, self.uploads.received
        result.MergeFrom(command.body.result)
        if result.aggregated or result.round_lost:
            self.accumulator.conclude_round(
                command, {upload.subnode: upload.version for upload in self.uploads.list_in_flight()}
            )
        counted_ids = received.staleness.keys() - result.rejected.keys() if result.aggregated else set()
        if command.body.length_s:
            rates_bps = {subnode: received.rates_bps[subnode] for subnode in counted_ids}
            self.planner.record_outcome(replace(plan, length_s=command.body.length_s), rates_bps, result.update_norms)
        for subnode in counted_ids:
            self.registry.members[subnode].last_upload_staleness = received.staleness[subnode]
        requested_ids = [subnode for subnode in result.test_requests if subnode in received.uploads]
        await self.type_assigner.process_piggybacked_results(received.uploads, requested_ids)
        self.planner.record_energy_use(plan.members)
        if plan.members != self.registry.list_active_sessions():  # Otherwise no session has ended.
            timed_out = (session for session in plan.members if session.end_cause is EndCause.TIMED_OUT)
            report.late.update({session.id: session.ended.result() for session in timed_out})

    def _is_measured(self) -> bool:
        """Return True if this round measures. The initial model is measured only if the plan may omit members."""
        version = self.progress.finished_rounds
        is_due = bool(self.measure_every) and version % self.measure_every == 0
        return is_due and (version > 0 or self.plan.may_omit_members)
