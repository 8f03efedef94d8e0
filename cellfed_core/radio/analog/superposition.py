"""The channel of an analog sum: all subnodes transmit simultaneously, and their signals add.

Each value is one symbol on a random subchannel, which is the same for all subnodes and is redrawn in each repetition.
The scheme's coefficients and the channel multiply subnode k's value x_k by a factor f_k. For uncorrelated updates, the
mean squared error of a value over r repetitions is

    sum_k mean(x_k^2) ((mean(f_k) - 1)^2 + var(f_k) / r) + N mean(|receive|^2) / (2 r)

Timing errors and limits on peak power are left out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cellfed_core.common.vector_math import compute_distance, get_block_slices
from cellfed_core.protocol.layout import Vector
from cellfed_core.radio.analog.base import AnalogChannel, AnalogScheme, Transceiver, attribute_errors_to
from cellfed_core.radio.fading import ComplexGains, Fading
from cellfed_core.radio.keyed_random import Floats, Keys

MAX_REPETITIONS = 64
MIN_SUBCHANNELS, MAX_SUBCHANNELS = 64, 4096
# A sum with many senders or antennas has fewer subchannels, so that it samples about this many gains.
MAX_SAMPLED_GAINS = 2**17
ROUNDING_TOLERANCE = 1e-9
MIN_MARGIN_DB = -999.0


def sample_subchannels(
    fading: Fading, keys: Keys, antenna_count: int, draw_index: int, elapsed_s: float
) -> ComplexGains:
    """Return the `fading` of `keys` by subnode, subchannel and antenna. A subchannel is a block of the fading model."""
    count = min(max(MAX_SAMPLED_GAINS // (len(keys) * antenna_count), MIN_SUBCHANNELS), MAX_SUBCHANNELS)
    blocks = np.arange(count)[None, :]
    directions = (f"analog {antenna}" for antenna in range(antenna_count))
    return np.stack(
        [fading.compute_complex_gains(keys, direction, draw_index, elapsed_s, blocks) for direction in directions], 2
    )


class ReceivedSum(NamedTuple):
    """The received analog sum with its error statistics."""

    sum: Vector
    power: float
    """The mean square of the exact sum's values."""
    error: float
    """The mean squared error of a value."""


@dataclass(frozen=True)
class Superposition:
    """One analog sum of `updates` under `scheme`. `AnalogChannel` describes the channel's fields."""

    scheme: AnalogScheme
    updates: Sequence[Vector]
    weights: Floats
    """Subnode k transmits its update multiplied by its weight."""
    fading: ComplexGains
    mean_gains: Floats
    limit_w: Floats
    noise_w: float
    """Includes the interference, which is emulated as Gaussian noise."""
    estimate_error: float = 0.0
    max_norm: float | None = None
    """If set, the scheme is given this L2 norm for every update, and must keep to its `max_gain`."""

    @cached_property
    def mean_squares(self) -> Floats:
        norms = self.weights * np.array([self.max_norm or compute_distance(update) for update in self.updates])
        return np.asarray(norms**2 / max(len(self.updates[0]), 1))

    @property
    def limiting_index(self) -> int:
        """The index of the subnode with the weakest link, relative to its update."""
        return int(np.argmax(self.mean_squares / (self.limit_w * self.mean_gains)))

    @property
    def power_w(self) -> Floats:
        """Each subnode's mean transmit power."""
        return self._compute_power_w(self._transceiver)

    @property
    def truncated_fraction(self) -> float:
        """The fraction of pairs of subnode and subchannel without a transmission."""
        return float(np.mean(self._transceiver.transmit == 0))

    @cached_property
    def noise_error(self) -> float:
        """The receiver noise's contribution to the mean squared error of one transmission."""
        return self.noise_w / 2 * float(self._receive_powers.mean())

    @cached_property
    def signal_power(self) -> float:
        """The power of the received sum of uncorrelated updates."""
        return float((self.mean_squares * self._factors.mean(axis=1) ** 2).sum())

    def compute_expected_error(self, repetitions: int) -> float:
        """Return the mean squared error of a value after `repetitions` transmissions, for uncorrelated updates."""
        variances = self._factors.var(axis=1) + self._estimate_variances.mean(axis=1)
        relative_errors = (self._factors.mean(axis=1) - 1) ** 2 + variances / repetitions
        return float((self.mean_squares * relative_errors).sum()) + self.noise_error / repetitions

    def compute_margin_db(self, error: float) -> float:
        """Return the ratio in dB of `signal_power` to the mean squared `error`."""
        if not (error and self.mean_squares.any()):
            return math.inf
        return 10 * (math.log10(self.signal_power) - math.log10(error)) if self.signal_power else MIN_MARGIN_DB

    def compute_repetitions(self, snr_db: float) -> int:
        """Return the minimum repetition count that puts the noise `snr_db` below `signal_power`."""
        max_error = self.signal_power / 10 ** (snr_db / 10)
        return max(math.ceil(min(self.noise_error / max_error, MAX_REPETITIONS)), 1) if max_error else 1

    def simulate_reception(self, rng: np.random.Generator, repetitions: int = 1) -> ReceivedSum:
        """Return the sum received over `repetitions` transmissions, with subchannels and noise drawn from `rng`."""
        total, sum_of_squares, squared_error = np.empty_like(self.updates[0]), 0.0, 0.0
        for block in get_block_slices(len(total)):
            size = len(total[block])
            subchannels = rng.integers(self.fading.shape[1], size=(repetitions, size))
            exact, received = np.zeros(size), np.zeros(size)
            variances = self.noise_w / 2 * self._receive_powers[subchannels].mean(axis=0)
            for index, update in enumerate(self.updates):
                values = self.weights[index] * update[block].astype(np.float64)
                exact += values
                received += values * self._factors[index][subchannels].mean(axis=0)
                if self.estimate_error:
                    variances += values**2 * self._estimate_variances[index][subchannels].mean(axis=0)
            received += np.sqrt(variances / repetitions) * rng.standard_normal(size)
            total[block] = received
            sum_of_squares += compute_distance(exact) ** 2
            squared_error += compute_distance(received, exact) ** 2
        count = max(len(total), 1)
        return ReceivedSum(total, sum_of_squares / count, squared_error / count)

    @cached_property
    def _transceiver(self) -> Transceiver:
        channel = AnalogChannel(self.fading, self.mean_gains, self.mean_squares, self.limit_w, self.noise_w)
        with attribute_errors_to(self.scheme):
            transceiver = Transceiver(*(np.asarray(array, complex) for array in self.scheme.design(channel)))
            shapes, expected_shapes = (
                [array.shape for array in transceiver],
                [self.fading.shape[:2], self.fading.shape[1:]],
            )
            if shapes != expected_shapes:
                raise ValueError(f"design returned the shapes {shapes} instead of {expected_shapes}")
            if not all(np.isfinite(array).all() for array in transceiver):
                raise ValueError("design returned a coefficient that is not a finite number")
            if (power_ratio := (self._compute_power_w(transceiver) / self.limit_w).max()) > 1 + ROUNDING_TOLERANCE:
                raise ValueError(f"a subnode's mean power is {power_ratio:.4g} times its channel.limit_w")
        return transceiver

    @cached_property
    def _factors(self) -> Floats:
        """The factor on a value by subnode and subchannel, if the channel estimate is exact."""
        transmit, receive = self._transceiver
        factors = np.sqrt(self.mean_gains)[:, None] * (np.einsum("ksa,sa->ks", self.fading, receive) * transmit).real
        with attribute_errors_to(self.scheme):
            if self.max_norm and np.abs(factors).max() > (self.scheme.max_gain or 0) * (1 + ROUNDING_TOLERANCE):
                raise ValueError(f"a value's factor is {np.abs(factors).max():.4g}, above max_gain")
        return np.asarray(factors)

    @cached_property
    def _receive_powers(self) -> Floats:
        return np.asarray((np.abs(self._transceiver.receive) ** 2).sum(axis=1))

    @cached_property
    def _estimate_variances(self) -> Floats:
        """The variance of `_factors`, where the channel is its estimate plus a Gaussian error."""
        error_gains = self.mean_gains[:, None] * self.estimate_error / (2 - 2 * self.estimate_error)
        return np.asarray(error_gains * np.abs(self._transceiver.transmit) ** 2 * self._receive_powers)

    def _compute_power_w(self, transceiver: Transceiver) -> Floats:
        return np.asarray(self.mean_squares * np.mean(np.abs(transceiver.transmit) ** 2, axis=1))
