"""The check of the subnodes' new rows at a round boundary.

central node                    subnode
    | --- TrainingInstruction ---> |   after its last training: the final candidate, with 0 iterations
    | --- MonitoringRequest -----> |
    | <-- Measurement ------------ |   if it has new test rows
    | <-- DriftReport ------------ |   if its new rows have drifted
    | <-- MonitoringReport ------- |
"""

import math
from dataclasses import dataclass
from functools import partial

from cellfed_core.config import Scenario
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.variants.profiles import validate_samples_per_round
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import ProtocolError
from central_node.link.session import Session, run_for_sessions
from central_node.rounds.delivery import build_default_request
from central_node.rounds.instructions import get_loss_name
from central_node.rounds.planning import RoundPlan
from central_node.rounds.round import Round


@dataclass
class CellMonitor:
    """Executes CELL_STEP_MONITOR with the procedures of `round`."""

    scenario: Scenario
    round: Round

    async def execute_step(self, command: pb.CellCommand) -> pb.CellReport:
        """Check the members that are not training. Outside the life cycle, check only those that announced new rows."""
        round, report = self.round, pb.CellReport()
        if command.is_idle:
            await round.uploads.finish_rounds()
        sessions = [
            session
            for session in round.registry.list_active_sessions()
            if session.id not in round.uploads.pending and (self.scenario.is_continuous or session.member.has_new_rows)
        ]
        links = [session.radio_link for session in sessions]
        round.radio.update_link_conditions(links)
        busy = [session for session in round.registry.list_active_sessions() if session.id in round.uploads.pending]
        round.uploads.restore_downlink_queues(RoundPlan(sessions), busy)
        if command.is_idle:
            await self._offer_candidates([session for session in sessions if self._lacks_candidate(session)])
        await run_for_sessions(sessions, partial(self._check_subnode, command, report))
        round.radio.synchronize_links(links)
        round.planner.record_energy_use(sessions)
        return report

    def _lacks_candidate(self, session: Session) -> bool:
        """Without `lifecycle.enabled`, a subnode stores no active model, so a new session needs the model again."""
        has_model = self.scenario.lifecycle.enabled or bool(session.delivered_versions)
        return not has_model or session.member.offered_version < max(session.member.last_upload_round, 1)

    async def _offer_candidates(self, sessions: list[Session]) -> None:
        round = self.round
        await round.delivery.deliver_models(map(build_default_request, sessions), "S24")

        async def offer_candidate(session: Session) -> None:
            instruction = round.instructions.build_instruction(session, 0)
            instruction.measure, instruction.validate = bool(round.measure_every and session.member.test_rows), True
            await round.uploads.training.send_idle_instruction(session, instruction, round.progress.round)
            session.member.offered_version = instruction.version

        await run_for_sessions(sessions, offer_candidate)

    async def _check_subnode(self, command: pb.CellCommand, report: pb.CellReport, session: Session) -> None:
        member, round, outcome = session.member, self.round, pb.MonitoringOutcome()
        if member.last_upload_round == round.progress.finished_rounds:
            member.trained_period = member.period
        await session.send(self._build_request(member, command.period), "", round.progress.round)
        expected_types = [pb.MonitoringReport, pb.Measurement, pb.DriftReport]
        while pb.MonitoringReport in expected_types:
            message = await session.receive_message(tuple(expected_types))
            expected_types.remove(type(body := message.body))
            await round.radio.charge_uplink(
                session.radio_link, message, "", is_charged=not isinstance(body, pb.Measurement)
            )
            if isinstance(body, pb.Measurement):
                if body.HasField("new_rows_metric") and not math.isnan(body.new_rows_metric):
                    outcome.new_rows_metric = body.new_rows_metric
                if body.metrics:
                    round.uploads.training.record_measurement(member, body)
            elif isinstance(body, pb.DriftReport):
                outcome.drift.CopyFrom(body)
            elif isinstance(body, pb.MonitoringReport):
                outcome.report.CopyFrom(body)
        self._record_rows(session, outcome.report, command.period)
        if outcome.HasField("drift") and not (outcome.drift.from_inputs or self.scenario.privacy.epsilon):
            member.drift_period = min(outcome.drift.first_period, command.period)
            member.first_period = member.drift_period if outcome.drift.obsoletes_rows else member.first_period
            round.type_assigner.record_anomaly(member)
        report.monitoring[member.id].CopyFrom(outcome)

    def _record_rows(self, session: Session, report: pb.MonitoringReport, period: int) -> None:
        member, max_rows = session.member, self.scenario.limits.rows
        member.has_new_rows = False
        if not report.training_rows:  # The task has no rows.
            return
        if (row_count := max(report.training_rows, report.validation_rows, report.test_rows)) > max_rows:
            raise ProtocolError(f"{row_count} rows exceed limits.rows = {max_rows}; set data.retention_rows")
        validate_samples_per_round(self.scenario.training, session.cap_row_count(report.training_rows))
        member.training_rows = session.cap_row_count(report.training_rows)
        member.validation_rows, member.test_rows = report.validation_rows, report.test_rows
        if report.new_rows:
            member.period = period

    def _build_request(self, member: Member, period: int) -> pb.MonitoringRequest:
        scenario, measure_every = self.scenario, self.round.measure_every
        events = sorted(scenario.events, key=lambda event: event.round) if scenario.streams_generated_rows else []
        moves = [
            pb.ScriptedMove(period=event.round - 1, surroundings=event.surroundings, duration_rounds=event.over_rounds)
            for event in events
            if event.action == "move" and event.affects_subnode(member.id)
        ]
        return pb.MonitoringRequest(
            period=period,
            previous_period=member.period,
            trained_period=member.trained_period,
            drift_period=member.drift_period,
            first_period=member.first_period,
            moves=moves,
            loss=get_loss_name(scenario),
            measure=bool(measure_every) and self.round.progress.finished_rounds % measure_every == 0,
        )
