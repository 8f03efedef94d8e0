"""The throughput of interfering links, and WMMSE power allocation.

`gains[..., k, j]` is the power that user k receives from beam j at full power, over the noise.
A power is a fraction of the full power.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

WMMSE_ITERATIONS = 500


def get_direct_gains(gains: Floats) -> Floats:
    """Return the diagonal of `gains`: each user's gain from the beam that serves it."""
    return np.diagonal(gains, axis1=-2, axis2=-1)


def compute_received_power(gains: Floats, powers: Floats) -> Floats:
    """Return each user's total received power over noise, for `gains` and the beam `powers`."""
    total: Floats = np.einsum("...kj,...j->...k", gains, powers)
    return total


def compute_throughput_bps_per_hz(gains: Floats, powers: Floats) -> Floats:
    """Return sum_k log2(1 + g_kk p_k / (1 + sum_{j != k} g_kj p_j)), with g = `gains` and p = `powers`."""
    signal = get_direct_gains(gains) * powers
    total: Floats = np.log2(1 + signal / (1 + compute_received_power(gains, powers) - signal)).sum(axis=-1)
    return total


def compute_wmmse_powers(gains: Floats, iterations: int = WMMSE_ITERATIONS) -> Floats:
    """Return the powers after `iterations` steps of weighted MMSE on `gains`, starting from full power.

    The throughput never decreases, and converges to a local optimum.
    """
    direct_amplitudes, transposed_gains = np.sqrt(get_direct_gains(gains)), gains.swapaxes(-1, -2)
    amplitudes = np.ones_like(direct_amplitudes)
    for _ in range(iterations):
        receivers = direct_amplitudes * amplitudes / (1 + compute_received_power(gains, amplitudes**2))
        weights = 1 / (1 - receivers * direct_amplitudes * amplitudes)
        weighted_power = compute_received_power(transposed_gains, weights * receivers**2)
        amplitudes = np.minimum(weights * receivers * direct_amplitudes / weighted_power, 1)
    return amplitudes**2
