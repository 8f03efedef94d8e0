"""Checks numerically that a module's stacked layers and parameters compute the same update as the plain loop.

This comparison guards accuracy only. The isolation of the subnodes is established by `proof`.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cellfed_core.config.schema.learning import Training
from cellfed_core.models.randomness import use_seeded_generators
from cellfed_core.protocol import pb
from subnode.data.batch_loaders import TableBatchLoader
from subnode.execution.schedules import SchedulePlan
from subnode.execution.stacking.batch import PADDING_MULTIPLE, StackedBatch
from subnode.execution.stacking.module import DROPOUT_FUNCTIONS, StackedModule
from subnode.execution.stacking.noise import RANDOM_FUNCTIONS, make_constant_noise
from subnode.execution.stacking.stack import train_stack
from subnode.execution.training_job import TrainingJob
from subnode.learners.learner import TrainingTask

TRIAL_ROW_COUNTS = (5, 11)
# Weight decay exposes any weight that the plain loop skips because it has no gradient.
TRIAL_SETTINGS = Training(learning_rate=1, weight_decay=0.1, clip_norm=0)
RELATIVE_TOLERANCE = 1e-3
# The index of the dropout argument of `torch.gru` and `torch.lstm`.
RECURRENT_DROPOUT_INDEX = 5


def run_numeric_check(job: TrainingJob) -> int | None:
    """Return the maximum activations per row of `job`, or None if a stacked step differs from a plain one.

    The weights and rows are synthetic, so that every process gets the same result.
    """
    network = job.network
    with use_seeded_generators(0):
        trials = [_build_trial_job(job, row_count) for row_count in TRIAL_ROW_COUNTS]
        batch = StackedBatch(TRIAL_ROW_COUNTS, PADDING_MULTIPLE)
        stacked = train_stack(trials, StackedModule(network), batch, None)
        for trial, stacked_result in zip(trials, stacked, strict=True):
            with _DisableRandomness():
                plain_result = trial.train_sequentially(network)
            for part, initial_vector in trial.task.weights.items():
                for slot in network.layout[part].slots:
                    plain_update = slot.get_view(plain_result.weights[part] - initial_vector)
                    stacked_update = slot.get_view(stacked_result.weights[part] - initial_vector)
                    max_error = np.abs(plain_update - stacked_update).max()
                    if not max_error <= RELATIVE_TOLERANCE * np.abs(plain_update).max():
                        return None
    return batch.max_row_width


class _DisableRandomness(TorchFunctionMode):
    """Disables dropout and noise for the comparison, since a stack draws different random values than torch."""

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call is nn.functional.multi_head_attention_forward:
            kwargs = kwargs | {"training": False}
        if call in (torch.gru, torch.lstm):
            args = *args[:RECURRENT_DROPOUT_INDEX], 0.0, *args[RECURRENT_DROPOUT_INDEX + 1 :]
        if call in RANDOM_FUNCTIONS:
            return make_constant_noise(call, args, kwargs or {})
        return args[0] if call in DROPOUT_FUNCTIONS and kwargs["p"] < 1 else call(*args, **kwargs or {})


def _build_trial_job(job: TrainingJob, row_count: int) -> TrainingJob:
    network, rng = job.network, np.random.default_rng(row_count)
    initial = {part: network.layout[part].flatten_tensors(network.initial_arrays) for part in job.task.weights}
    weights = {
        part: (vector + rng.normal(0, 0.02, len(vector))).astype(vector.dtype) for part, vector in initial.items()
    }
    parameters = pb.TrainingParameters(
        iterations=1, learning_rate=1, batch_size=row_count, loss=job.task.parameters.loss
    )

    def synthesize_tensor(template: Tensor, value_count: int) -> Tensor:
        shape = (row_count, *template.shape[1:])
        is_integer = not (template.is_floating_point() or template.is_complex())
        if is_integer:
            return torch.randint(value_count, shape, dtype=template.dtype)
        return torch.rand(shape, dtype=template.dtype)

    table = job.table_loader
    synthetic_targets = synthesize_tensor(table.targets, len(job.readout.classes) or 2)
    loader = TableBatchLoader(synthesize_tensor(table.features, 2), synthetic_targets)
    task = TrainingTask(job.task.learner, parameters, row_count, weights, {}, 0, {})
    return replace(job, task=task, batch_loader=loader, settings=TRIAL_SETTINGS, plan=SchedulePlan([], {}))
