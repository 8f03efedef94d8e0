"""The built-in losses. Each gives a value per row, so that two models can be compared row by row.

Scores have their classes along the second axis, and values have the shape of their targets.
"""

import torch
from torch import Tensor, nn

from cellfed_core.models import NO_LABEL, losses


def _flatten_rows(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1)


def _compute_squared_differences(outputs: Tensor, targets: Tensor) -> Tensor:
    differences = _flatten_rows(outputs - targets)
    return (differences * differences.conj()).real if differences.is_complex() else differences.square()


def _average_over_labels(values: Tensor, targets: Tensor) -> Tensor:
    """Scale `values` per row so that their mean over rows equals the mean over the labels in `targets`."""
    if values.dim() == 1:
        return values
    return _flatten_rows(values).sum(dim=1) * len(values) / (targets != NO_LABEL).sum().clamp(min=1)


@losses
def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return each row's mean squared error between `outputs` and `targets`."""
    return _compute_squared_differences(outputs, targets).mean(dim=1)


@losses
def distance(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return each row's Euclidean distance between `outputs` and `targets`."""
    # The epsilon keeps the gradient finite at zero distance.
    return (_compute_squared_differences(outputs, targets).sum(dim=1) + 1e-12).sqrt()


@losses
def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return each row's cross-entropy of the logits `outputs`; `targets` are class indices or probabilities."""
    values = nn.functional.cross_entropy(outputs, targets, reduction="none", ignore_index=NO_LABEL)
    return _average_over_labels(values, targets)


@losses
def binary_cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return each row's mean binary cross-entropy of the logits `outputs` against `targets`."""
    return _flatten_rows(nn.functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")).mean(dim=1)


@losses
def hinge(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return each row's Crammer-Singer hinge loss of `outputs`, with a margin of 1 for the class in `targets`."""
    labels = targets.argmax(dim=1) if targets.is_floating_point() else targets
    label_indices = labels.clamp(min=0)[:, None]
    margins = torch.ones_like(outputs).scatter(1, label_indices, 0.0)
    values = (outputs + margins).amax(dim=1) - outputs.gather(1, label_indices)[:, 0]
    return _average_over_labels(values * (labels != NO_LABEL), labels)
