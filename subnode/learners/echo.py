"""A learner that only adds a constant, for timing the transport. It needs no torch."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from cellfed_core.common.seeds import create_generator
from cellfed_core.config.schema.learning import StructureParameters
from cellfed_core.errors import CellfedError
from cellfed_core.methods.plain_loop import PlainLoop
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Layout, PartLayout, Vector, Vectors
from subnode.learners.learner import BuiltModel, TrainingResult, TrainingTask, ValidationResult

LAYER_COUNT = 10


@lru_cache(maxsize=1)
def _build_layout(parameters_json: str) -> Layout:
    """Return the layout, which a process's subnodes share as they share a torch module's."""
    megabytes = StructureParameters.model_validate_json(parameters_json).megabytes
    shape = [max(1, round(megabytes * 1e6 / 4 / LAYER_COUNT))]
    tensors = [pb.TensorSpec(name=f"layer{index}", dtype="float32", shape=shape) for index in range(LAYER_COUNT)]
    return {pb.PART_WHOLE: PartLayout(pb.TensorList(tensors=tensors))}


class EchoLearner:
    """A learner whose training adds a per-subnode `increment` to every weight."""

    runs_inline = True

    def __init__(self, subnode_id: str) -> None:
        self._subnode_id = subnode_id
        self.module_state: dict[str, Vector] = {}
        # The increment differs by subnode, so that an incorrect average is detectable.
        self.increment = np.float32(create_generator(0, "echo", subnode_id).uniform(0.001, 0.002))

    def build_profile(self) -> pb.DataProfile:
        return pb.DataProfile(training_rows=1, input_shape=[1], outputs=1)

    def build_model(self, model_spec: pb.Blueprint) -> BuiltModel:
        layout = self.prepare_model(model_spec, {})
        (part,) = layout.values()
        initial_vector = create_generator(model_spec.seed).random(part.size, np.float32)
        return BuiltModel(layout, part.get_tensor_views(initial_vector), {})

    def prepare_model(self, model_spec: pb.Blueprint, frozen: Mapping[str, Vector]) -> Layout:
        return _build_layout(model_spec.parameters_json)

    @staticmethod
    def train(tasks: Sequence[TrainingTask], thread_count: int) -> list[TrainingResult]:
        return [
            TrainingResult({part: vector + task.learner.increment for part, vector in task.weights.items()}, {})
            for task in tasks
            if isinstance(task.learner, EchoLearner)
        ]

    def create_plain_loop(self, weights: Vectors, parameters: pb.TrainingParameters, seed: int) -> PlainLoop:
        raise CellfedError("the echo task has no torch module to train; use local.fit")

    def compute_training_loss(self, weights: Vectors, loss: str) -> float:
        return 0.0

    def compute_validation_losses(self, weights: Vectors, loss: str) -> Vector:
        return np.empty(0)

    def validate_model(self, weights: Vectors, loss: str) -> ValidationResult | None:
        return None

    def export_state(self, weights: Vectors) -> pb.SavedState:
        return pb.SavedState()

    def import_state(self, state: pb.SavedState) -> None:
        """Ignore `state`: the echo learner has no module."""

    def compute_test_metrics(self, weights: Vectors) -> dict[str, float]:
        return {}
