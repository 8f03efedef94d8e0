"""Detects columns whose spreads suggest different units."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_SPREAD_RATIO = 10
MIN_NON_MEDIAN_ROWS = 10


def find_scale_mismatch(columns: Mapping[str, NDArray[Any]]) -> tuple[str, str] | None:
    """Return two `columns` whose spreads differ by more than MAX_SPREAD_RATIO, widest first, or None.

    The narrow column's spread counts only rows that differ from its median, so a rarely detected access point has the
    spread of its readings. The narrowest 10% of columns, such as image borders, are ignored.
    """
    deviations, rms_offsets = {}, {}
    for name, column in columns.items():
        if len(values := column[np.isfinite(column)].astype(float)):
            deviations[name] = values.std()
            offsets = values[values != (median := np.median(values))] - median
            if len(offsets) >= min(MIN_NON_MEDIAN_ROWS, len(values) / 4):
                rms_offsets[name] = np.sqrt(np.mean(offsets**2))
    if not rms_offsets:
        return None
    wide_column = max(deviations, key=deviations.__getitem__)
    narrow_column = sorted(rms_offsets, key=rms_offsets.__getitem__)[len(rms_offsets) // 10]
    if deviations[wide_column] > MAX_SPREAD_RATIO * rms_offsets[narrow_column]:
        return wide_column, narrow_column
    return None
