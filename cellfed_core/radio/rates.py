"""Unit conversions, noise, and the statistics of repeated attempts."""

import numpy as np

from cellfed_core.radio.keyed_random import Floats

THERMAL_NOISE_DBM_PER_HZ = -174.0


def convert_to_watts(power_dbm: float) -> float:
    """Convert `power_dbm` to watts."""
    return float(10 ** ((power_dbm - 30) / 10))


def convert_to_decibels(ratio: Floats) -> Floats:
    """Convert the power `ratio` to dB."""
    return 10 * np.log10(ratio)


def compute_noise_w(bandwidth_hz: float, figure_db: float) -> float:
    """Return the thermal noise power in watts over `bandwidth_hz`, with noise figure `figure_db`."""
    return bandwidth_hz * convert_to_watts(THERMAL_NOISE_DBM_PER_HZ + figure_db)


def compute_failed_attempts(error_rate: Floats, uniform_draws: Floats) -> Floats:
    """Convert `uniform_draws` to the failure count before the first success: P(k or more) = `error_rate`^k."""
    with np.errstate(divide="ignore"):
        return np.floor(np.abs(np.log(uniform_draws) / np.log(error_rate)))


def compute_arrival_probability(error_rate: Floats, retransmissions: int) -> Floats:
    """Return the probability that an attempt succeeds: 1 - `error_rate`^(`retransmissions` + 1)."""
    return 1 - error_rate ** (retransmissions + 1)


def compute_expected_attempts(error_rate: Floats, retransmissions: int) -> Floats:
    """Return the expected attempt count 1 + q + ... + q^n, for q = `error_rate` and n = `retransmissions`."""
    with np.errstate(invalid="ignore"):
        arrival_probability = compute_arrival_probability(error_rate, retransmissions)
        return np.where(error_rate < 1, arrival_probability / (1 - error_rate), retransmissions + 1)
