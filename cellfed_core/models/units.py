"""Conversion between tables in the data's units and a module's scaled tensors in the user's shape and dtype."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cellfed_core.data.readers.npz_table import to_numeric_array
from cellfed_core.models import is_built_in_structure
from cellfed_core.models.tensors import to_torch
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector
from cellfed_core.protocol.model_specs import is_identity, scale_values, unscale_values


def convert_to_table(values: Any) -> Vector:
    """Convert `values` to a real-valued array with a row axis and at least one other axis."""
    if isinstance(values, Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    table = to_numeric_array(values, "the rows")
    return table[:, None] if table.ndim == 1 else table


def uses_original_features(model_spec: pb.Blueprint) -> bool:
    """Return whether the module of `model_spec` receives unscaled features in their original shape and dtype."""
    has_custom_input = model_spec.HasField("form") and not is_built_in_structure(model_spec.structure)
    return has_custom_input and is_identity(model_spec.features)


def prepare_features(table: Vector, model_spec: pb.Blueprint) -> Tensor:
    """Scale the feature `table` and convert it to the input tensor for the module of `model_spec`."""
    if uses_original_features(model_spec):
        # A window contains NaN for the time steps before the subnode's first row.
        return convert_scaled_features(np.nan_to_num(table) if np.isnan(table.sum()) else table, model_spec)
    scaled = scale_values(table, model_spec.features) if model_spec.features.centre else table
    return convert_scaled_features(scaled, model_spec)


def convert_scaled_features(table: Vector, model_spec: pb.Blueprint) -> Tensor:
    """Convert the already scaled `table` to the shape and dtype that the module of `model_spec` expects."""
    form = model_spec.form.features
    is_complex = form.dtype.startswith("complex") and not is_built_in_structure(model_spec.structure)
    values = _convert_to_complex(table) if is_complex else table
    if not uses_original_features(model_spec):
        return to_torch(np.ascontiguousarray(values, np.complex64 if is_complex else np.float32))
    is_single = not form.shape and values.shape[1:] == (1,)
    return to_torch(np.ascontiguousarray(values[:, 0] if is_single else values, form.dtype))


def prepare_targets(table: Vector, model_spec: pb.Blueprint, precision: torch.dtype) -> Tensor:
    """Scale the regression targets in `table` by `model_spec`, in at least `precision`. Scalars become a column."""
    scaled = np.ascontiguousarray(table) if is_identity(model_spec.targets) else scale_values(table, model_spec.targets)
    values = to_torch(scaled)
    shape, is_complex = get_target_shape(model_spec)
    values = values.to(torch.promote_types(precision, torch.float32))
    return torch.view_as_complex(values.view(-1, *shape, 2)) if is_complex else values.view(-1, *shape)


def get_target_shape(model_spec: pb.Blueprint) -> tuple[tuple[int, ...], bool]:
    """Return the per-row target shape that the loss receives under `model_spec`, and whether targets are complex."""
    for form in model_spec.form.targets[:1]:
        is_complex = form.dtype.startswith("complex")
        if np.prod(form.shape) * (1 + is_complex) == model_spec.outputs:
            return tuple(form.shape) or (1,), is_complex
    return (model_spec.outputs,), False


def unscale_outputs(values: Tensor, model_spec: pb.Blueprint) -> Vector:
    """Convert the module outputs `values` to a table in the data's units, using the scaling in `model_spec`."""
    return unscale_values(convert_to_table(values).reshape(values.shape[0], -1), model_spec.targets)


def restore_target_form(table: Vector, model_spec: pb.Blueprint, preserve_dtype: bool = True) -> Vector:
    """Reshape `table` to the original target shape in `model_spec`.

    With `preserve_dtype`, float and complex dtypes are restored too; estimates of integer targets stay floats.
    """
    if not model_spec.form.targets:
        return table
    form, (shape, is_complex) = model_spec.form.targets[0], get_target_shape(model_spec)
    values = (
        _convert_to_complex(table.reshape(len(table), *shape, 2)) if is_complex else table.reshape(len(table), *shape)
    )
    values = values[:, 0] if not form.shape and shape == (1,) else values
    return values.astype(form.dtype) if preserve_dtype and np.dtype(form.dtype).kind in "fc" else values


def _convert_to_complex(pairs: Vector) -> Vector:
    values: Vector = pairs[..., 0] + 1j * pairs[..., 1]
    return values
