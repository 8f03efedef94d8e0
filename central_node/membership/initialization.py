"""S501, a cell's side: holds the applicants, and sends the initial subnodes their model.

central node                      subnodes
    | --- GroupNumber -------------> |   broadcast
    | --- BuildRequest ------------> |   to one of each size
    | <-- InitialModel ------------- |
    | --- InitialModel ------------> |   multicast
"""

import asyncio
from dataclasses import dataclass
from typing import Any

from cellfed_core.coordination.backhaul import MessageBatch, Report
from cellfed_core.coordination.variants.model_memory import require_models_fit
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.coordination.variants.warm_start import build_catch_up_relay
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import NO_PAYLOAD, FramedMessage
from cellfed_core.radio.emulator import RadioEmulator
from central_node.evaluation.signalling import TestDrivenTypeAssigner
from central_node.evaluation.types import TypeAssigner
from central_node.link.session import Session, filter_connected, run_for_sessions, run_in_batches
from central_node.membership.joining import JoinProcedures
from central_node.membership.member_registry import MemberRegistry, SessionState

INITIALIZATION_STEPS = (pb.CELL_STEP_GATHER, pb.CELL_STEP_ENROL, pb.CELL_STEP_BUILD, pb.CELL_STEP_START)


@dataclass
class CellInitializer:
    """Executes the INITIALIZATION_STEPS."""

    registry: MemberRegistry
    variants: VariantRegistry
    join_procedures: JoinProcedures
    type_assigner: TypeAssigner
    radio: RadioEmulator

    def __post_init__(self) -> None:
        self._initialized = asyncio.get_running_loop().create_future()
        self.rejection_reasons: dict[str, str] = {}
        self._initial_sessions: dict[str, Session] = {}
        if self.registry.members:  # The run is being resumed.
            self._initialized.set_result(None)

    @property
    def is_initialized(self) -> bool:
        return self._initialized.done()

    def record_rejection(self, session: Session, reason: str) -> None:
        """Record `reason` for a rejected shard's `session`, so that initialization does not wait for it."""
        if not self.is_initialized and not session.member.private_data:
            self.rejection_reasons[session.id] = reason

    async def await_initialization(self, session: Session) -> bool:
        """Await initialization. Return False if `session` is connected but not an initial subnode and must attach."""
        self.rejection_reasons.pop(session.id, None)
        self.registry.set_state(session, SessionState.AWAITING_START)
        futures: list[asyncio.Future[Any]] = [self._initialized, session.ended]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if self.registry.get_sessions_in_state(SessionState.AWAITING_START).get(session.id) is not session:
            return True
        self.registry.set_state(session, SessionState.JOINING)
        return False

    async def execute_step(self, command: pb.CellCommand) -> Report:
        """Execute `command`, and report why each initial subnode that has left did so."""
        applicants, sessions = self.registry.get_sessions_in_state(SessionState.AWAITING_START), self._initial_sessions
        match command.step:
            case pb.CELL_STEP_GATHER:
                profiles: list[FramedMessage] = [
                    FramedMessage.from_body(
                        pb.SubnodeProfile(subnode=subnode, profile=session.profile, is_applicant=True)
                    )
                    for subnode, session in (applicants.items() if command.at_once else ())
                ]
                report = pb.CellReport(selected=len(applicants), rejected=self.rejection_reasons)
                return MessageBatch(report, NO_PAYLOAD, profiles)
            case pb.CELL_STEP_ENROL:
                sessions |= {subnode: applicants[subnode] for subnode in command.subnodes if subnode in applicants}
                await self._enrol_subnodes(list(sessions.values()), command)
            case pb.CELL_STEP_BUILD:
                builders = [sessions[subnode] for subnode in command.subnodes if subnode in sessions]
                await run_for_sessions(builders, lambda session: self._build_variant(session, command.blueprint))
            case _:
                self._initial_sessions = {}
                await self._start_subnodes(list(sessions.values()), command)
        failures = {subnode: "it left" for subnode in command.subnodes if subnode not in sessions}
        failures |= {subnode: session.ended.result() for subnode, session in sessions.items() if session.ended.done()}
        return MessageBatch(pb.CellReport(rejected=failures), NO_PAYLOAD, [])

    async def _enrol_subnodes(self, sessions: list[Session], command: pb.CellCommand) -> None:
        for session in sessions:
            self.registry.set_state(session, SessionState.STARTING)
        self.radio.update_link_conditions([session.radio_link for session in sessions])
        for session in (session for session in sessions if session.id in command.refusals):
            await session.reject_subnode(command.refusals[session.id])
        await self.join_procedures.send_group_numbers(sessions, "S501")

    async def _build_variant(self, builder: Session, model_spec: pb.Blueprint) -> None:
        variant = await self.join_procedures.build_variant(builder, model_spec, "S501")
        # `run` and `simulate` launch these subnodes on this machine.
        if builder.id in self.registry.supervision.subnodes:
            require_models_fit(self.join_procedures.scenario, variant.model)

    async def _start_subnodes(self, initial_subnodes: list[Session], command: pb.CellCommand) -> None:
        session_groups: dict[str, list[Session]] = {variant_id: [] for variant_id in self.variants}
        for session in filter_connected(initial_subnodes):
            session.member.variant = command.variants[session.id]
            session_groups[session.member.variant].append(session)
        for sessions in filter(None, session_groups.values()):
            # Multiple variants start from their aligned mean, which is sent in the first delivery.
            await self.join_procedures.multicast_initial_model(
                sessions, include_federated_parts=len(self.variants) == 1
            )
        await run_in_batches(initial_subnodes, lambda session: self.join_procedures.confirm_delivery(session, "S501"))
        warm_start_sessions = [
            session
            for session in filter_connected(initial_subnodes)
            if self.join_procedures.load_previous_weights(session.member)
        ]
        await run_for_sessions(
            warm_start_sessions, lambda session: self.join_procedures.send_structure(session, "S501")
        )
        for session in filter_connected(initial_subnodes):
            self.type_assigner.assign_initial_type(session.member)
            if self.variants.previous_run and isinstance(self.type_assigner, TestDrivenTypeAssigner):
                self.variants.previous_run.copy_type_to(session.member, self.join_procedures.scenario)
            self.registry.admit_session(session)
        self._initialized.set_result(None)  # The remaining applicants and later subnodes attach.
        await self.relay_previous_models()

    async def relay_previous_models(self) -> None:
        """Before round 1, relay the individualized members' models from `model.start_from` to the management node."""
        previous_run = self.variants.previous_run
        if not previous_run or self.join_procedures.scenario.sum_only_setting:
            return
        for member in (session.member for session in self.registry.list_active_sessions()):
            model = self.variants[member.variant].model
            if member.individualized and (weights := previous_run.load_subnode_weights(member.id, model)):
                relay, payload = build_catch_up_relay(member, model, weights)
                result = await self.join_procedures.manager.send_request(relay, "S501", pb.AggregationResult, payload)
                if not result.aggregated:
                    raise CellfedError(f"the previous model of {member.id} was rejected: {result.rejected[member.id]}")
