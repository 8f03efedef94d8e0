"""Builds the training instruction that accompanies each delivery."""

import math
from dataclasses import dataclass

from cellfed_core.config import Scenario
from cellfed_core.config.schema.radio import REFERENCE_FLOPS_PER_SAMPLE
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.tuning import is_validation_tracked
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb
from cellfed_core.protocol.model_types import MODEL_TYPES_BY_NAME
from central_node.link.session import Session
from central_node.selection import policies

# Without a radio there is no device model, and the virtual clock uses this speed for every model.
DEFAULT_SAMPLES_PER_S = 1000.0


def get_loss_name(scenario: Scenario) -> str:
    """Return the configured loss of `scenario`, or the default for its task and model structure."""
    task = tasks[scenario.data.task]
    return scenario.training.loss or ("hinge" if scenario.model.structure == "svm" and task.labels else task.loss)


@dataclass
class InstructionBuilder:
    """Derives training parameters from the scenario and the run's progress."""

    scenario: Scenario
    variants: VariantRegistry
    progress: Progress
    has_speed_in_samples: bool = False
    """True if `radio.samples_per_s` or a rate table gives the speeds, which then apply to any model."""

    def __post_init__(self) -> None:
        policy_may_read_losses = not policies.is_built_in(self.scenario.selection.policy)
        has_target = self.scenario.stopping.target is not None
        self._validates_all = policy_may_read_losses or has_target or is_validation_tracked(self.scenario)
        self._templates: dict[tuple[str, str], pb.TrainingInstruction] = {}
        self._template_time = 0, 0.0, 0

    def count_iterations(self, member: Member) -> int:
        """Return the number of local iterations per round for `member`."""
        training = self.scenario.training
        if training.epochs:
            return training.epochs * math.ceil(member.training_rows / training.batch_size)
        return training.iterations * self.progress.tuning.step_factor

    def get_training_speed(self, session: Session) -> float:
        """Return the modelled speed at which `session` trains its model variant, in samples per second."""
        if not (conditions := session.radio_link.conditions):
            return DEFAULT_SAMPLES_PER_S
        flops_per_sample = self.variants[session.member.variant].model.flops_per_sample
        if self.has_speed_in_samples or not flops_per_sample:
            return conditions.speed
        return conditions.speed * REFERENCE_FLOPS_PER_SAMPLE / flops_per_sample

    def estimate_training_s(self, session: Session, iterations: int) -> float:
        """Return the modelled duration, in seconds, of `iterations` on `session`."""
        batch_size = min(self.scenario.training.batch_size, session.member.training_rows)
        return iterations * batch_size / self.get_training_speed(session)

    def compute_learning_rate(self) -> float:
        """Return the scheduled learning rate of the current round."""
        training, rounds = self.scenario.training, self.scenario.rounds
        if training.schedule != "cosine":
            return training.learning_rate
        angle = math.pi * min(self.progress.finished_rounds, rounds - 1) / rounds
        if rounds_left := self.progress.retraining_rounds_left:
            angle = min(angle, math.pi * max(1 - rounds_left / self.scenario.lifecycle.retraining_rounds, 0))
        if limit_s := self.scenario.stopping.emulated_s:
            angle = max(angle, math.pi * min(self.progress.emulated_s / limit_s, 0.999))
        return training.learning_rate * (1 + math.cos(angle)) / 2

    def build_instruction(self, session: Session, iterations: int) -> pb.TrainingInstruction:
        """Return the instruction for `session` to train for `iterations` in the current round."""
        member, instruction = session.member, pb.TrainingInstruction()
        time = self.progress.finished_rounds, self.progress.emulated_s, self.progress.retraining_rounds_left
        if self._template_time != time:
            self._template_time, self._templates = time, {}
        if (key := (member.type, member.variant)) not in self._templates:
            self._templates[key] = self._build_template(member)
        instruction.CopyFrom(self._templates[key])
        instruction.parameters.iterations, instruction.acknowledged_round = iterations, member.last_upload_round
        instruction.modelled_training_s = self.estimate_training_s(session, iterations)
        return instruction

    def _build_template(self, member: Member) -> pb.TrainingInstruction:
        """Return the fields of this round's instruction that depend only on the type and the variant of `member`."""
        scenario = self.scenario
        mu = scenario.personalization.mu if member.individualized else 0.0
        return pb.TrainingInstruction(
            type=MODEL_TYPES_BY_NAME[member.type],
            version=self.progress.finished_rounds,
            parameters=pb.TrainingParameters(
                learning_rate=self.compute_learning_rate() * self.progress.tuning.rate_factor,
                weight_decay=self.progress.tuning.weight_decay,
                loss=get_loss_name(scenario),
                batch_size=scenario.training.batch_size,
                mu=None if mu == "subnode" else mu,
            ),
            forms=self.variants[member.variant].upload_forms,
            validate=member.individualized or self._validates_all,
        )
