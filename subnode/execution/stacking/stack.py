"""The training loop for a stack, and the conversion of weights to and from matrices."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from cellfed_core.models.network import Network
from cellfed_core.models.tensors import to_torch
from cellfed_core.protocol.layout import Part, Vector, Vectors
from subnode.execution.stacking.batch import StackedBatch, round_up_to_padding
from subnode.execution.stacking.module import StackedModule
from subnode.execution.stacking.optimizer_rows import OptimizerMatrices, OptimizerRow, stack_optimizer_states
from subnode.execution.stacking.proof import RowProgram
from subnode.execution.stacking.rows import NUMPY_LOCK, iterate_steps
from subnode.execution.stacking.trace import Trace
from subnode.execution.stepper import StepOperands, Stepper
from subnode.execution.training_job import TrainingJob
from subnode.learners.learner import TrainingResult


def build_stacked_batch(jobs: Sequence[TrainingJob], padded_rows: int) -> StackedBatch:
    """Return the `StackedBatch` for `jobs`, with each batch padded to `padded_rows`."""
    generators = [np.random.SFC64(job.task.seed) for job in jobs if job.network.dry_run.draws_random]
    return StackedBatch([job.batch_size for job in jobs], padded_rows, generators)


def train_stack(
    jobs: Sequence[TrainingJob], module: StackedModule, batch: StackedBatch, program: RowProgram | None
) -> list[TrainingResult]:
    """Train `jobs` together on `module`. They must have the same stack key and be sorted by descending step count.

    A step whose calls differ from `program` raises NotStackableError.
    """
    first_job, tasks = jobs[0], [job.task for job in jobs]
    network, task = first_job.network, first_job.task
    with NUMPY_LOCK:
        tensors = _stack_vectors(network, [task.weights for task in tasks])
        anchors = _stack_vectors(network, [task.anchor for task in tasks])
        corrections = _stack_vectors(network, [task.correction for task in tasks])
    shapes = {name: network.tensors[name].shape for name in tensors}
    result_matrices = {name: matrix.detach() for name, matrix in tensors.items()}
    weights = {
        name: tensors[name].requires_grad_(task.trainable_names is None or name in task.trainable_names)
        for name in network.trainable_names
    }
    operands = StepOperands(weights, anchors, corrections)
    state = stack_optimizer_states([job.optimizer_state for job in jobs], network.device)
    stepper = Stepper(operands, network.module, state, task, first_job.plan, first_job.settings)
    # The loss is the mean over each batch; padding rows have weight 0.
    sizes = np.array(batch.row_counts, np.float64)[:, None]
    is_real_row = np.arange(batch.padded_rows) < sizes
    row_weights = to_torch((is_real_row / sizes).ravel()).to(weights[network.trainable_names[0]])
    optimizer_states: list[Mapping[str, Vector]] = [job.plan.scheduler_state for job in jobs]

    def save_optimizer_states(start: int, end: int) -> None:
        matrices = OptimizerMatrices(stepper.get_state(), slice(start, end), shapes)
        for index in range(start, end) if matrices.signature else ():
            row, scheduler_state = OptimizerRow(matrices, index - start), optimizer_states[index]
            optimizer_states[index] = {**scheduler_state, **row} if scheduler_state else row

    def compute_loss() -> Tensor:
        shaped = {name: _view_as_shape(matrix, stack_size, shapes[name]) for name, matrix in tensors.items()}
        trace = Trace() if program else None
        losses = module.compute_losses(first_job, shaped, batch, (features, targets), trace)
        if program and trace:
            program.check_trace(trace, len(features))
        return (losses * row_weights[: len(losses)]).sum()

    stack_size = len(jobs)
    with torch.enable_grad():
        for features, targets in iterate_steps(jobs, batch.padded_rows):  # noqa: B007  (used by `compute_loss`)
            if (active_count := len(features) // batch.padded_rows) < stack_size:
                save_optimizer_states(active_count, stack_size)
                stepper.truncate_stack(stack_size := active_count)
                batch.row_counts = batch.row_counts[:stack_size]
            stepper.step(compute_loss, stacked=True)
    save_optimizer_states(0, stack_size)
    trained_vectors = _unstack_vectors(network, result_matrices, list(task.weights), len(tasks))
    return list(map(TrainingResult, trained_vectors, optimizer_states))


def _stack_vectors(network: Network, vectors: Sequence[Mapping[Part, Vector]]) -> dict[str, Tensor]:
    matrices = {}
    for part in vectors[0]:
        rows = [subnode_vectors[part] for subnode_vectors in vectors]
        is_shared = all(row is rows[0] or row.__array_interface__ == rows[0].__array_interface__ for row in rows)
        for slot in network.layout[part].slots:
            size, sources = slot.size, rows[:1] if is_shared else rows
            matrix = torch.empty(len(sources), round_up_to_padding(size), dtype=network.tensors[slot.name].dtype)
            values = matrix.numpy()
            values[:, size:] = 0
            for index, row in enumerate(sources):
                values[index, :size] = row[slot.span] if slot.dtype.kind == "f" else np.rint(row[slot.span])
            # A shared model is transferred once, and replicated on the device.
            matrices[slot.name] = matrix.to(network.device).expand(len(rows), -1).contiguous()
    return matrices


def _view_as_shape(matrix: Tensor, stack_size: int, shape: torch.Size) -> Tensor:
    is_exact_size = matrix.shape == (stack_size, shape.numel())
    return (matrix if is_exact_size else matrix[:stack_size, : shape.numel()]).view(stack_size, *shape)


def _unstack_vectors(
    network: Network, matrices: Mapping[str, Tensor], parts: list[Part], stack_size: int
) -> list[Vectors]:
    joined = {part: np.empty((stack_size, network.layout[part].size), network.layout[part].dtype) for part in parts}
    for part, rows in joined.items():
        for slot in network.layout[part].slots:
            rows[:, slot.span] = matrices[slot.name].cpu().numpy()[:, : slot.size]
    return [dict(zip(parts, vectors, strict=True)) for vectors in zip(*joined.values(), strict=True)]
