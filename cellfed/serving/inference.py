"""Maps the named tensors of a request to a trained model's inputs, and its predictions back."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed.inference.trained_model import TrainedModel
from cellfed.serving.tensors import DATATYPES, Document
from cellfed_core.data.columns.features import get_source_column
from cellfed_core.errors import CellfedError

FEATURES, PREDICTIONS, SCORES = "features", "predictions", "scores"


class _ColumnFrame:
    """One input per column, with the part of a data frame's interface that `TrainedModel.predict` uses."""

    def __init__(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        self._inputs, self.columns = inputs, list(inputs)
        if any(values.size != len(self) or len(values) != len(self) for values in inputs.values()):
            raise CellfedError("with one input per column, each must have the same shape, [rows] or [rows, 1]")

    def __len__(self) -> int:
        return len(self._inputs[self.columns[0]])

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._inputs[name].ravel()


def compute_outputs(
    model: TrainedModel, request: Document, inputs: Mapping[str, NDArray[Any]]
) -> dict[str, tuple[NDArray[Any], bool]]:
    """Return the outputs that `request` names for `inputs`, by default the predictions, each with its binary flag."""
    try:
        is_binary = bool((request.get("parameters") or {}).get("binary_data_output"))
        binary_flags = {
            entry["name"]: bool((entry.get("parameters") or {}).get("binary_data", is_binary))
            for entry in request.get("outputs") or ()
        }
    except (TypeError, KeyError, AttributeError):
        raise CellfedError("`parameters` must be an object, and `outputs` a list of objects with a name") from None
    features = _build_features(model, inputs)
    outputs = _name_outputs(model.predict(features))
    if SCORES in binary_flags and model.classes:
        outputs[SCORES] = model.predict(features, scores=True)
    for name in binary_flags.keys() - outputs.keys():
        raise CellfedError(f"the model has no output {name!r:.64}; it has {', '.join(outputs)}")
    return {name: (outputs[name], flag) for name, flag in (binary_flags or dict.fromkeys(outputs, is_binary)).items()}


def describe_model(model: TrainedModel) -> Document:
    """Return the `inputs`, `outputs` and `parameters` of the metadata of `model`."""
    inputs, outputs = {}, {}
    if model.has_fixed_rows:
        inputs = _name_outputs(example := model.build_example_rows(), FEATURES)
        with suppress(CellfedError):
            outputs = _name_outputs(model.predict(example))
            outputs |= {SCORES: model.predict(example, scores=True)} if model.classes else {}
    return {
        "inputs": _describe_tensors(inputs),
        "outputs": _describe_tensors(outputs),
        "parameters": {"features": model.feature_names, "targets": model.target_names, "classes": model.classes},
    }


def _build_features(model: TrainedModel, inputs: Mapping[str, NDArray[Any]]) -> Any:
    """Return one array of whole rows, a frame of named columns, or the tuple or dict that a custom module takes."""
    (name, values), *other_inputs = inputs.items()
    is_column = values.size == len(values) and name in map(get_source_column, model.feature_names)
    if model.feature_names and (other_inputs or is_column):
        return _ColumnFrame(inputs)
    if other_inputs and all(map(str.isdecimal, inputs)):
        return tuple(inputs[key] for key in sorted(inputs, key=int))
    if other_inputs or not (name == FEATURES or model.has_fixed_rows):
        return dict(inputs)
    is_complex = model.model_spec.form.features.dtype.startswith("complex") and values.shape[-1] == 2
    return values[..., 0] + 1j * values[..., 1] if is_complex else values


def _name_outputs(predictions: Any, name: str = "") -> dict[str, NDArray[Any]]:
    """Flatten the nested `predictions` to arrays with dotted names. A complex array gets a last axis of 2."""
    if isinstance(predictions, dict | tuple | list):
        items = predictions.items() if isinstance(predictions, dict) else enumerate(predictions)
        named = (_name_outputs(value, f"{name}.{key}" if name else str(key)) for key, value in items)
        return {key: values for outputs in named for key, values in outputs.items()}
    values = np.asarray(predictions)
    return {name or PREDICTIONS: np.stack([values.real, values.imag], axis=-1) if values.dtype.kind == "c" else values}


def _describe_tensors(tensors: Mapping[str, NDArray[Any]]) -> list[Document]:
    return [
        {"name": name, "datatype": DATATYPES.get(values.dtype, "BYTES"), "shape": [-1, *values.shape[1:]]}
        for name, values in tensors.items()
    ]
