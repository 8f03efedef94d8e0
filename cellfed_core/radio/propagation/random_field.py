"""Gaussian random fields over the plane with the correlation exp(-d / d_corr) of 3GPP TR 38.901, 7.4.4 and 7.6.3.1.

One periodic field is synthesized on a grid. Each key and purpose reads it under a random rotation and offset, so a
value depends only on the position, and needs neither a history nor the other subnodes.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from cellfed_core.radio.geometry import Points
from cellfed_core.radio.keyed_random import Floats, Ints, Keys, draw_uniform

GRID_SIZE = 1024
STEPS_PER_CORRELATION_DISTANCE = 20
# Bilinear interpolation lowers the mean variance by about this fraction.
_INTERPOLATION_LOSS = 0.52 / STEPS_PER_CORRELATION_DISTANCE


class RandomFields:
    """Independent standard normal fields, one for each of `keys` and `correlation_distances_m`."""

    def __init__(self, keys: Keys, purpose: str, correlation_distances_m: Floats | float) -> None:
        rotations = np.exp(2j * np.pi * draw_uniform(keys, purpose, "rotation"))
        self._scales = rotations * STEPS_PER_CORRELATION_DISTANCE / correlation_distances_m
        self._offsets = GRID_SIZE * (draw_uniform(keys, purpose, "x") + 1j * draw_uniform(keys, purpose, "y"))

    def sample_normal(self, indices: Ints, points: Points) -> Floats:
        """Return the value of the fields with `indices` at `points`. The arguments are broadcast."""
        scales, offsets = self._scales[indices], self._offsets[indices]
        # Real arithmetic, since complex products round differently in NumPy's scalar and vector loops.
        x = points.real * scales.real - points.imag * scales.imag + offsets.real
        y = points.real * scales.imag + points.imag * scales.real + offsets.imag
        column, row, grid, stride = np.floor(x), np.floor(y), _synthesize_grid(), GRID_SIZE + 1
        corner = (row.astype(np.int64) & GRID_SIZE - 1) * stride + (column.astype(np.int64) & GRID_SIZE - 1)
        x, y = x - column, y - row
        lower = grid[corner] * (1 - x) + grid[corner + 1] * x
        upper = grid[corner + stride] * (1 - x) + grid[corner + stride + 1] * x
        return np.asarray(lower + (upper - lower) * y)

    def sample_uniform(self, indices: Ints, points: Points) -> Floats:
        """Return `sample_normal` mapped to (0, 1), by an approximation of the normal CDF within 0.0002."""
        values = self.sample_normal(indices, points)
        return np.asarray(0.5 + 0.5 * np.tanh(np.sqrt(2 / np.pi) * values * (1 + 0.044715 * values * values)))


@cache
def _synthesize_grid() -> NDArray[np.float32]:
    """Return the flattened grid, with its first row and column repeated at the end.

    Only the phases are random, so the correlation over one period is exact.
    """
    indices = np.arange(GRID_SIZE, dtype=np.float32)
    lags = np.minimum(indices, GRID_SIZE - indices) / STEPS_PER_CORRELATION_DISTANCE
    power = np.fft.rfft2(np.exp(-np.sqrt(lags[:, None] ** 2 + lags**2))).real.clip(0)
    power[0, 0] = 0
    noise = np.fft.rfft2(np.random.default_rng(38_901).random((GRID_SIZE, GRID_SIZE), np.float32) - 0.5)
    grid = np.fft.irfft2(np.sqrt(power) * noise / np.abs(noise))
    grid /= grid.std(dtype=np.float64) * np.sqrt(1 - _INTERPOLATION_LOSS)
    return np.pad(grid.astype(np.float32), (0, 1), mode="wrap").ravel()
