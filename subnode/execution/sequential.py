"""The sequential training loop, which trains one subnode's weights directly in the module."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from cellfed_core.config.schema.learning import Training
from cellfed_core.models.network import Network
from cellfed_core.models.tensors import to_torch
from cellfed_core.models.unregistered_state import UnregisteredState
from cellfed_core.protocol.layout import Part, Vector
from cellfed_core.storage.migrations.subnode_checkpoint import restore_version_2_attributes
from subnode.execution.optimizer_state import pack_optimizer_state, unpack_optimizer_state
from subnode.execution.schedules import SchedulePlan
from subnode.execution.stepper import StepOperands, Stepper
from subnode.learners.learner import TrainingResult, TrainingTask


def train_sequentially(
    network: Network,
    task: TrainingTask,
    plan: SchedulePlan,
    settings: Training,
    loss_closures: Iterable[Callable[[], Tensor]],
    loss_state: UnregisteredState,
) -> TrainingResult:
    """Train `network` from the weights and the state in `task`, with one optimizer step per loss closure.

    Args:
        plan: The learning rate schedule of these steps.
        settings: The scenario's `[training]` table.
        loss_closures: Functions that each compute one batch's loss with the module's current weights.
        loss_state: The unregistered state of the loss object.
    """
    with network.use_state(task.module_state.get("module")), loss_state.use_changes(task.module_state.get("loss")):
        trained = _run_steps(network, task, plan, settings, loss_closures)
        changes = {"module": network.unregistered_state.read_changes(), "loss": loss_state.read_changes()}
    return trained._replace(module_state={owner: array for owner, array in changes.items() if array is not None})


def _run_steps(
    network: Network,
    task: TrainingTask,
    plan: SchedulePlan,
    settings: Training,
    loss_closures: Iterable[Callable[[], Tensor]],
) -> TrainingResult:
    network.load_weights(task.weights)
    network.train()
    weights = {name: network.tensors[name] for name in network.trainable_names}

    def to_named_tensors(vectors: Mapping[Part, Vector]) -> dict[str, Tensor]:
        arrays = (
            pair for part, vector in vectors.items() for pair in network.layout[part].get_tensor_views(vector).items()
        )
        return {name: to_torch(array).to(weights[name]) for name, array in arrays if name in weights}

    state = unpack_optimizer_state(task.optimizer_state, network.device)
    operands = StepOperands(weights, to_named_tensors(task.anchor), to_named_tensors(task.correction))
    stepper = Stepper(operands, network.module, state, task, plan, settings)
    restore_version_2_attributes(network.module, state)
    try:
        for name, weight in weights.items():
            weight.requires_grad_(task.trainable_names is None or name in task.trainable_names)
        with torch.enable_grad():
            for compute_loss in loss_closures:
                stepper.step(compute_loss)
        trained = network.read_weights(task.weights)
    finally:
        for weight in weights.values():
            weight.requires_grad_().grad = None
    return TrainingResult(trained, pack_optimizer_state(stepper.get_state()) | plan.scheduler_state)
