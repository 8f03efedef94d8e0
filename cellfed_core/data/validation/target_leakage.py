"""Finds a feature that is a target in another unit, such as a received power beside a path loss."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.data.validation.outliers import is_sentinel

MIN_ROWS, MAX_SAMPLED_ROWS = 10, 5000
# Residuals above this fraction of the standard deviation leave too few quantization levels for the check.
MAX_RESIDUAL_FRACTION = 0.05
# A file may store only six significant digits, and the fitted line has a small estimation error.
RELATIVE_ROUNDING, FIT_TOLERANCE_FACTOR = 5e-6, 1.25


def is_affine_in_target(feature: NDArray[Any], target: NDArray[Any], subnodes: NDArray[Any]) -> bool:
    """Return whether `feature` = a * `target` + b up to rounding. b may vary with `subnodes`, like transmit power."""
    sample = slice(None, None, 1 + len(target) // MAX_SAMPLED_ROWS)
    feature, target = feature[sample].astype(float), target[sample].astype(float)
    is_valid = _is_measured(feature) & _is_measured(target)
    feature, target = feature[is_valid], target[is_valid]
    _, groups, sizes = np.unique(subnodes[sample][is_valid], return_inverse=True, return_counts=True)
    if len(target) - len(sizes) < MIN_ROWS:
        return False
    y, x = (values - (np.bincount(groups, values) / sizes)[groups] for values in (feature, target))
    if min(len(np.unique(feature)), len(np.unique(target))) <= len(sizes) + 1 or not x.any():
        return False
    slope = (x @ y) / (x @ x)
    residuals = y - slope * x
    if residuals.std() >= MAX_RESIDUAL_FRACTION * y.std():
        return False
    rounding_error = _estimate_rounding_error(feature) + abs(slope) * _estimate_rounding_error(target)
    return bool(np.abs(residuals).max() <= FIT_TOLERANCE_FACTOR * rounding_error)


def _is_measured(values: NDArray[Any]) -> NDArray[np.bool_]:
    finite = np.isfinite(values)
    extremes = (values[finite].min(), values[finite].max()) if finite.any() else ()
    return np.asarray(finite & ~np.isin(values, [extreme for extreme in extremes if is_sentinel(extreme)]))


def _estimate_rounding_error(values: NDArray[Any]) -> float:
    """Return the maximum rounding error of `values`, given their number of decimal digits."""
    steps = (10.0**-digits for digits in range(10) if np.allclose(values, values.round(digits), rtol=2e-7, atol=0))
    return float(max(next(steps, 0.0) / 2, min(RELATIVE_ROUNDING * np.abs(values).max(), values.std() / 1000)))
