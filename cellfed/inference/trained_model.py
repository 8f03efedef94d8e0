"""A saved model with its scaling, which predicts in the original units of the data."""

import csv
import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TextIO, TypeAlias

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import nn

from cellfed.inference.arrays import order_feature_columns, to_numpy_array, to_tensors
from cellfed.inference.prediction import PredictionDecoder
from cellfed.inference.site_scaling import load_sites, predict_by_site
from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.prediction_rows import read_features
from cellfed_core.data.readers.table import is_pattern
from cellfed_core.data.readers.values import validate_features
from cellfed_core.errors import CellfedError
from cellfed_core.models import CUSTOM_MODEL, is_built_in_structure, models
from cellfed_core.models.forward_adapter import ForwardAdapter, infer_forward_adapter
from cellfed_core.models.network import EVAL_LAYERS_ATTRIBUTE, build_module, list_eval_layers
from cellfed_core.models.randomness import use_seeded_generators
from cellfed_core.models.scalar_state import preserve_scalars, write_scalars
from cellfed_core.models.tensor_names import match_saved_names
from cellfed_core.models.tensors import Nested, compute_evaluation_batch_size, list_leaf_tensors, map_nested
from cellfed_core.models.units import (
    convert_scaled_features,
    convert_to_table,
    prepare_features,
    uses_original_features,
)
from cellfed_core.models.unregistered_state import bind_class_attributes
from cellfed_core.models.wrappers import list_wrapped_paths
from cellfed_core.protocol import pb
from cellfed_core.protocol.model_specs import is_identity
from cellfed_core.storage.model_files import read_flag, read_model_spec, read_saved_state
from cellfed_core.storage.spreadsheet import escape_csv_cell

if TYPE_CHECKING:
    from torch.export import ExportedProgram

log = logging.getLogger("cellfed")

ModelFactory: TypeAlias = Callable[..., nn.Module]
MODEL_PATH_ATTRIBUTE = "cellfed_saved_in"
"""Name of the module attribute that stores its file path, so that a later run can load its scaling."""
INCOMPLETE_STATE_MESSAGE = (
    "the model cannot predict: its outputs depend on non-scalar state outside its state_dict, which stayed on the "
    "subnode; use register_buffer for that state and train again"
)
_ARRAY_SOURCE = SimpleNamespace(path="the input", locate_row="index {}".format)


class TrainedModel:
    """The model saved at `path`, with its scaling. `factory` builds the module if it is a custom one."""

    def __init__(self, path: Path, settings: Data, factory: ModelFactory | None = None) -> None:
        self._settings = settings
        self._model_spec = model_spec = read_model_spec(path)
        if factory:
            from cellfed.api.inputs.custom_model import to_model_factory  # It imports this module.

            model_spec.structure, models.entries[CUSTOM_MODEL] = CUSTOM_MODEL, to_model_factory(factory)
        elif model_spec.structure == CUSTOM_MODEL:
            raise CellfedError("this run trained a custom module; open it with cellfed.Result(path, factory)")
        self.module = build_module(model_spec).cpu()
        """The torch module. It maps scaled features to scaled targets or class scores."""
        vars(self.module).update(
            {MODEL_PATH_ATTRIBUTE: str(path.resolve()), EVAL_LAYERS_ATTRIBUTE: list_eval_layers(self.module)}
        )
        tensors = safetensors.torch.load_file(path)
        names = match_saved_names(tensors, self.module.state_dict(keep_vars=True), list_wrapped_paths(self.module))
        try:
            self.module.train().load_state_dict({names[name]: tensor for name, tensor in tensors.items()})
        except RuntimeError as error:
            raise CellfedError(f"{path} does not fit this module: {str(error).splitlines()[1].strip()}") from None
        self._state = read_saved_state(path)
        self._load_state(path)
        self.module.eval()
        self._sites = load_sites(path, model_spec)
        self._decoder = PredictionDecoder(model_spec, self.module)
        self.feature_names, self.target_names = list(model_spec.features.names), list(model_spec.targets.names)
        self._forward_adapters: dict[str, ForwardAdapter] = {}
        self._is_deterministic = is_built_in_structure(model_spec.structure)

    def _load_state(self, path: Path) -> None:
        if self._state.scalars_json:
            bind_class_attributes(self.module)
            try:
                write_scalars(self.module, dict(json.loads(self._state.scalars_json)))
            except (ValueError, TypeError) as error:
                raise CellfedError(f"{path} has a module_state that does not fit this module: {error}") from None
        if self._state.is_incomplete:
            log.warning("%s: %s", path, INCOMPLETE_STATE_MESSAGE)
        elif read_flag(path, "module_state_differs_by_cell"):
            log.warning("%s has one cell's module_state, but each cell measured global_mean with its local state", path)

    def _preserve_state(self) -> AbstractContextManager[None]:
        """Restore the saved scalar state after each call, as every evaluation on the subnode did."""
        if self._state.is_incomplete:
            raise CellfedError(INCOMPLETE_STATE_MESSAGE)
        return preserve_scalars(self.module) if self._state.scalars_json else nullcontext()

    @property
    def model_spec(self) -> pb.Blueprint:
        return self._model_spec

    @property
    def classes(self) -> list[str]:
        """The class label of each score. With integer labels, this may include classes absent from the data."""
        saved_classes = self._model_spec.classes
        if (
            saved_classes
            and not self._forward_adapters
            and all(map(str.isdecimal, saved_classes))
            and self.has_fixed_rows
        ):
            with suppress(CellfedError):
                self.compute_outputs(np.zeros((2, *self._model_spec.input_shape), np.float32))
        return list(self._decoder.readout.classes.tolist())

    def predict(self, features: Any, scores: bool = False) -> Any:
        """Return a prediction per row of `features`, in the targets' shape and dtype. A policy returns actions.

        With `scores`, a classifier returns a score for each of its `classes` along the last axis.
        """
        features = order_feature_columns(features, self.feature_names, self._settings)
        if self._takes_raw_rows:
            return self._decoder.decode_outputs(self._run_with_input_checks(self._convert_raw_rows(features)), scores)
        rows = convert_to_table(np.atleast_1d(to_numpy_array(features, "the input")))
        self._require_shape(rows)
        return self._compute_predictions(self._validate_rows(rows), scores)

    def _validate_rows(self, rows: NDArray[Any]) -> NDArray[Any]:
        missing = self._settings.missing
        if not (missing and (isinstance(missing.fill, dict) or isinstance(missing.marker, dict))):
            with suppress(CellfedError):  # The slower check by column names the column in its message.
                return validate_features({"features": rows}, self._settings, _ARRAY_SOURCE)
        has_named_columns = rows.ndim == 2 and len(set(self.feature_names)) == rows.shape[1]
        columns = dict(zip(self.feature_names, rows.T, strict=True)) if has_named_columns else {"features": rows}
        return validate_features(columns, self._settings, _ARRAY_SOURCE)

    def predict_file(self, path: Path | str) -> NDArray[Any]:
        """Return a prediction per row of `path`. A forecast is at its window's last row; other rows get NaN or ""."""
        inputs = read_features(self._settings, Path(path), self.feature_names)
        predicted = self._compute_predictions(inputs.features)
        if len(predicted) < inputs.file_row_count and predicted.dtype.kind in "biu" and self.classes:
            predicted = predicted.astype(str)
        row_predictions = np.zeros((inputs.file_row_count, *predicted.shape[1:]), predicted.dtype)
        if predicted.dtype.kind == "f":
            row_predictions[:] = np.nan
        row_predictions[inputs.row_indices] = predicted
        return row_predictions

    def compute_outputs(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Return class scores, or targets in their original units, for `rows` with missing values already filled."""
        self._require_shape(rows)
        return predict_by_site(rows, self._model_spec, self._sites, self._compute_site_outputs)

    def build_example_rows(self) -> NDArray[Any]:
        """Return two rows of zeros in the shape and dtype that `predict` takes, for a model that `has_fixed_rows`."""
        form = self._model_spec.form.features
        is_raw = bool(form.dtype) and not self._settings.window
        return np.zeros((2, *(form.shape if is_raw else self._model_spec.input_shape)), form.dtype or float)

    def export(self, example: Any = None) -> "ExportedProgram":
        """Export with `torch.export`, including scaling. Nested or ragged inputs need an `example` batch."""
        from cellfed.inference.export import export_program

        return export_program(*self._build_scaled_module(example), self._model_spec.form.ragged)

    def export_onnx(self, path: Path | str, example: Any = None) -> None:
        """Export as `export` does, to the ONNX file `path`."""
        from cellfed.inference.export import save_onnx

        save_onnx(*self._build_scaled_module(example), self._model_spec.form.ragged, self.classes, Path(path))

    @property
    def has_fixed_rows(self) -> bool:
        form = self._model_spec.form
        return not self._model_spec.HasField("form") or (form.HasField("features") and not form.ragged)

    @property
    def _takes_raw_rows(self) -> bool:
        is_unscaled = uses_original_features(self._model_spec) and is_identity(self._model_spec.targets)
        return is_unscaled and not self._settings.missing and not self._settings.window

    def _convert_raw_rows(self, features: Any) -> Nested:
        form = self._model_spec.form
        if not form.HasField("features"):
            return to_tensors(features)
        rows = to_numpy_array(features, "the input")
        if rows.ndim != 1 + len(form.features.shape):
            raise CellfedError(f"the model takes rows of shape {tuple(form.features.shape)}, not {rows.shape[1:]}")
        # Cast integers to a float input dtype, but never truncate floats to an integer input dtype.
        is_castable = np.can_cast(rows.dtype, form.features.dtype, "same_kind")
        return to_tensors(rows.astype(form.features.dtype) if is_castable else rows)

    def _require_shape(self, rows: NDArray[Any]) -> None:
        if rows.shape[1:] != (shape := tuple(self._model_spec.input_shape)):
            raise CellfedError(f"the model takes rows of shape {shape}, not {rows.shape[1:]}")

    def _get_forward_adapter(self, rows: Nested) -> ForwardAdapter:
        if self.module.training:
            self.module.eval()
        signature = f"{map_nested(lambda tensor: (tensor.dtype, tensor.shape[1:]), rows)}"
        if signature not in self._forward_adapters:
            example = rows if self._model_spec.form.ragged else map_nested(lambda tensor: tensor[[0, -1]], rows)
            with self._preserve_state():
                self._forward_adapters = {signature: infer_forward_adapter(self.module, example)[0]}
        self._decoder.readout.outputs_probabilities = self._forward_adapters[signature].outputs_probabilities
        return self._forward_adapters[signature]

    def _run_batches(self, rows: Nested) -> list[Nested]:
        """Return the module's outputs for `rows`, per batch. A fixed seed makes stochastic modules repeatable."""
        if not (tensors := list_leaf_tensors(rows)) or not len(tensors[0]):
            raise CellfedError("the input has no rows")
        generators = nullcontext() if self._is_deterministic else use_seeded_generators(0)
        with generators, torch.no_grad(), self._preserve_state():
            forward_adapter, batch_size = self._get_forward_adapter(rows), compute_evaluation_batch_size(tensors[0])

            if self._model_spec.form.ragged:  # pass the collated batch whole: axis 0 may not index rows
                return [forward_adapter(self.module, map_nested(torch.clone, rows))]

            def slice_batch(start: int, tensor: torch.Tensor) -> torch.Tensor:
                return tensor[start : start + batch_size].clone()

            return [
                forward_adapter(self.module, map_nested(partial(slice_batch, start), rows))
                for start in range(0, len(tensors[0]), batch_size)
            ]

    def _run_with_input_checks(self, rows: Nested) -> list[Nested]:
        """Run the module, and validate `rows` only on failure: it may accept other lengths or missing values."""
        form = self._model_spec.form
        try:
            batches = self._run_batches(rows)
        except (RuntimeError, CellfedError):
            shape = tuple(form.features.shape)
            if self.has_fixed_rows and form.HasField("features") and (actual_shape := tuple(rows.shape[1:])) != shape:
                raise CellfedError(f"the model takes rows of shape {shape}, not {actual_shape}") from None
            raise
        if not all(tensor.isfinite().all() for outputs in batches for tensor in list_leaf_tensors(outputs)):
            for tensor in list_leaf_tensors(rows):
                if len(nonfinite_indices := (~tensor.isfinite()).nonzero()):
                    index = nonfinite_indices[0].tolist()
                    raise CellfedError(
                        f"the input has {tensor[tuple(index)].item()} at index {index}; replace it with a number"
                    )
        return batches

    def _compute_site_outputs(self, rows: NDArray[Any], model_spec: pb.Blueprint) -> NDArray[Any]:
        batches = self._run_batches(prepare_features(rows, model_spec))
        if model_spec.task == "reinforcement":
            return torch.cat(batches).numpy()
        return self._decoder.compute_table(batches, model_spec)

    def _compute_predictions(self, rows: NDArray[Any], scores: bool = False) -> NDArray[Any]:
        outputs = self.compute_outputs(rows)
        if self._model_spec.task == "reinforcement":
            from cellfed_core.environments.spaces import convert_to_actions

            return outputs if scores else convert_to_actions(outputs, self._model_spec)
        return self._decoder.decode_table(outputs, scores)

    def _build_scaled_module(self, example: Any) -> tuple[nn.Module, Nested]:
        from cellfed.inference.export import ScaledModule

        model_spec = self._model_spec
        if self._sites:
            raise CellfedError("each subnode scaled its rows locally in this run, so export a subnode's model")
        if example is None and not self.has_fixed_rows:
            raise CellfedError("this model's rows are not a single array of one shape, so give a batch as `example`")
        if example is None:
            example = self.build_example_rows()
        # An example batch of one row would make the batch size static.
        tensors = to_tensors(order_feature_columns(example, self.feature_names, self._settings))
        rows = map_nested(lambda tensor: tensor[[0, -1]], tensors)
        module_input = rows if self._takes_raw_rows else convert_scaled_features(convert_to_table(rows), model_spec)
        with use_seeded_generators(0), self._preserve_state():
            forward_adapter = self._get_forward_adapter(module_input)
            module = ScaledModule(self.module, forward_adapter, self._decoder, model_spec, self._settings)
            module(rows)
        return module, rows

    def write_csv(self, predictions: NDArray[Any], stream: TextIO) -> None:
        """Write `predictions` to `stream` as CSV with a header row."""
        writer = csv.writer(stream, lineterminator="\n")
        if predictions.dtype.kind == "c":
            predictions = convert_to_table(predictions)
        # class labels or discrete actions
        if predictions.ndim == 1 and (self.classes or predictions.dtype.kind != "f"):
            # A model file names only numeric targets, so the label column's name comes from the settings.
            heading = next((name for name in self._settings.targets if not is_pattern(name)), "prediction")
            writer.writerow([escape_csv_cell(heading)])
            writer.writerows(
                [escape_csv_cell(label) if isinstance(label, str) else label] for label in predictions.tolist()
            )
            return
        predictions = predictions.reshape(len(predictions), -1)
        names = self.target_names or [f"target{index}" for index in range(predictions.shape[1])]
        writer.writerow(map(escape_csv_cell, names))
        writer.writerows([value if value == value else "" for value in row] for row in predictions.tolist())
