"""Decodes a saved module's outputs into predictions with the shape and dtype of the targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cellfed_core.errors import CellfedError
from cellfed_core.models.forward_adapter import get_main_output
from cellfed_core.models.readout import Readout, are_labels, get_label_shape, pair_heads, reshape_outputs
from cellfed_core.models.tasks import tasks
from cellfed_core.models.tensors import Nested, concatenate_batches
from cellfed_core.models.units import get_target_shape, restore_target_form, unscale_outputs
from cellfed_core.protocol import pb


class PredictionDecoder:
    """Converts the outputs of `module` to scores, values or labels, as `model_spec` describes the targets."""

    def __init__(self, model_spec: pb.Blueprint, module: nn.Module) -> None:
        self._model_spec, self._form = model_spec, model_spec.form
        self.readout = Readout(model_spec.classes, module)
        self.is_multilabel = model_spec.task in tasks.entries and tasks[model_spec.task].multilabel
        self.has_heads = bool(self._form.targets and self._form.targets[0].name)

    def compute_scores(self, outputs: Nested) -> Tensor:
        """Return the class scores in `outputs`, with the classes along the last axis."""
        form = self._form
        shape: tuple[int, ...] | None = ()
        if form.targets and not form.one_hot:
            shape = get_label_shape(torch.zeros(0, *form.targets[0].shape, dtype=torch.long))
        if shape and form.ragged:
            shape = None
        self.readout.fit_classes(outputs, shape)
        return self.readout.compute_scores(outputs, shape).movedim(1, -1)

    def compute_values(self, outputs: Nested) -> Tensor:
        """Return the scaled target estimates in `outputs`, or the label probabilities for a multilabel task."""
        if self._form.ragged:
            values = get_main_output(outputs)
        else:
            values = reshape_outputs(outputs, *get_target_shape(self._model_spec))
        return self.readout.compute_logits(values).sigmoid() if self.is_multilabel else values

    def compute_table(self, batches: Sequence[Nested], model_spec: pb.Blueprint) -> NDArray[Any]:
        """Concatenate `batches` into class scores, or into rows of target values in the data's units."""
        if model_spec.classes:
            return torch.cat([self.compute_scores(outputs) for outputs in batches]).numpy()
        return unscale_outputs(torch.cat([self.compute_values(outputs) for outputs in batches]), model_spec)

    def decode_table(self, table: NDArray[Any], scores: bool) -> NDArray[Any]:
        """Convert `table` to predictions in the targets' shape and dtype. With `scores`, skip the label decision."""
        if not self._model_spec.classes:
            restored = restore_target_form(table, self._model_spec, preserve_dtype=not self.is_multilabel)
            return self._threshold_labels(restored, scores)
        if scores:
            return table
        class_indices = table.argmax(axis=-1)
        if self._form.one_hot:
            return np.asarray(np.eye(table.shape[-1], dtype=self._form.targets[0].dtype)[class_indices])
        has_channel = bool(self._form.targets) and len(self._form.targets[0].shape) == class_indices.ndim
        return np.asarray(self.get_class_labels()[class_indices[:, None] if has_channel else class_indices])

    def decode_outputs(self, batches: Sequence[Nested], scores: bool) -> Nested:
        """Decode `batches` for unscaled targets. Outputs that differ from the targets' shape are returned unchanged."""
        if self.has_heads:
            should_decode = self._model_spec.task == "multitask" and not scores
            return concatenate_batches(
                [self.decode_heads(outputs) for outputs in batches] if should_decode else batches
            )
        if self._form.ragged and not self._model_spec.classes:
            values = concatenate_batches([self.compute_values(outputs) for outputs in batches])
            return self._threshold_labels(values, scores)
        try:
            return self.decode_table(self.compute_table(batches, self._model_spec), scores)
        except CellfedError:
            return concatenate_batches(batches)

    def decode_heads(self, outputs: Nested) -> Nested:
        """Return the labels or values of each head in `outputs`, nested as the targets are."""
        row_count, forms = get_main_output(outputs).shape[0], self._form.targets
        templates = {form.name: torch.zeros(row_count, *form.shape, dtype=getattr(torch, form.dtype)) for form in forms}
        is_tuple, predictions = all(map(str.isdecimal, templates)), {}
        for name, output, template in pair_heads(outputs, tuple(templates.values()) if is_tuple else templates):
            if are_labels(output, template):
                class_indices = self.readout.compute_scores(output, get_label_shape(template)).argmax(dim=1)
                predictions[name] = class_indices.reshape(template.shape).to(template.dtype)
            else:
                values = reshape_outputs(output, template.shape[1:], template.is_complex())
                predictions[name] = values.to(template.dtype) if template.is_floating_point() else values
        return tuple(predictions.values()) if is_tuple else predictions

    def get_class_labels(self) -> NDArray[Any]:
        """Return the class labels in the dtype of the training labels. Labels read from a file are strings."""
        names, dtype = self.readout.classes, self._form.targets[0].dtype if self._form.targets else "str"
        return np.asarray(names == "True" if dtype == "bool" else names.astype(dtype))

    def _threshold_labels(self, values: NDArray[Any], scores: bool) -> NDArray[Any]:
        if not self.is_multilabel or scores:
            return values
        return (values > 0.5).astype(self._form.targets[0].dtype if self._form.targets else int)
