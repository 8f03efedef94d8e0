"""Interpretation of a module's outputs as class scores, or as values in the shape of the targets."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cellfed_core.errors import CellfedError
from cellfed_core.models import BUILT_IN_LOSSES, NO_LABEL, UNLABELLED_VALUES, losses
from cellfed_core.models.forward_adapter import ends_in_sigmoid, get_main_output
from cellfed_core.models.tensors import Nested, map_nested, promote_to_float32

VALUE_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
BINARY_LOSSES = (nn.BCELoss, nn.BCEWithLogitsLoss)
LABEL_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)


class Readout:
    """Converts a module's outputs into class scores and per-row losses."""

    def __init__(self, classes: Sequence[str], module: nn.Module, outputs_probabilities: bool = False) -> None:
        self.outputs_probabilities = outputs_probabilities
        """Whether the module ends in a sigmoid; used in evaluation, where there is no autograd graph to inspect."""
        self.loss_copies: dict[str, Any] = {}
        """The custom loss objects to call instead of the registered ones, keyed by loss name."""
        self.classes = np.array(classes, str)
        """The class name for each score index; empty unless the targets are labels."""
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)]
        self._ends_with_linear = bool(layers) and isinstance(layers[-1], nn.Linear)

    def fit_classes(self, outputs: Nested, shape: Sequence[int] | None) -> None:
        """Adapt `classes` to the number of scores in `outputs`, for per-row labels of `shape`.

        If the module has more outputs than the data has classes, integer labels are treated as output indices.
        """
        score_count, class_names = self.compute_scores(outputs, shape).shape[1], self.classes.tolist()
        if shape != () and (score_count < len(class_names) or (score_count <= 255 and "255" in class_names)):
            class_names = [name for name in class_names if name not in map(str, UNLABELLED_VALUES)]
            self.classes = np.array(class_names, str)
        if score_count != len(class_names):
            if not all(name.isdecimal() and int(name) < score_count for name in class_names):
                hint = '; for values, set data.task = "regression"' * (score_count == 1)
                raise CellfedError(f"the model scores {score_count} classes, but the data has {len(class_names)}{hint}")
            self.classes = np.arange(score_count).astype(str)

    def compute_scores(self, outputs: Nested, shape: Sequence[int] | None) -> Tensor:
        """Return the class scores in `outputs`, with classes on axis 1. `shape` is one row's label shape, or None."""
        scores = promote_to_float32(get_main_output(outputs))
        if shape is not None and len(shape) == 0:
            scores = scores[:, None] if scores.dim() == 1 else scores.flatten(1)
        elif scores.dim() == (2 if shape is None else len(shape) + 1):
            scores = scores[:, None]
        elif self._has_classes_last(scores, shape):
            scores = scores.movedim(-1, 1)
        is_logit = scores.shape[1] == 1 and len(self.classes) in (0, 2)  # A single score is the logit of class 1.
        return torch.cat([torch.zeros_like(scores), self.compute_logits(scores)], dim=1) if is_logit else scores

    def compute_logits(self, values: Tensor) -> Tensor:
        """Return `values` as logits, inverting the sigmoid if the module outputs probabilities."""
        are_probabilities = ends_in_sigmoid(values) if values.grad_fn else self.outputs_probabilities
        return values.logit(eps=1e-7) if are_probabilities else values

    def compute_losses(self, name: str, outputs: Nested, targets: Nested) -> Tensor:
        """Return loss `name` of `outputs` against `targets`: per row, or one value if the loss reduces the batch."""
        if name == "heads":
            head_losses = [self._compute_head_losses(*head) for _, *head in pair_heads(outputs, targets)]
            return torch.stack(head_losses).sum(dim=0)
        if name in BUILT_IN_LOSSES:
            output, target = self._align_outputs_and_targets(outputs, targets, labels=bool(len(self.classes)))
            return losses[name](self.compute_logits(output) if name == "binary_cross_entropy" else output, target)
        outputs, targets = self._prepare_custom_loss_inputs(losses[name], outputs, targets)
        values = _call_loss(_remove_reduction(self.loss_copies.get(name, losses[name]), targets), outputs, targets)
        row_count = len(targets) if isinstance(targets, Tensor) else None
        if not isinstance(values, Tensor) or (values.dim() and row_count and len(values) not in (1, row_count)):
            raise CellfedError(f"loss {name!r} must return a tensor, with a value for each row or one for the batch")
        return values.reshape(len(values), -1).mean(dim=1) if values.dim() > 1 else values

    def _compute_head_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        labels = are_labels(outputs, targets)
        outputs, targets = self._align_outputs_and_targets(outputs, targets, labels)
        values = losses["cross_entropy" if labels else "squared_error"](outputs, targets)
        if labels and targets.dim() == 1:  # the mean over rows must be the mean over this head's labelled rows
            return values * (len(values) / (targets != NO_LABEL).sum().clamp(min=1))
        return values

    def _align_outputs_and_targets(self, outputs: Nested, targets: Nested, labels: bool) -> tuple[Tensor, Tensor]:
        if not isinstance(targets, Tensor):
            raise CellfedError('several targets need data.task = "multitask", or a custom task and loss')
        if not labels:
            values = reshape_outputs(outputs, targets.shape[1:], targets.is_complex())
            return values, targets.to(values.dtype)
        if targets.is_floating_point():  # floating-point `targets` are class probabilities
            scores = self.compute_scores(outputs, ())
            return scores, targets.to(scores.dtype)
        targets = squeeze_labels(targets)
        scores = self.compute_scores(outputs, targets.shape[1:])
        if scores.shape[2:] != targets.shape[1:]:
            raise _build_shape_error(get_main_output(outputs), targets.shape[1:])
        return scores, targets.long() if targets.dim() == 1 else mask_invalid_labels(targets, scores.shape[1])

    def _prepare_custom_loss_inputs(self, loss: object, outputs: Nested, targets: Nested) -> tuple[Nested, Nested]:
        """Return `outputs` and `targets` for `loss`, with matching shape and precision if each is a single tensor."""
        output = get_main_output(outputs)
        precision = torch.promote_types(output.real.dtype, torch.float32)

        def cast_target(target: Tensor) -> Tensor:
            if target.is_complex():
                return target.to(precision.to_complex())
            return target.to(precision) if target.is_floating_point() else target

        targets = map_nested(cast_target, targets)
        if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor) and output.dim()):
            return outputs, targets
        output = promote_to_float32(output)
        if len(self.classes) and targets.dim() == 1:
            if output.numel() == len(output):
                return output.reshape(-1, 1), targets[:, None].to(precision)
            return output.flatten(1) if type(loss) in LABEL_LOSSES else output, targets
        if output.numel() == targets.numel() and min(output.dim(), targets.dim()) <= 2:
            targets = targets[:, None] if targets.dim() == 1 else targets
            return output.reshape(targets.shape), targets
        return output, targets

    def _has_classes_last(self, scores: Tensor, shape: Sequence[int] | None) -> bool:
        """Return whether the class axis of `scores` is last, as for a linear layer, or axis 1, as for a convolution."""
        channel_axis_size, last_axis_size = scores.shape[1], scores.shape[-1]
        axis_matches = [(scores.shape[2:] == shape, scores.shape[1:-1] == shape)] if shape is not None else []
        class_count_matches = (channel_axis_size == len(self.classes), last_axis_size == len(self.classes))
        for matches_channel_axis, matches_last_axis in (*axis_matches, class_count_matches):
            if matches_channel_axis != matches_last_axis:
                return matches_last_axis
        return self._ends_with_linear == (scores.stride(-1) == 1)


def _call_loss(loss: Any, outputs: Nested, targets: Nested) -> Any:
    """Return `loss(outputs, targets)`, computed on the device of the loss's own tensors, such as class weights."""
    tensors = [*loss.buffers(), *loss.parameters()] if isinstance(loss, nn.Module) else []
    if not tensors or tensors[0].device == (output_device := get_main_output(outputs).device):
        return loss(outputs, targets)
    values = loss(*map_nested(lambda tensor: tensor.to(tensors[0].device), (outputs, targets)))
    return map_nested(lambda tensor: tensor.to(output_device), values)


def _remove_reduction(loss: Any, targets: Nested) -> Any:
    """Return a copy of the torch `loss` with `reduction="none"` if it reduces by a mean over rows, or else `loss`."""
    is_one_label = isinstance(targets, Tensor) and targets.dim() == 1
    if type(loss) in LABEL_LOSSES:
        is_plain = is_one_label and loss.weight is None and loss.ignore_index < 0
    else:
        is_plain = type(loss) in (*VALUE_LOSSES, *BINARY_LOSSES)
    if not is_plain or loss.reduction != "mean":
        return loss
    (unreduced := copy.copy(loss)).reduction = "none"
    return unreduced


def mask_invalid_labels(labels: Tensor, class_count: int) -> Tensor:
    """Replace `labels` outside [0, `class_count`) with NO_LABEL."""
    return torch.where((labels >= 0) & (labels < class_count), labels.long(), NO_LABEL)


def squeeze_labels(targets: Tensor) -> Tensor:
    """Remove axis 1 from `targets` if they are one column or one image channel of labels."""
    return targets[:, 0] if targets.dim() in (2, 4, 5) and targets.shape[1] == 1 else targets


def get_label_shape(targets: Tensor) -> tuple[int, ...]:
    """Return the shape of one row's labels in `targets`. Floats are the class probabilities of a single label."""
    return () if targets.is_floating_point() else tuple(squeeze_labels(targets).shape[1:])


def reshape_outputs(outputs: Nested, shape: Sequence[int], is_complex: bool) -> Tensor:
    """Reshape `outputs` to the per-row `shape`. If `is_complex`, real outputs are read as (real, imaginary) pairs."""
    output = get_main_output(outputs)
    values, shape = promote_to_float32(output), tuple(shape)
    if values.shape[1:] == shape and values.is_complex() == is_complex:
        return values
    as_pairs = is_complex and not values.is_complex()
    expected_shape = (*shape, 2) if as_pairs else shape
    actual_sizes, expected_sizes = (
        [size for size in dimensions if size != 1] for dimensions in (values.shape[1:], expected_shape)
    )
    is_transposed = actual_sizes != expected_sizes and sorted(actual_sizes) == sorted(expected_sizes)
    has_wrong_size = math.prod(actual_sizes) != math.prod(expected_sizes)
    if not values.dim() or has_wrong_size or is_transposed or values.is_complex() > is_complex:
        raise _build_shape_error(output, shape)
    values = values.reshape(-1, *expected_shape)
    return torch.complex(values[..., 0], values[..., 1]) if as_pairs else values


def are_labels(outputs: Tensor, targets: Tensor) -> bool:
    """Return whether one head's `targets` are labels: booleans, or integers with several `outputs` per value."""
    if targets.dtype == torch.bool:
        return True
    return not (targets.is_floating_point() or targets.is_complex()) and outputs.numel() > targets.numel()


def pair_heads(outputs: Nested, targets: Nested) -> Iterator[tuple[str, Tensor, Nested]]:
    """Yield (name, output, target) per head, matching `outputs` to `targets` by key for two dicts, else by index."""
    if not isinstance(targets, Mapping | tuple | list):
        raise CellfedError('data.task = "multitask" needs a tuple or a dict of targets')
    named_targets = dict(targets) if isinstance(targets, Mapping) else dict(enumerate(targets))
    output_container = outputs._asdict() if hasattr(outputs, "_asdict") else outputs
    if isinstance(output_container, Mapping) and isinstance(targets, Mapping):
        named_outputs = output_container
    else:
        ordered = output_container.values() if isinstance(output_container, Mapping) else output_container
        if not isinstance(output_container, Mapping | tuple | list):
            ordered = [output_container]
        named_outputs = dict(zip(named_targets, ordered, strict=False))
    for name, target in named_targets.items():
        if not isinstance(named_outputs.get(name), Tensor):
            raise CellfedError(f"the model has no output for the target {name!r}")
        yield str(name), named_outputs[name], target


def _build_shape_error(output: Tensor, shape: Sequence[int]) -> CellfedError:
    kind = "complex outputs" if output.is_complex() else "outputs"
    return CellfedError(
        f"the model gives {kind} of shape {tuple(output.shape[1:])} for targets of shape {tuple(shape)}"
    )
