"""Finalizes a run: the last test, delivery and measurements, and each subnode's model file."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cellfed_core.coordination.manager_client import ManagerClient
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.reports.models import ModelFileWriter
from cellfed_core.coordination.variants.registry import Variant, VariantRegistry
from cellfed_core.methods.bundles import MODEL, PERSONALIZED, get_bundle_name
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import EncodedPart, decode, encode, split_payload
from cellfed_core.protocol.framing import ProtocolError, join_payloads
from cellfed_core.protocol.layout import Vectors
from cellfed_core.radio.emulator import RadioEmulator
from cellfed_core.storage.model_files import MAX_SCALARS_LENGTH
from central_node.evaluation.types import TypeAssigner
from central_node.link.session import Session, filter_connected, run_in_batches
from central_node.membership.member_registry import MemberRegistry
from central_node.rounds.delivery import ModelDelivery, build_default_request, build_recipient
from central_node.rounds.instructions import InstructionBuilder
from central_node.rounds.training import TrainingExchange

EMPTY_STATE = pb.SavedState()


@dataclass
class RunFinalizer:
    """Runs the final exchanges with the subnodes and saves the models."""

    serves_delivered_model: bool
    """False if the method's subnode component produces the model, which must then be collected from the subnode."""
    saves_subnode_models: bool
    """False if each subnode saves its model locally."""
    registry: MemberRegistry
    variants: VariantRegistry
    type_assigner: TypeAssigner
    delivery: ModelDelivery
    instructions: InstructionBuilder
    training: TrainingExchange
    manager: ManagerClient
    radio: RadioEmulator
    model_writer: ModelFileWriter
    progress: Progress
    _states: dict[str, pb.SavedState] = field(default_factory=dict, init=False)
    """The saved state of each finalized subnode, by id."""

    @property
    def collects_models(self) -> bool:
        return any(map(self._is_collected, self.variants.values()))

    async def close(self) -> None:
        """Run the final tests and measurements, and write all model files."""
        sessions = self.registry.list_active_sessions()
        links = [session.radio_link for session in sessions]
        self.radio.update_link_conditions(links)
        await self.type_assigner.run_final_tests(sessions)
        self.radio.synchronize_links(links)
        self.model_writer.delete_partial_files()
        self._states.clear()
        await self.delivery.deliver_models(map(build_default_request, filter_connected(sessions)), "S24")
        await run_in_batches(sessions, self._finalize_subnode)
        self.radio.synchronize_links(links)

        first_variant = next(iter(self.variants.values()))
        for variant in list(self.variants.values()):
            members = [member for member in self.registry.members.values() if member.variant == variant.id]
            global_state = self._choose_global_state(members)
            unmeasured_sessions = (
                [] if pb.PART_KEPT in variant.layout else _find_sessions_without_global_metric(sessions, variant)
            )
            if variant.federated_parts and (variant is first_variant or unmeasured_sessions):
                request = pb.Recipient(variant=variant.id, holding=pb.HOLDING_NOTHING)
                (global_model,) = await self._fetch_delivered_models(variant, [request])
                if variant is first_variant:
                    self.model_writer.save_model_file(first_variant, None, global_model, global_state)
                if unmeasured_sessions:
                    await self._measure_global_model(unmeasured_sessions, variant, global_model, global_state)
            if members and self.saves_subnode_models and not self._is_collected(variant):
                model_requests = list(map(_build_full_model_request, members))
                delivered_models = await self._fetch_delivered_models(variant, model_requests)
                for member, model in zip(members, delivered_models, strict=True):
                    self.model_writer.save_model_file(
                        variant, member.id, model, self._states.get(member.id, global_state)
                    )

    def _choose_global_state(self, members: Sequence[Member]) -> pb.SavedState:
        """Return the state of the subnode that trained most, and clear the global metrics measured with another."""
        if not (states := {member.id: self._states[member.id] for member in members if member.id in self._states}):
            return EMPTY_STATE
        source_member = max(
            (member for member in members if member.id in states),
            key=lambda member: (member.rounds_selected, member.training_rows, member.id),
        )
        is_incomplete = any(state.is_incomplete for state in states.values())
        state = pb.SavedState(scalars_json=states[source_member.id].scalars_json, is_incomplete=is_incomplete)
        for member in members:
            if not state.is_incomplete and states.get(member.id, state).scalars_json != state.scalars_json:
                member.global_metric = None
        return state

    def _is_collected(self, variant: Variant) -> bool:
        return self.saves_subnode_models and (not self.serves_delivered_model or pb.PART_KEPT in variant.layout)

    async def _finalize_subnode(self, session: Session) -> None:
        member, variant = session.member, self.variants[session.member.variant]
        instruction = self.instructions.build_instruction(session, 0)
        instruction.measure, instruction.validate = member.test_rows > 0, True
        member.global_metric = None  # The metric belongs to a previous model version.
        instruction.final_iterations = self.instructions.count_iterations(member)
        ready = await self.training.send_idle_instruction(session, instruction, self.progress.round)
        if len(ready.saved_state.scalars_json) > MAX_SCALARS_LENGTH:
            raise ProtocolError(f"scalars_json holds at most {MAX_SCALARS_LENGTH} characters")
        state = self._states[member.id] = ready.saved_state if ready.HasField("saved_state") else EMPTY_STATE
        if self._is_collected(variant):
            final_model = await self._collect_final_model(session, variant)
            self.model_writer.save_model_file(variant, member.id, final_model, state)

    async def _measure_global_model(
        self, sessions: Sequence[Session], variant: Variant, model: Vectors, state: pb.SavedState
    ) -> None:
        """Have `sessions` measure the global `model`. This evaluation traffic is excluded from bytes and airtime."""
        parts = [encode(variant.layout[part], pb.UploadForm(part=part), vector) for part, vector in model.items()]
        request = pb.GlobalMeasurementRequest(parts=[part.header for part in parts])
        if not state.is_incomplete and any(self._states.get(session.id, EMPTY_STATE) != state for session in sessions):
            request.saved_state.CopyFrom(state)
            request.saved_state.SetInParent()
        payload = join_payloads([part.data for part in parts])

        async def request_measurement(session: Session) -> None:
            await session.send(request, "", self.progress.round, is_counted=False, payload=payload)
            response = (await session.receive_message((pb.Measurement,))).expect_body_type(pb.Measurement)
            await self.radio.charge_uplink(session.radio_link, response, "", is_charged=False, is_counted=False)
            if response.body.HasField("global_metric"):
                session.member.global_metric = response.body.global_metric

        await run_in_batches(sessions, request_measurement)

    async def _collect_final_model(self, session: Session, variant: Variant) -> Vectors:
        """Return the final model of `session`. This evaluation traffic is excluded from bytes and airtime."""
        await session.send(pb.PersonalModelRequest(), "", self.progress.round, is_counted=False)
        upload = (await session.receive_message((pb.LocalModelUpload,))).expect_body_type(pb.LocalModelUpload)
        await self.radio.charge_uplink(session.radio_link, upload, "", is_charged=False, is_counted=False)
        parts = list(split_payload(upload.body.parts, upload.payload))
        if {part.header.part for part in parts} != variant.layout.keys() - {pb.PART_FROZEN}:
            raise ProtocolError("a final model with other parts than the model")
        return {part.header.part: decode(variant.layout[part.header.part], part) for part in parts}

    async def _fetch_delivered_models(self, variant: Variant, recipients: list[pb.Recipient]) -> list[Vectors]:
        """Return the model of each of `recipients`: the global model, overlaid with any individualized layers."""
        plan, messages = await self.manager.fetch_deliveries(recipients, self.registry.compute_active_census())
        models: list[Vectors] = [{} for _ in recipients]
        for name in (MODEL, PERSONALIZED):
            for route, message in zip(plan.routes, messages, strict=True):
                header = message.body.header
                if get_bundle_name(header) == name and header.part:
                    vector = decode(variant.layout[header.part], EncodedPart(header, message.payload))
                    for index in route.recipients:
                        if name == MODEL or recipients[index].as_individualized or header.part not in models[index]:
                            models[index][header.part] = vector
        return models


def _find_sessions_without_global_metric(sessions: Sequence[Session], variant: Variant) -> list[Session]:
    variant_sessions = (session for session in filter_connected(sessions) if session.member.variant == variant.id)
    return [session for session in variant_sessions if session.member.metrics and session.member.global_metric is None]


def _build_full_model_request(member: Member) -> pb.Recipient:
    request = build_recipient(member)
    request.holding = pb.HOLDING_NOTHING
    request.as_global, request.as_individualized = not member.individualized, member.individualized
    return request
