"""Computes per-row losses and task metrics from a module's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from cellfed_core.data.sample_weights import resample_indices
from cellfed_core.data.shard import Rows
from cellfed_core.errors import CellfedError
from cellfed_core.models import NO_LABEL
from cellfed_core.models.defined_metrics import compute_metrics
from cellfed_core.models.readout import (
    Readout,
    are_labels,
    get_label_shape,
    mask_invalid_labels,
    pair_heads,
    reshape_outputs,
    squeeze_labels,
)
from cellfed_core.models.tasks import Task
from cellfed_core.models.tensors import Nested, concatenate_batches, map_nested, promote_to_float32
from cellfed_core.models.units import restore_target_form, unscale_outputs
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector
from cellfed_core.protocol.model_specs import is_identity


class EvaluatedBatch(NamedTuple):
    """The module's outputs and the targets for one batch."""

    row_count: int
    outputs: Nested
    targets: Nested
    weights: Vector | None = None
    """The rows' sample weights, scaled to a mean of 1 over all batches."""


def attach_weights(batches: list[EvaluatedBatch], weights: Vector | None) -> list[EvaluatedBatch]:
    """Return `batches` with their slices of `weights`, which has one entry per row, normalized to a mean of 1."""
    if weights is None or not batches or not np.ptp(weights):
        return batches
    pieces = np.split(weights / weights.mean(), np.cumsum([batch.row_count for batch in batches])[:-1])
    return [batch._replace(weights=piece) for batch, piece in zip(batches, pieces, strict=True)]


def _expand_weights(batch: EvaluatedBatch, values: torch.Tensor) -> torch.Tensor:
    """Return the weight of each element of `values`, whose first axis is the rows of `batch`."""
    weights = torch.from_numpy(np.ones(batch.row_count) if batch.weights is None else batch.weights)
    return weights.view(-1, *[1] * (values.dim() - 1)).expand(values.shape)


def _compute_weighted_mean(values: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> float:
    all_values, all_weights = (torch.cat([piece.cpu().flatten() for piece in side]) for side in (values, weights))
    return float((all_values * all_weights).sum() / all_weights.sum())


@dataclass(frozen=True)
class Scorer:
    """Computes losses, predictions and metrics from evaluated batches."""

    task: Task
    model_spec: pb.Blueprint
    readout: Readout

    def compute_losses(self, batches: Sequence[EvaluatedBatch], loss: str) -> Vector:
        """Return each row's loss times its weight, so that the plain mean is the weighted mean."""
        with torch.no_grad():
            return np.concatenate([self._compute_row_losses(batch, loss) for batch in batches], dtype=float)

    def _compute_row_losses(self, batch: EvaluatedBatch, loss: str) -> Vector:
        """A loss that returns one value per batch gets rows resampled by weight, and each row gets that value."""
        sides = batch.outputs, batch.targets
        values = self.readout.compute_losses(loss, *sides)
        if values.shape != (batch.row_count,):
            if batch.weights is not None:
                indices = torch.from_numpy(resample_indices(batch.weights, batch.row_count, offset=0.5))
                sides = map_nested(
                    lambda tensor: tensor[indices] if tensor.shape[:1] == indices.shape else tensor, sides
                )
                values = self.readout.compute_losses(loss, *sides)
            values = values.mean().expand(batch.row_count)
        row_losses = promote_to_float32(values).numpy(force=True)
        return row_losses if batch.weights is None else row_losses * batch.weights

    def compute_task_metrics(self, batches: Sequence[EvaluatedBatch], rows: Rows, loss: str) -> dict[str, float]:
        """Return the task's metrics of `batches` against the ground truth `rows`, using the loss named `loss`."""
        metrics = compute_metrics(self.task, self.compute_predictions(batches), rows, self.readout.classes)
        if self.task.metric == "loss" and "loss" not in metrics:
            metrics = {"loss": float(self.compute_losses(batches, loss).mean()), **metrics}
        if self.model_spec.task == "multitask" and loss == "heads":
            metrics |= self._compute_head_metrics(batches)
        return metrics

    def compute_predictions(self, batches: Sequence[EvaluatedBatch]) -> Nested:
        """Convert the outputs of `batches` to class scores, or to values in the targets' units."""
        if self.task.as_given and is_identity(self.model_spec.targets):
            return concatenate_batches([batch.outputs for batch in batches])
        if not isinstance(batches[0].targets, torch.Tensor):
            raise CellfedError('several targets need data.task = "multitask", or a custom task with `as_given`')
        if self.task.labels:
            return np.concatenate([self._compute_label_scores(batch).numpy(force=True) for batch in batches])
        values = [
            reshape_outputs(batch.outputs, batch.targets.shape[1:], batch.targets.is_complex()) for batch in batches
        ]
        table = self._convert_to_table(
            [self.readout.compute_logits(tensor).sigmoid() for tensor in values] if self.task.multilabel else values
        )
        return restore_target_form(table, self.model_spec) if self.task.as_given else table

    def build_ground_truth(self, batches: Sequence[EvaluatedBatch], table: Rows | None) -> Rows:
        """Return the ground truth rows: `table` if it is set, or else the targets of `batches`."""
        targets = [batch.targets for batch in batches]
        row_weights = [batch.weights for batch in batches if batch.weights is not None]
        weights = np.concatenate(row_weights) if row_weights else None
        if table is None and self.task.as_given and is_identity(self.model_spec.targets):
            row_count = sum(batch.row_count for batch in batches)
            return Rows(np.empty((row_count, 0)), concatenate_batches(targets), weights=weights)
        if table is None:
            true_values = self._decode_labels(targets) if self.task.labels else self._convert_to_table(targets)
            if weights is not None and (self.task.labels or len(weights) != len(true_values)):
                weights = np.repeat(weights, np.concatenate([self._count_entries(batch) for batch in targets]))
            table = Rows(np.empty((len(true_values), 0)), true_values, weights=weights)
        if self.task.as_given and not self.task.labels:
            return replace(table, targets=restore_target_form(table.targets, self.model_spec))
        return table

    def _count_entries(self, targets: torch.Tensor) -> Vector:
        """Return, for each row, its number of labels or of values in a ragged table."""
        if not self.task.labels:
            return np.full(len(targets), targets[0].numel() * (1 + targets.is_complex()))
        if targets.is_floating_point():
            return np.ones(len(targets), int)
        return self._has_label(targets).reshape(len(targets), -1).sum(dim=1).numpy(force=True)

    def _compute_head_metrics(self, batches: Sequence[EvaluatedBatch]) -> dict[str, float]:
        metrics = {}
        for pieces in zip(*(pair_heads(batch.outputs, batch.targets) for batch in batches), strict=True):
            name, is_label = pieces[0][0], are_labels(*pieces[0][1:])
            if is_label:
                is_correct = [
                    self.readout.compute_scores(outputs, get_label_shape(true_values)).argmax(dim=1)
                    == squeeze_labels(true_values)
                    for _, outputs, true_values in pieces
                ]
                masks = [squeeze_labels(true_values).cpu().long() != NO_LABEL for *_, true_values in pieces]
                weights = [_expand_weights(batch, mask) * mask for batch, mask in zip(batches, masks, strict=True)]
                if any(mask.any() for mask in masks):
                    metrics[f"{name}_accuracy"] = _compute_weighted_mean(is_correct, weights)
            else:
                errors = (
                    reshape_outputs(outputs, true_values.shape[1:], true_values.is_complex())
                    - true_values.to(outputs.dtype)
                    for _, outputs, true_values in pieces
                )
                squares = [error.abs().square() for error in errors]
                weights = list(map(_expand_weights, batches, squares))
                metrics[f"{name}_rmse"] = _compute_weighted_mean(squares, weights) ** 0.5
        return metrics

    def _compute_label_scores(self, batch: EvaluatedBatch) -> torch.Tensor:
        """Return the class scores of `batch`, with a row for each label."""
        if batch.targets.is_floating_point() or batch.targets.dim() == 1:
            return self.readout.compute_scores(batch.outputs, ())
        labels = squeeze_labels(batch.targets)
        return self.readout.compute_scores(batch.outputs, labels.shape[1:]).movedim(1, -1)[self._has_label(labels)]

    def _has_label(self, class_indices: torch.Tensor) -> torch.Tensor:
        return mask_invalid_labels(class_indices, len(self.readout.classes)) != NO_LABEL

    def _decode_labels(self, targets: list[torch.Tensor]) -> Vector:
        class_indices = [
            tensor.argmax(dim=1) if tensor.is_floating_point() else tensor[self._has_label(tensor)]
            for tensor in targets
        ]
        return np.asarray(self.readout.classes[torch.cat(class_indices).numpy(force=True)])

    def _convert_to_table(self, values: list[torch.Tensor]) -> Vector:
        """Concatenate `values` in the targets' units. Ragged rows are flattened to one value per row."""
        tables = [unscale_outputs(tensor, self.model_spec) for tensor in values]
        is_ragged = len({table.shape[1] for table in tables}) > 1
        return np.concatenate([table.reshape(-1, 1) for table in tables] if is_ragged else tables)
