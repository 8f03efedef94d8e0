"""S1103 to S1107: attaches a newcomer while training continues.

central node                           newcomer
    | --- InitialModel -----------------> |   S1103, the structure
    | --- FederatedModelDelivery -------> |   S1103, the latest global model
    | --- TestSignalling ---------------> |   S1103
    | <-- TestResult -------------------- |   S1104
    | --- Admission --------------------> |   S1105
    | --- TrainingInstruction ----------> |   S1105, only if it catches up (S1106)
    | <-- LocalModelUpload -------------- |   S1107
"""

import logging
from dataclasses import dataclass, replace

from cellfed_core.config import Scenario
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.coordination.variants.warm_start import build_catch_up_relay
from cellfed_core.errors import CellfedError, escape_unprintable
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.protocol.model_types import MODEL_TYPES_BY_NAME
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, TraceWriter, get_message_fields
from central_node.evaluation.signalling import TestDrivenTypeAssigner
from central_node.evaluation.thresholds import compute_threshold
from central_node.evaluation.types import TypeAssigner
from central_node.link.session import Session
from central_node.membership.arrivals import AdmissionController, CatchUp
from central_node.membership.catch_ups import CatchUpJob
from central_node.membership.joining import JoinProcedures
from central_node.membership.member_registry import MemberRegistry, SessionState
from central_node.rounds.delivery import DeliveryRequest, ModelDelivery
from central_node.rounds.instructions import InstructionBuilder, get_loss_name
from central_node.rounds.training import TrainingExchange, build_relay_message, validate_upload

log = logging.getLogger("cellfed")


@dataclass
class AttachProcedure:
    """Tests a newcomer on the global model, assigns its type and runs its catch-up training."""

    scenario: Scenario
    supports_catch_up: bool
    """True if the method aggregates the catch-up upload of an individualized newcomer."""
    registry: MemberRegistry
    variants: VariantRegistry
    join_procedures: JoinProcedures
    admission_controller: AdmissionController
    type_assigner: TypeAssigner
    delivery: ModelDelivery
    instructions: InstructionBuilder
    training: TrainingExchange
    progress: Progress
    trace: TraceWriter

    async def attach_subnode(self, session: Session) -> None:
        """Run S1103 to S1107 with the newcomer on `session`."""
        member, settings = session.member, self.scenario.attach
        member.is_newcomer = True
        await self.join_procedures.choose_variant(session)
        await self.join_procedures.send_structure(session, "S1103")
        if (
            job := self.admission_controller.catch_up_store.load_unfinished_job(member.id)
        ) and job.variant == member.variant:
            return await self._resume_catch_up(session, job)
        _, deliveries = await self.delivery.send_bundles([DeliveryRequest(session, as_global=True)], "S1103")
        version = session.delivered_versions["global"]
        median_loss = self.registry.compute_active_median_loss()
        threshold = compute_threshold(settings.threshold, settings.threshold_factor, median_loss)
        signalling = pb.TestSignalling(
            test_global=True,
            loss=get_loss_name(self.scenario),
            threshold=threshold,
            form=pb.RESULT_FORM_LOSSES,
            trigger="attach",
            version=version,
        )
        result = (await session.send_request(signalling, "S1103", self.progress.round, pb.TestResult, "S1104")).body

        self.type_assigner.assign_newcomer_type(member, result.global_loss > threshold)
        previous_model = self._load_previous_model(session)
        missed_iterations = 0 if previous_model else self.instructions.count_iterations(member) * version
        iterations = (
            min(missed_iterations, settings.catch_up_cap) if member.individualized and self.supports_catch_up else 0
        )
        self.trace.record_event(
            "TypeDecision",
            "S1105",
            CENTRAL_NODE_NAME,
            [member.id],
            rule="start_from" if previous_model else "threshold",
            trigger="attach",
            previous=None,
            type=member.type,
            own_share=member.own_share,
            threshold=threshold,
            result=get_message_fields(result),
        )
        await self._send_admission(session, iterations)
        # With `sum_only_setting`, S1103 already sent `previous_model` to the subnode.
        if previous_model and not self.scenario.sum_only_setting:
            upload = build_catch_up_relay(member, self.variants[member.variant].model, previous_model)
            self.admission_controller.catch_ups[session] = CatchUp(0.0, member.last_upload_round, upload)
        if iterations:
            job = self._plan_catch_up(session, iterations, version, deliveries)
            if member.id in self.admission_controller.scripted_subnodes:
                self.admission_controller.catch_up_store.save_job(member.id, job)
            await self._run_catch_up(session, job)

    def _load_previous_model(self, session: Session) -> memoryview | None:
        """Return an individualized newcomer's model from `model.start_from`, and restore its type and `own_share`."""
        member = session.member
        variant = self.variants[session.member.variant]
        previous_run = self.variants.previous_run
        if not previous_run or member.last_upload_round:
            return None
        try:
            weights = previous_run.load_subnode_weights(member.id, variant.model)
        except CellfedError as error:  # A newcomer may have a new class or different columns.
            reason = escape_unprintable(str(error))
            log.warning("%s starts without its previous model: %s", escape_unprintable(member.id), reason)
            return None
        previous_member = replace(member)
        if isinstance(self.type_assigner, TestDrivenTypeAssigner):
            if not variant.can_be_individualized:
                return None
            previous_member.type = "global"
            previous_run.copy_type_to(previous_member, self.scenario)
        if not previous_member.individualized:
            return None
        member.type, member.own_share = previous_member.type, previous_member.own_share
        return weights

    async def _send_admission(self, session: Session, iterations: int) -> None:
        member = session.member
        unicast = session.resources.unicast * member.individualized
        admission = pb.Admission(
            type=MODEL_TYPES_BY_NAME[member.type], unicast_resource=unicast, catch_up_iterations=iterations
        )
        await session.send(admission, "S1105", self.progress.round)
        log.info("%s attached as %s", escape_unprintable(member.id), member.type)

    async def _resume_catch_up(self, session: Session, job: CatchUpJob) -> None:
        session.member.type, session.member.own_share = job.type, job.own_share
        # The management node's checkpoint records these deliveries.
        session.model_cache_change = pb.HOLDING_UNSPECIFIED
        for delivery in job.deliveries:
            session.enqueue_message(delivery, "S1103")
        await self._send_admission(session, job.instruction.parameters.iterations)
        await self._run_catch_up(session, job)

    def _plan_catch_up(
        self,
        session: Session,
        iterations: int,
        version: int,
        deliveries: list[FramedMessage[pb.FederatedModelDelivery]],
    ) -> CatchUpJob:
        member, has_radio = session.member, session.radio_link.conditions is not None
        instruction = self.instructions.build_instruction(session, iterations)
        instruction.type, instruction.version = pb.MODEL_TYPE_GLOBAL, version
        instruction.catch_up, instruction.validate, instruction.parameters.mu = True, False, 0
        for form in instruction.forms:  # Upload whole parts: the management node will have evicted any base version.
            form.CopyFrom(pb.UploadForm(part=form.part))
        instruction.from_initial = self.scenario.attach.start_from == "initial"
        if not has_radio:  # Without a radio model, the catch-up lasts one round.
            round_s = self.instructions.estimate_training_s(session, self.instructions.count_iterations(member))
            # A buffered round may be shorter than `round_s`, and waiting longer would shift the uploads in flight.
            instruction.modelled_training_s = 0.0 if self.scenario.federation.timing == "buffered" else round_s
        due_s = self.progress.planned_s + (instruction.modelled_training_s if has_radio else 1e-9)
        return CatchUpJob(member.variant, member.type, member.own_share, due_s, instruction, deliveries)

    async def _run_catch_up(self, session: Session, job: CatchUpJob) -> None:
        """Run the catch-up `job` on `session`, concurrently with the rounds."""
        member, instruction, version = session.member, job.instruction, job.instruction.version
        if instruction.from_initial:
            self.join_procedures.queue_initial_model(session, "S1105", include_federated_parts=True)
        catch_up = self.admission_controller.catch_ups[session] = CatchUp(job.due_s, version)
        self.registry.set_state(session, SessionState.CATCHING_UP)
        upload = await self.training.run_training(session, instruction, "S1105", version)
        if error_reason := validate_upload(member, upload.body):
            session.record_rejection(error_reason)
        else:
            catch_up.upload = build_relay_message(member, upload.body, instruction), upload.payload
