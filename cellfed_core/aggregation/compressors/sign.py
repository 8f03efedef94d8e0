"""One bit per value, aggregated by majority vote.

Bernstein et al., "signSGD: Compressed Optimisation for Non-Convex Problems", ICML 2018.
"""

import numpy as np

from cellfed_core.aggregation.compressors.compressor import Compressor, compressors
from cellfed_core.protocol.layout import Vector


@compressors
class Sign(Compressor):
    """The mean magnitude as a float32, which replaces the paper's step size, then a sign bit for each value."""

    kind, bit_width, error_feedback, majority_vote = "quantizer", 1, False, True

    def encode(self, values: Vector, rng: np.random.Generator) -> bytes:
        # A zero gets a random sign, since a fixed one would move every weight without a gradient in one direction.
        is_positive = np.where(values == 0, rng.integers(2, size=len(values), dtype=bool), values > 0)
        return np.float32(np.abs(values).mean()).tobytes() + np.packbits(is_positive, bitorder="little").tobytes()

    def decode(self, data: bytes, count: int) -> Vector:
        scale = np.frombuffer(data, np.float32, 1)
        is_positive = np.unpackbits(np.frombuffer(data, np.uint8, offset=4), bitorder="little")[:count]
        return np.where(is_positive, scale, -scale)


def compute_majority_vote(sign_sum: Vector, scale: float) -> Vector:
    """Return `scale` times the sign of `sign_sum`, the exact or noisy sum of the signs. A tie gives 0."""
    return np.sign(sign_sum) * scale
