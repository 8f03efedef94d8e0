"""Conversion between tensors and NumPy arrays, and traversal of nested tuples, lists and dicts of tensors."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cellfed_core.protocol.layout import DTYPES, Vector

Nested: TypeAlias = Any
"""A tensor, or nested tuples, lists and dicts of tensors. Other leaves pass through unchanged."""

MAX_EVALUATION_ROWS, MAX_EVALUATION_VALUES = 1024, 1 << 22

# Received weights are read-only arrays, and torch never writes to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def to_numpy(tensor: Tensor) -> Vector:
    """Convert `tensor` to a NumPy array, with support for bfloat16."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().cpu().view(torch.int16).numpy().view(DTYPES["bfloat16"])
    return tensor.numpy(force=True)


def to_torch(array: Vector) -> Tensor:
    """Return a tensor that shares memory with `array`, even if `array` is read-only."""
    if array.dtype.type.__name__ == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def promote_to_float32(tensor: Tensor) -> Tensor:
    """Promote `tensor` to a dtype of at least float32 precision."""
    return tensor if tensor.dtype == torch.float32 else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def compute_evaluation_batch_size(rows: Tensor) -> int:
    """Return the evaluation batch size for `rows`. An integer counts as 512 values: it usually indexes an embedding."""
    values_per_row = rows.shape[1:].numel() * (1 if rows.is_floating_point() or rows.is_complex() else 512)
    return max(1, min(MAX_EVALUATION_ROWS, MAX_EVALUATION_VALUES // max(1, values_per_row)))


def map_nested(transform: Callable[[Any], Any], nested: Nested, leaf_type: type = Tensor) -> Nested:
    """Return a copy of `nested` with `transform` applied to every leaf of `leaf_type`."""
    if isinstance(nested, leaf_type):
        return transform(nested)
    if isinstance(nested, PackedSequence):
        return nested._replace(data=map_nested(transform, nested.data, leaf_type))
    if isinstance(nested, Mapping):
        return {key: map_nested(transform, value, leaf_type) for key, value in nested.items()}
    if isinstance(nested, tuple | list):
        items = [map_nested(transform, value, leaf_type) for value in nested]
        return type(nested)(*items) if hasattr(nested, "_fields") else type(nested)(items)
    return nested


def list_leaf_tensors(nested: Nested) -> list[Tensor]:
    """Return all tensors in `nested`, in traversal order."""
    tensors: list[Tensor] = []
    map_nested(tensors.append, nested)
    return tensors


def format_row_shapes(nested: Nested) -> str:
    """Format the per-row shapes of the tensors in `nested` for an error message."""
    return " and ".join(str(tuple(tensor.shape[1:])) for tensor in list_leaf_tensors(nested)[:8]) or "()"


def concatenate_batches(batches: Sequence[Nested]) -> Nested:
    """Concatenate `batches` of the same structure into NumPy arrays.

    Rows of different shapes become a list, and a leaf without a batch axis becomes None.
    """
    first_batch = batches[0]
    if isinstance(first_batch, Mapping):
        return {key: concatenate_batches([batch[key] for batch in batches]) for key in first_batch}
    if isinstance(first_batch, tuple | list):
        return tuple(concatenate_batches(items) for items in zip(*batches, strict=True))
    if not isinstance(first_batch, Tensor | np.ndarray) or not first_batch.ndim:
        return None
    arrays = [
        to_numpy(batch_values.float() if batch_values.dtype == torch.bfloat16 else batch_values)
        if isinstance(batch_values, Tensor)
        else batch_values
        for batch_values in batches
    ]
    if len({array.shape[1:] for array in arrays}) > 1:
        return [row for array in arrays for row in array]
    return np.concatenate(arrays)
