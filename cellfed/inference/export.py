"""Exports a trained model, including its scaling, as a `torch.export` program or an ONNX file."""

import contextlib
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from cellfed.inference.prediction import PredictionDecoder
from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.values import fill_missing_values
from cellfed_core.errors import CellfedError, describe_error
from cellfed_core.models import is_built_in_structure
from cellfed_core.models.forward_adapter import ForwardAdapter, get_main_output
from cellfed_core.models.tensors import Nested, list_leaf_tensors, map_nested
from cellfed_core.models.units import get_target_shape, uses_original_features
from cellfed_core.protocol import pb


class ScaledModule(nn.Module):
    """Torch implementation of `TrainedModel.predict`, including scaling. A classifier returns labels and scores."""

    def __init__(
        self,
        module: nn.Module,
        forward_adapter: ForwardAdapter,
        decoder: PredictionDecoder,
        model_spec: pb.Blueprint,
        settings: Data,
    ) -> None:
        super().__init__()
        self.module = module
        self._forward_adapter = forward_adapter
        self._decoder = decoder
        self._model_spec = model_spec
        self._missing = settings.missing
        self._markers = _collect_numeric_markers(settings.missing and settings.missing.marker)
        constants: dict[str, Any] = {}
        if settings.missing:  # precompute the fill value of NaN and of each marker, per column
            missing_values, names = np.array([np.nan, *self._markers]), model_spec.features.names or ["features"]
            column_fills = [fill_missing_values(name, missing_values, settings.missing) for name in names]
            constants["fills"] = np.stack(column_fills, axis=1)
        for prefix, scaling in (("feature", model_spec.features), ("target", model_spec.targets)):
            constants |= {
                f"{prefix}_centre": np.frombuffer(scaling.centre),
                f"{prefix}_scale": np.frombuffer(scaling.scale),
            }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64))

    def forward(self, features: Nested) -> Nested:
        outputs, model_spec = self._forward_adapter(self.module, self._scale_features(features)), self._model_spec
        if model_spec.task == "reinforcement":
            if model_spec.discrete_actions:
                return self.get_buffer("target_centre").round().long()[outputs.argmax(dim=1)]
            return self._unscale_targets(outputs.clamp(-1, 1)).float()
        if self._decoder.has_heads:
            return self._decoder.decode_heads(outputs) if model_spec.task == "multitask" else outputs
        if model_spec.classes:
            return self._decode_labels(self._decoder.compute_scores(outputs))
        try:
            values = self._decoder.compute_values(outputs)
        except CellfedError:  # the outputs do not have the shape of the targets
            return get_main_output(outputs)
        return self._decode_values(values)

    def _scale_features(self, features: Nested) -> Nested:
        if uses_original_features(self._model_spec) and not self._missing:
            return map_nested(torch.clone, features)  # the module may write to its input
        is_complex = features.is_complex()
        values = (torch.view_as_real(features) if is_complex else features).double()
        if self._missing:
            missing_masks = [values.isnan(), *(values == marker for marker in self._markers)]
            for is_missing, fill_values in zip(missing_masks, self.get_buffer("fills"), strict=True):
                values = torch.where(is_missing, fill_values, values)
        if self._model_spec.features.centre:
            values = (values - self.get_buffer("feature_centre")).float() / self.get_buffer("feature_scale").float()
        values = torch.where(values.isnan(), 0, values).float()
        if is_complex and not is_built_in_structure(self._model_spec.structure):
            return torch.view_as_complex(values)
        return values[:, None] if values.dim() == 1 else values

    def _unscale_targets(self, table: Tensor) -> Tensor:
        return table.double() * self.get_buffer("target_scale") + self.get_buffer("target_centre")

    def _decode_values(self, values: Tensor) -> Nested:
        model_spec, form = self._model_spec, next(iter(self._model_spec.form.targets), None)
        if not model_spec.form.ragged:
            shape, is_complex = get_target_shape(model_spec)
            table = self._unscale_targets((torch.view_as_real(values) if is_complex else values).flatten(1))
            table = table.float() if form and form.dtype in ("float32", "complex64") else table
            values = torch.view_as_complex(table.reshape(-1, *shape, 2)) if is_complex else table.reshape(-1, *shape)
            values = values[:, 0] if form and not form.shape and shape == (1,) else values
        return ((values > 0.5).long(), values) if self._decoder.is_multilabel else values

    def _decode_labels(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the predicted labels and `scores`. A text label is returned as its class index."""
        class_indices, labels, form = scores.argmax(dim=-1), self._decoder.get_class_labels(), self._model_spec.form
        if form.one_hot:
            return nn.functional.one_hot(class_indices, len(labels)), scores
        if labels.dtype.kind != "U":
            class_indices = torch.tensor(labels.tolist())[class_indices]
        return class_indices[:, None] if form.targets and len(
            form.targets[0].shape
        ) == class_indices.dim() else class_indices, scores


class _ComplexPairAdapter(nn.Module):
    """Passes complex values as (real, imaginary) pairs along the last axis, since ONNX has no complex type."""

    def __init__(self, inner: nn.Module, example: Nested) -> None:
        super().__init__()
        self.inner, self._are_complex = inner, [tensor.is_complex() for tensor in list_leaf_tensors(example)]

    def forward(self, features: Nested) -> Nested:
        are_complex = iter(self._are_complex)
        features = map_nested(lambda tensor: torch.view_as_complex(tensor) if next(are_complex) else tensor, features)
        return map_nested(_view_as_real, self.inner(features))


def export_program(module: nn.Module, example: Nested, ragged: bool) -> ExportedProgram:
    """Export `module`, traced on `example`, with a dynamic batch size. If `ragged`, other axes may be dynamic too."""
    shapes = map_nested(
        lambda tensor: [Dim.DYNAMIC, *[Dim.AUTO if ragged else Dim.STATIC] * (tensor.dim() - 1)], example
    )
    try:
        with _suppress_exporter_output(), patch("builtins.len", _get_symbolic_length):
            return torch.export.export(module.eval(), (example,), dynamic_shapes=(shapes,), strict=False)
    except Exception as error:
        raise CellfedError(f"torch.export cannot trace this module: {describe_error(error)}") from None


def _get_symbolic_length(value: Any, builtin_len: Callable[[Any], int] = len) -> int:
    """Return the symbolic first dimension of a tensor; the built-in `len` would make the batch size static."""
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else builtin_len(value)


def save_onnx(module: nn.Module, example: Nested, ragged: bool, classes: list[str], path: Path) -> None:
    """Export `module`, traced on `example`, to the ONNX file `path`, with `classes` in its metadata."""
    if not find_spec("onnxscript"):
        raise CellfedError("exporting to ONNX needs the `onnx` extra: pip install 'cellfed[onnx]'")
    program = export_program(_ComplexPairAdapter(module, example), map_nested(_view_as_real, example), ragged)
    input_count = len(list_leaf_tensors(example))
    input_names = (
        list(example) if isinstance(example, Mapping) else [f"features{index or ''}" for index in range(input_count)]
    )
    try:
        with _suppress_exporter_output():
            onnx_program: Any = torch.onnx.export(program, input_names=input_names, verbose=False)
    except Exception as error:
        raise CellfedError(f"ONNX cannot express this module: {describe_error(error.__cause__ or error)}") from None
    output_names = ("predictions", "scores") if classes else ()
    for output, name in zip(onnx_program.model.graph.outputs, output_names, strict=False):
        output.name = name
    onnx_program.model.metadata_props["classes"] = json.dumps(classes)
    onnx_program.save(path)


def _collect_numeric_markers(markers: Any) -> list[float]:
    if isinstance(markers, dict | list):
        children = markers.values() if isinstance(markers, dict) else markers
        return [number for child in children for number in _collect_numeric_markers(child)]
    with contextlib.suppress(TypeError, ValueError):
        return [float(markers)]
    return []


def _view_as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@contextlib.contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Suppress logging and warnings, because the exporters log every failed tracing strategy."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
