"""S24, S21, S22 with one subnode: the instruction, and all responses to it.

central node                    subnode
    | --- TrainingInstruction ---> |
    | <-- Measurement ------------ |   if requested
    | <-- AnomalyReport ---------- |   if its loss exceeds the anomaly threshold
    | <-- LocalModelUpload ------- |   or Ready, if it was not asked to train
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from google.protobuf.message import Message

from cellfed_core.coordination.member import Member
from cellfed_core.methods.logged_metrics import filter_logged_metrics
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage, ProtocolError
from cellfed_core.protocol.model_types import MODEL_TYPES_BY_NAME
from cellfed_core.radio.emulator import RadioEmulator, Transmission
from cellfed_core.tracing.writer import TraceWriter
from central_node.link.session import MAX_REASON_LENGTH, Session
from central_node.rounds.instructions import InstructionBuilder

MAX_METRICS = 64
MAX_PROCESSED_SAMPLES = 1e15
Upload = FramedMessage[pb.LocalModelUpload]


class TrainingResult(NamedTuple):
    """An upload that has not been transmitted over the emulated radio yet."""

    upload: Upload
    transmission: Transmission


@dataclass
class TrainingExchange:
    """Sends training instructions, receives the responses, and charges their time and energy."""

    radio: RadioEmulator
    trace: TraceWriter
    instructions: InstructionBuilder
    on_measurement: Callable[[Member, pb.Measurement], None]
    on_anomaly: Callable[[Member], None]
    measurement_failures: dict[str, str] = field(default_factory=dict)
    """The reason why the latest measurement failed, by subnode id."""

    async def run_training(
        self, session: Session, instruction: pb.TrainingInstruction, step: str, round: int
    ) -> Upload:
        """Run `instruction` on `session` outside rounds and return the upload. Without a grant, no upload is lost."""
        training_result = await self.request_upload(session, instruction, step, round)
        await self.transmit_upload(session, training_result)
        return training_result.upload

    async def request_upload(
        self,
        session: Session,
        instruction: pb.TrainingInstruction,
        step: str,
        round: int,
        count_digital_bytes: Callable[[Upload], int] = attrgetter("size"),
        clock_s: float | None = None,
    ) -> TrainingResult:
        """Send `instruction` to `session`, charge the training, and return the untransmitted upload.

        `count_digital_bytes` gives the size to transmit. On a virtual clock, `clock_s` replaces the modelled response
        time.
        """
        started_s = self.radio.get_time_s()
        response = await self._exchange_messages(session, instruction, step, round, pb.LocalModelUpload, clock_s)
        upload = response.expect_body_type(pb.LocalModelUpload)
        upload.body.sample_count = session.cap_row_count(upload.body.sample_count)
        body, training_s = upload.body, instruction.modelled_training_s
        if body.HasField("processed_samples") and not instruction.catch_up:
            training_s = self._compute_training_s(session, body.processed_samples)
        steps = body.steps if body.HasField("steps") else instruction.parameters.iterations
        transmission = self.radio.plan_transmission(session.radio_link, count_digital_bytes(upload))
        training_result = TrainingResult(upload, transmission)
        await self._charge_training(
            session, instruction, started_s, steps, training_s, training_result, is_early=bool(clock_s)
        )
        if not body.failure:
            session.member.state_since = (session.member.state_since or round) * body.keeps_state
        if not (instruction.catch_up or body.failure):
            session.member.compute_load = training_s / instruction.modelled_training_s
        return training_result

    async def transmit_upload(
        self, session: Session, training_result: TrainingResult, has_elapsed: bool = False
    ) -> bool:
        """Transmit `training_result` from `session`. Return False, and ignore its reports, if the radio lost it."""
        member, (upload, transmission) = session.member, training_result
        step = "S1107" if member.is_newcomer else "S22"
        await self.radio.charge_upload(session.radio_link, upload.body, step, transmission, has_elapsed)
        if transmission.arrives:
            member.is_newcomer, member.has_new_rows = False, upload.body.has_new_rows
            member.validation_loss = _get_finite_field(upload.body, "validation_loss", member.validation_loss)
            _record_validation_metric(member, upload.body)
            if upload.body.logged_metrics or member.logged_metrics:
                member.logged_metrics = filter_logged_metrics(upload.body.logged_metrics)
        return transmission.arrives

    async def send_idle_instruction(
        self, session: Session, instruction: pb.TrainingInstruction, round: int
    ) -> pb.Ready:
        """Send `session` a 0-iteration `instruction`; return its Ready. Methods may fine-tune after the last round."""
        started_s = self.radio.get_time_s()
        ready = (await self._exchange_messages(session, instruction, "S24", round, pb.Ready)).expect_body_type(pb.Ready)
        _record_validation_metric(session.member, ready.body)
        training_s = (
            self._compute_training_s(session, ready.body.processed_samples) if instruction.final_iterations else 0.0
        )
        session.member.is_fine_tuned = training_s > 0
        if training_s:
            await self._charge_training(session, instruction, started_s, None, training_s, None)
            await self.radio.sleep_charged_time(session.radio_link)
        await self.radio.charge_uplink(session.radio_link, ready, "", is_charged=False)
        return ready.body

    def _compute_training_s(self, session: Session, sample_count: float) -> float:
        if not 0 <= sample_count <= MAX_PROCESSED_SAMPLES:
            raise ProtocolError(f"it claims to have processed {sample_count} samples")
        return sample_count / self.instructions.get_training_speed(session)

    def record_measurement(self, member: Member, measurement: pb.Measurement) -> None:
        """Store the metrics or the failure in `measurement` for `member`."""
        member.metrics = _validate_metrics(measurement)
        self.measurement_failures.pop(member.id, None)
        if measurement.failure:
            self.measurement_failures[member.id] = measurement.failure[:MAX_REASON_LENGTH]
        self.on_measurement(member, measurement)

    async def _exchange_messages(
        self,
        session: Session,
        instruction: pb.TrainingInstruction,
        step: str,
        round: int,
        final_type: type[Message],
        clock_s: float | None = None,
    ) -> FramedMessage:
        link, member = session.radio_link, session.member
        sent_instruction = instruction
        if clock_s:
            sent_instruction = copy.copy(instruction)
            sent_instruction.modelled_training_s = clock_s
        await session.send(sent_instruction, step, round)
        expected_types = (
            [final_type] + [pb.Measurement] * instruction.measure + [pb.AnomalyReport] * instruction.validate
        )
        while True:
            message = await session.receive_message(tuple(expected_types), instruction.modelled_training_s)
            if isinstance(message.body, final_type):
                return message
            expected_types.remove(type(message.body))
            if isinstance(message.body, pb.Measurement):
                await self.radio.charge_uplink(link, message, "", is_charged=False)
                self.record_measurement(member, message.body)
            else:
                await self.radio.charge_uplink(link, message, "S702")
                self.on_anomaly(member)

    async def _charge_training(
        self,
        session: Session,
        instruction: pb.TrainingInstruction,
        started_s: float,
        steps: int | None,
        training_s: float,
        training_result: TrainingResult | None,
        is_early: bool = False,
    ) -> None:
        """With `is_early`, the subnode answered before `training_s` elapsed, and the caller delays the upload."""
        radio, link, member = self.radio, session.radio_link, session.member
        elapsed_s = radio.get_time_s(link) - started_s
        if is_early and not link.conditions:
            elapsed_s, waited_s = 0.0, max(training_s, instruction.modelled_training_s)
        else:
            waited_s = await radio.charge_compute(link, training_s, instruction.modelled_training_s)
        if link.conditions:
            downlink_s, uplink_s = elapsed_s, training_result.transmission.total_s if training_result else 0.0
        else:  # Only the subnode measures its training time; split the remainder evenly between the two directions.
            reported_s = (
                max(0.0, min(elapsed_s, training_result.upload.body.training_s)) if training_result else elapsed_s
            )
            training_s, member.measured_s = reported_s + waited_s, elapsed_s + waited_s
            downlink_s = uplink_s = (elapsed_s - reported_s) / 2
        self.trace.record_event(
            "LocalTraining",
            "S1106" if member.is_newcomer else "S21",
            member.id,
            start_s=round(started_s, 6),
            downlink_s=round(downlink_s, 6),
            training_s=round(training_s, 6),
            uplink_s=round(uplink_s, 6),
            resource_block=instruction.resource_block if instruction.HasField("resource_block") else None,
            iterations=steps,
            type=member.type,
        )


def validate_upload(member: Member, upload: pb.LocalModelUpload) -> str:
    """Return an error message if `upload` reports a failure or more samples than `member` has rows, else "".

    The management node performs all other checks, but does not know the row counts.
    """
    if upload.sample_count > member.training_rows:
        return f"a sample count of {upload.sample_count} from a subnode with {member.training_rows} rows"
    return upload.failure[:MAX_REASON_LENGTH]


def build_relay_message(
    member: Member, upload: pb.LocalModelUpload, instruction: pb.TrainingInstruction
) -> pb.LocalModelRelay:
    """Wrap the `upload` of `member`, trained under `instruction`, for the management node."""
    relay = pb.LocalModelRelay(
        subnode=member.id,
        variant=member.variant,
        type=MODEL_TYPES_BY_NAME[member.type],
        upload=upload,
        catch_up=instruction.catch_up,
        own_share=member.own_share if member.individualized else 0,
    )
    if not upload.HasField("steps"):
        relay.upload.steps = instruction.parameters.iterations
    return relay


def _validate_metrics(measurement: pb.Measurement) -> dict[str, float]:
    if len(measurement.metrics) > MAX_METRICS or sum(map(len, measurement.metrics)) > 64 * MAX_METRICS:
        raise ProtocolError(f"a measurement holds at most {MAX_METRICS} metrics with short names")
    return dict(sorted(measurement.metrics.items()))


def _record_validation_metric(member: Member, report: pb.LocalModelUpload | pb.Ready) -> None:
    """A reported NaN means undefined on the member's rows. Infinity means diverged, and makes every mean NaN."""
    if report.HasField("validation_metric"):
        member.is_validation_undefined = math.isnan(report.validation_metric)
        member.validation_metric = (
            None if member.is_validation_undefined else _get_finite_field(report, "validation_metric", math.nan)
        )


def _get_finite_field(message: Message, field: str, default: float | None) -> float | None:
    value: float = getattr(message, field)
    return value if message.HasField(field) and math.isfinite(value) else default
