"""Validates numbers, fills missing features and stacks columns."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data, Missing
from cellfed_core.data.readers.table import Table, normalize_name
from cellfed_core.errors import CellfedError
from cellfed_core.models.tasks import MULTILABEL_RANGE_ERROR

Columns = Mapping[str, NDArray[Any]]
Entry = TypeVar("Entry")
MISSING_TARGET_MESSAGE = "the target is missing; data.missing.skip_targets = true excludes such rows"


class FileOrigin(NamedTuple):
    """A table's path and row locator, which stay valid after the table is closed."""

    path: object
    locate_row: Callable[[int], str]


Origin = Table | FileOrigin
"""The path and row locator that an error message uses."""


class NotNumbersError(CellfedError):
    """A column expected to be numeric has other values. `numeric_fraction` of its values are numbers."""

    def __init__(self, message: str, column: str = "", numeric_fraction: float = 0.0) -> None:
        super().__init__(message)
        self.column, self.numeric_fraction = column, numeric_fraction


def build_cell_error(origin: Origin, row: int, name: str, problem: str) -> CellfedError:
    """Return an error that reports `problem` at index `row` of column `name` in `origin`."""
    return CellfedError(f"{origin.path}, {origin.locate_row(row)}, column {name!r}: {problem}")


def validate_features(columns: Columns, settings: Data, origin: Origin) -> NDArray[Any]:
    """Fill missing values in `columns`, require finite values, and stack them into one feature array.

    A single multidimensional array keeps its shape. The result is float32 if that is lossless.
    """
    filled = {}
    if settings.missing:
        remedy = "add the column to data.missing.fill"
    else:
        remedy = "data.missing = { fill = ... } sets a replacement"
    for name, values in columns.items():
        if settings.missing and values.dtype != bool:
            values = fill_missing_values(name, values, settings.missing)
        # For time-ordered rows, missing values are forward-filled later.
        _require_finite(values, name, origin, None if settings.is_ordered else f"the value is missing; {remedy}")
        with np.errstate(over="ignore"):
            float32_values = values.astype(np.float32)
        is_exact = np.array_equal(float32_values, values, equal_nan=settings.is_ordered)
        filled[name] = float32_values if is_exact else values.astype(np.float64, copy=False)
    first_column = next(iter(filled.values()))
    return first_column if len(filled) == 1 and first_column.ndim > 1 else _stack_columns(filled)


def fill_missing_values(name: str, values: NDArray[Any], missing: Missing) -> NDArray[Any]:
    """Replace NaN and marker entries in the `values` of column `name` with the fill value from `missing`."""
    if isinstance(missing.fill, dict) and values.ndim > 1:
        raise CellfedError(f"{name!r} is an array without column names, so data.missing.fill must be one number")
    is_missing = np.isnan(values) | _matches_marker(name, values, missing)
    if not is_missing.any():
        return values
    fill = get_fill_value(name, missing)
    # A global marker is an ordinary value in the columns that a per-column `fill` table omits.
    if fill is None and isinstance(missing.fill, dict) and not isinstance(missing.marker, dict):
        return values
    return np.where(is_missing, np.float64(np.nan if fill is None else fill), values)


def validate_targets(
    columns: Columns, origin: Origin, settings: Data | None = None, missing_message: str = MISSING_TARGET_MESSAGE
) -> NDArray[np.float64]:
    """Validate the target `columns`, and stack them as float64 of shape (rows, columns).

    A missing target is NaN if `settings` skips its row, and otherwise an error with `missing_message`. Only per-column
    markers apply to targets.
    """
    validated = {}
    for name, values in columns.items():
        if settings and settings.missing and isinstance(settings.missing.marker, dict):
            values = np.where(_matches_marker(name, values, settings.missing), np.nan, values)
        _require_finite(values, name, origin, None if settings and settings.skips_missing_targets else missing_message)
        if settings and settings.task == "multilabel" and len(negative := np.argwhere(values < 0)):
            raise build_cell_error(
                origin, int(negative[0, 0]), name, f"{MULTILABEL_RANGE_ERROR}, not {values[*negative[0]]:g}"
            )
        validated[name] = values
    return _stack_columns(validated).astype(np.float64, copy=False)


def get_fill_value(name: str, missing: Missing | None) -> float | None:
    """Return the fill value that `missing` defines for column `name`, or None."""
    if missing is None:
        return None
    return _find_column_entry(name, missing.fill) if isinstance(missing.fill, dict) else missing.fill


def _find_column_entry(name: str, table: Mapping[str, Entry]) -> Entry | None:
    """Return the entry of `table` for column `name`, or else that of the first matching pattern."""
    if name in table:
        return table[name]
    column, by_key = normalize_name(name), {normalize_name(key): value for key, value in table.items()}
    return by_key.get(column, next((value for key, value in by_key.items() if fnmatchcase(column, key)), None))


def _matches_marker(name: str, values: NDArray[Any], missing: Missing) -> NDArray[np.bool_]:
    marker = _find_column_entry(name, missing.marker) if isinstance(missing.marker, dict) else missing.marker
    marked = np.zeros(values.shape, bool)
    for marker_value in marker if isinstance(marker, list) else [marker]:
        with suppress(ValueError):  # The reader has already handled non-numeric markers.
            marked |= values == (np.nan if marker_value is None else float(marker_value))
    return marked


def _require_finite(values: NDArray[Any], name: str, origin: Origin, missing_message: str | None) -> None:
    """Raise CellfedError for non-finite `values`. NaN is allowed if `missing_message` is None."""
    if not values.size:
        raise CellfedError(f"{origin.path} has no rows")
    if not (finite := np.isfinite(values) if missing_message else ~np.isinf(values)).all():
        first_invalid = np.unravel_index(finite.argmin(), values.shape)
        if missing_message and np.isnan(values[first_invalid]):
            problem = missing_message
        else:
            problem = f"{values[first_invalid]} is not a finite number"
        raise build_cell_error(origin, int(first_invalid[0]), name, problem)


def _stack_columns(columns: Columns) -> NDArray[Any]:
    # Copying each column into a contiguous row and transposing once is much faster than strided writes.
    return np.ascontiguousarray(np.concatenate([values.reshape(len(values), -1).T for values in columns.values()]).T)
