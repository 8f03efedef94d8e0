"""The power control that minimizes the mean squared error of each subchannel's sum, for uncorrelated updates.

With the receiver's scale a and subnode k's amplitude b_k <= sqrt(P_k / m_k), where m_k is its mean square, the error is

    sum_k m_k (a |h_k| b_k - 1)^2 + a^2 N / 2

Each subnode inverts its channel if it can, and otherwise sends at full power. The error is then convex in a. If the i
weakest subnodes send at full power, it is stationary at a_i = sum sqrt(m_k P_k) |h_k| / (sum P_k |h_k|^2 + N / 2) over
those subnodes, and the optimum is the largest a_i. The sum is biased: a weak subnode's share shrinks.
"""

import numpy as np

from cellfed_core.radio.analog.base import AnalogChannel, AnalogScheme, Transceiver, analog_schemes
from cellfed_core.radio.fading import ComplexGains
from cellfed_core.radio.keyed_random import Floats


@analog_schemes.named("min_mse")
class MinMse(AnalogScheme):
    """Minimizes the mean squared error, with the power limit on each subchannel."""

    @property
    def max_gain(self) -> float:
        return 1.0

    def design(self, channel: AnalogChannel) -> Transceiver:
        combiners = self.choose_combiners(channel)
        gains = combine_antennas(channel, combiners)
        scales, factors, _ = optimize_scales(channel, gains)
        inverse_gains = np.divide(1, scales * gains, out=np.zeros_like(gains), where=factors > 0)
        return Transceiver(np.asarray(factors * inverse_gains, complex), scales[:, None] * combiners)

    def choose_combiners(self, channel: AnalogChannel) -> ComplexGains:
        """Return the antenna weights of each subchannel, with norm 1. These select the first antenna."""
        combiners = np.zeros(channel.fading.shape[1:], complex)
        combiners[:, 0] = 1
        return combiners


def combine_antennas(channel: AnalogChannel, combiners: ComplexGains) -> ComplexGains:
    """Return the gains of `channel` after `combiners`, by subnode and subchannel."""
    return np.asarray(np.einsum("ksa,sa->ks", channel.gains, combiners))


def optimize_scales(channel: AnalogChannel, gains: ComplexGains) -> tuple[Floats, Floats, Floats]:
    """Return each subchannel's optimal a over `gains`, the factors a |h_k| b_k, and each subchannel's error."""
    deviations, amplitudes = np.sqrt(channel.mean_squares)[:, None], np.abs(gains) * np.sqrt(channel.limit_w)[:, None]
    strengths = np.divide(amplitudes, deviations, out=np.full(gains.shape, np.inf), where=deviations > 0)
    order = np.argsort(strengths, axis=0, kind="stable")
    numerators = np.take_along_axis(deviations * amplitudes, order, axis=0).cumsum(axis=0)
    denominators = np.take_along_axis(amplitudes**2, order, axis=0).cumsum(axis=0) + channel.noise_w / 2
    scales = (numerators / denominators).max(axis=0)
    factors = np.minimum(scales * np.where(deviations > 0, strengths, 0), 1)
    return scales, factors, ((deviations * (1 - factors)) ** 2).sum(axis=0) + scales**2 * channel.noise_w / 2
