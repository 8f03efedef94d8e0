"""Detects rare values that are extreme enough to distort a column's scale."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MIN_INLIER_COUNT = 10
MAX_OUTLIER_FRACTION = 0.05
MAX_DISTINCT_OUTLIERS = 5
GAP_FACTOR, SENTINEL_GAP_FACTOR = 10, 2
EXTREME_GAP_FACTOR = 1000


def is_sentinel(value: float) -> bool:
    """Return whether `value` is a typical missing-value sentinel: all nines, or an integer type's limit."""
    magnitude = abs(value)
    is_integer_minimum = any(value == -(2.0**bits) for bits in (7, 15, 31, 63))
    is_integer_limit = is_integer_minimum or any(magnitude == 2.0**bits - 1 for bits in (7, 8, 15, 16, 31, 32, 63, 64))
    return is_integer_limit or magnitude > 1e30 or bool(re.fullmatch(r"9{2,}(\.9+)?", f"{magnitude:.12g}"))


def find_outlier_cells(values: NDArray[Any]) -> list[tuple[int, int]]:
    """Return the (row, column) of one outlier in each row that has any. The columns of `values` share a unit.

    Rows are ranked by their largest distance from the column medians. The top rows are outliers if their distance
    exceeds the next row's by GAP_FACTOR times that row's ratio to the 90th percentile. A long tail, as of linear powers
    or bursts, therefore passes. For sentinels such as 255 or -999, SENTINEL_GAP_FACTOR applies instead.
    """
    if len(values) <= MIN_INLIER_COUNT:
        return []
    sample = values[:: max(1, len(values) // 1000)]
    with warnings.catch_warnings(action="ignore"):  # NumPy warns about an all-NaN column.
        medians = (np.nanmedian if np.isnan(sample).any() else np.median)(sample, axis=0)
    deviations = np.nan_to_num(np.abs(values - medians), copy=False, nan=0.0)
    columns, distances = deviations.argmax(axis=1), deviations.max(axis=1).astype(float)
    order = np.argsort(-distances, kind="stable")[: np.count_nonzero(distances)]
    ranked = distances[order]
    counts = np.arange(1, min(len(ranked) - MIN_INLIER_COUNT, len(values) // 2) + 1)
    with np.errstate(over="ignore"):
        tails = ranked[counts] / ranked[counts + (len(ranked) - counts) // 10]
        excess = ranked[counts - 1] / ranked[counts] / tails
    for count in counts[excess >= SENTINEL_GAP_FACTOR][::-1]:
        rows = np.sort(order[:count])
        distinct = np.unique(values[rows, columns[rows]])
        is_rare = count <= max(1, MAX_OUTLIER_FRACTION * len(values)) and excess[count - 1] >= GAP_FACTOR
        is_anomalous = len(distinct) <= MAX_DISTINCT_OUTLIERS or excess[count - 1] >= GAP_FACTOR * EXTREME_GAP_FACTOR
        has_few_values = len(distinct) <= MAX_DISTINCT_OUTLIERS
        if (is_rare and is_anomalous) or (has_few_values and all(map(is_sentinel, distinct.tolist()))):
            return list(zip(rows.tolist(), columns[rows].tolist(), strict=True))
    return []


def find_first_outlier(
    values: NDArray[Any], units: Sequence[int], subnode_ids: NDArray[Any], labels: NDArray[Any] | None
) -> tuple[int, int] | None:
    """Return the first outlier's (row, column) in `values`, checking columns with equal `units` together.

    Values that are the majority within their `subnode_ids` or `labels` group are not outliers.
    """
    columns_by_unit = defaultdict(list)
    for column in range(values.shape[1]):
        columns_by_unit[units[column] if units else column].append(column)
    for columns in columns_by_unit.values():
        cells = find_outlier_cells(values if len(columns_by_unit) == 1 else values[:, columns])
        rows = np.array([row for row, _ in cells], int)
        majority_mask = _is_majority_in_group(rows, subnode_ids)
        if labels is not None and len(rows) > 1:
            majority_mask |= _is_majority_in_group(rows, labels)
        for (row, column), is_majority in zip(cells, majority_mask, strict=True):
            if not is_majority or (
                is_sentinel(float(values[row, columns[column]])) and len(rows) < MAX_OUTLIER_FRACTION * len(values)
            ):
                return row, columns[column]
    return None


def _is_majority_in_group(rows: NDArray[Any], keys: NDArray[Any]) -> NDArray[np.bool_]:
    """Return, for each index in `rows`, whether `rows` covers most entries of `keys` with the same key."""
    if not len(rows):
        return np.zeros(0, bool)
    codes = np.unique(keys, return_inverse=True)[1]
    totals = np.bincount(codes)
    return np.asarray((2 * np.bincount(codes[rows], minlength=len(totals)) > totals)[codes[rows]])
