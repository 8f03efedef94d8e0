"""Converts caller-provided rows (lists, data frames, tensors) to NumPy arrays and torch tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.features import (
    CATEGORY_SEPARATOR,
    find_column_indices,
    get_absent_column_value,
    get_source_column,
    is_category,
    is_optional_column,
)
from cellfed_core.data.readers.npz_table import to_text_array
from cellfed_core.errors import CellfedError


def to_numpy_array(values: Any, source_name: str) -> NDArray[Any]:
    """Convert `values` to a NumPy array. `source_name` names the input in error messages."""
    if hasattr(values, "detach"):  # `values` is a torch tensor, on any device
        values = values.detach().cpu()
        values = (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy(force=True)
    try:
        array = np.asarray(values)
    except ValueError:
        raise CellfedError(f"{source_name} has rows of different shapes, which need a `collate` function") from None
    # A data frame with both boolean and numeric columns has no common type.
    return np.array(array.tolist()) if array.dtype == object and get_column_names(values) else array


def get_column_names(values: Any) -> tuple[str, ...]:
    """Return the column names of the data frame `values`, or an empty tuple for any other type."""
    names = tuple(map(str, getattr(values, "columns", ())))
    if len(set(names)) < len(names):
        raise CellfedError(f"a data frame has two columns named {max(names, key=names.count)!r}")
    return names


def order_feature_columns(features: Any, names: Sequence[str], settings: Data) -> Any:
    """Stack the columns of the data frame `features` in the order of `names`. Return other inputs unchanged."""
    if not names or not (frame_columns := get_column_names(features)):
        return features
    columns = []
    column_indices = find_column_indices(list(map(get_source_column, names)), frame_columns)
    for name, column_index in zip(names, column_indices, strict=True):
        if column_index < 0 and (is_category(name) or not is_optional_column(name, settings)):
            raise CellfedError(f"the data frame has no column {get_source_column(name)!r}")
        if column_index < 0:
            columns.append(np.full(len(features), get_absent_column_value(name, settings)))
            continue
        values = to_numpy_array(features[features.columns[column_index]], "the input")
        columns.append(
            to_text_array(values, name) == name.partition(CATEGORY_SEPARATOR)[2] if is_category(name) else values
        )
    return np.stack(columns, axis=1)


def to_tensors(features: Any) -> Any:
    """Convert `features`, an array or a tuple or dict of arrays, to tensors with the same nesting."""
    from cellfed_core.models.tensors import to_torch

    if isinstance(features, Mapping):
        return {key: to_tensors(value) for key, value in features.items()}
    if isinstance(features, tuple):
        if hasattr(features, "batch_sizes"):  # `features` is a PackedSequence
            return features
        return tuple(map(to_tensors, features))
    array = to_numpy_array(features, "the input")
    if array.dtype.kind not in "biufc":
        raise CellfedError(f"the features must be numbers, not {array.dtype}")
    return to_torch(np.ascontiguousarray(array))
