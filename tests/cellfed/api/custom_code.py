"""One plugin of each kind. Each has an effect on the result that no built-in would have."""

import numpy as np
from torch import nn

import cellfed


@cellfed.model
def without_bias(shape):
    return nn.Linear(shape.inputs, shape.outputs, bias=False)


@cellfed.loss
def always_seven(outputs, targets):
    return 7 + 0 * outputs.sum(dim=1)


def _compute_worst_error(predicted, rows, classes):
    return {"worst_error": float(np.abs(predicted - rows.targets).max()), "rows": len(rows)}


cellfed.task.named("worst_case")(cellfed.Task("worst_error", "always_seven", _compute_worst_error))


@cellfed.policy
def last_two(candidates):
    return [len(candidates.ids) - 2, len(candidates.ids) - 1]


@cellfed.type_rule
def above_six(evidence):
    return evidence.result.global_loss > 6


@cellfed.aggregator
def first_share(vectors, weights):
    return np.full_like(vectors[0], weights[0])
