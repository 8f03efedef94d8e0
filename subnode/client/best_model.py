"""Under `training.auto_tune`, a subnode whose model depends on its local state retains its best validated model."""

from collections.abc import Mapping

import numpy as np

from cellfed_core.coordination.validation_scores import compute_clear_increase, compute_error
from cellfed_core.models.tasks import Task
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector, Vectors
from subnode.learners.learner import ValidationResult

# The entry of `Local.optimizers` under which the best model is checkpointed and rolled back.
BEST_MODEL_KEY = "<best model>"
ERROR_KEY = "error"


def update_best_model(
    best: Mapping[str, Vector], model: Vectors, validation: ValidationResult, task: Task
) -> Mapping[str, Vector]:
    """Return the entry for `model` if its `validation` is no worse than that of the entry `best`, or else `best`."""
    error = compute_error(validation.metric, task)
    if best and error > best[ERROR_KEY].item():
        return best
    return {ERROR_KEY: np.array([error])} | {str(part): vector for part, vector in model.items()}


def read_best_model(best: Mapping[str, Vector]) -> Vectors:
    """Return the model in the entry `best`."""
    return {pb.Part.ValueType(int(key)): vector for key, vector in best.items() if key != ERROR_KEY}


def is_clearly_worse(validation: ValidationResult, reference: ValidationResult, row_count: int, task: Task) -> bool:
    """Return whether `validation` is clearly worse than `reference`, both measured on the same `row_count` rows."""
    error, reference_error = compute_error(validation.metric, task), compute_error(reference.metric, task)
    tolerance = abs(reference_error) * compute_clear_increase(reference_error, row_count, task)
    return error > reference_error + tolerance and not validation.loss <= reference.loss
