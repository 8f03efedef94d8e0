"""Sparsification with a random projection over the air, in a quarter of the airtime.

Each subnode keeps its largest changes and carries the rest over to its next round. All project their sparse updates
with one random matrix, the channel sums the projections, and the site recovers the sum by approximate message passing.
"""

import numpy as np
from scipy.fft import dct, idct

import cellfed

KEPT_FRACTION, SYMBOL_FRACTION = 0.02, 0.25
DECODER_STEPS, THRESHOLD_DEVIATIONS = 30, 1.3


@cellfed.method
class Sparsified(cellfed.Method):
    def train(self, local, received):
        start = received["model"]
        update = local.fit(start) - start
        if "residual" in local.state:
            update = update + local.state["residual"]
        magnitudes = np.concatenate([np.abs(tensor).ravel() for tensor in update.values()])
        threshold = np.quantile(magnitudes, 1 - KEPT_FRACTION)
        sparse = start.like({name: tensor * (np.abs(tensor) >= threshold) for name, tensor in update.items()})
        local.state["residual"] = update - sparse
        return {"model": start + sparse}


class RandomProjection:
    """Random rows of a cosine transform with random signs. Its columns have a norm of about 1."""

    def __init__(self, value_count, rng):
        self.signs = rng.choice([-1.0, 1.0], value_count)
        self.rows = rng.permutation(value_count)[: max(int(SYMBOL_FRACTION * value_count), 1)]
        self.scale = np.sqrt(value_count / len(self.rows))

    def apply(self, values):
        return self.scale * dct(self.signs * values, norm="ortho")[self.rows]

    def apply_transpose(self, symbols):
        spectrum = np.zeros(len(self.signs))
        spectrum[self.rows] = symbols
        return self.scale * self.signs * idct(spectrum, norm="ortho")


@cellfed.analog_scheme
class Projection(cellfed.analog_scheme["min_mse"]):
    def encode(self, values, rng):
        return RandomProjection(len(values), rng).apply(values)

    def decode(self, symbols, value_count, rng):
        projection, estimate, residual = RandomProjection(value_count, rng), np.zeros(value_count), symbols
        for _ in range(DECODER_STEPS):
            noisy_estimate = estimate + projection.apply_transpose(residual)
            threshold = THRESHOLD_DEVIATIONS * np.sqrt(np.mean(residual**2))
            estimate = np.sign(noisy_estimate) * np.maximum(np.abs(noisy_estimate) - threshold, 0)
            residual = symbols - projection.apply(estimate) + np.count_nonzero(estimate) / len(symbols) * residual
        return estimate
