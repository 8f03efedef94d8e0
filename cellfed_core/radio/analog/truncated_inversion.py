"""Truncated channel inversion.

Subnode k, with mean gain g_k and power limit P_k, sends x_k sqrt(rho / g_k) / h on the subchannels whose fading |h|^2
is at least the cut-off c, and nothing elsewhere. The amplitude is the highest that every subnode's power limit allows:

    rho = min_k P_k g_k / (mean(x_k^2) mean(1 / |h|^2 where it sends, else 0))

The receiver divides by p sqrt(rho), where p is the probability of |h|^2 >= c, which gives an unbiased sum.

Zhu, Wang and Huang, "Broadband Analog Aggregation for Low-Latency Federated Edge Learning", arXiv 1812.11494.
"""

from functools import cached_property

import numpy as np

from cellfed_core.radio.analog.base import AnalogChannel, AnalogScheme, Transceiver, analog_schemes
from cellfed_core.radio.analog.superposition import MAX_SUBCHANNELS
from cellfed_core.radio.fading import Fading

# The number of links from which p is estimated, for a fading model without a closed form.
SAMPLED_LINK_COUNT = 2**16


@analog_schemes.named("truncated_inversion")
class TruncatedInversion(AnalogScheme):
    """Inverts the fading where its power gain is at least `uplink.cutoff`."""

    @property
    def max_gain(self) -> float:
        return 1 / self._transmit_probability

    def design(self, channel: AnalogChannel) -> Transceiver:
        fading = channel.fading[:, :, 0]
        inverse = (np.abs(fading) ** 2 >= self._cutoff) / fading / np.sqrt(channel.mean_gains)[:, None]
        load = float((channel.mean_squares * np.mean(np.abs(inverse) ** 2, axis=1) / channel.limit_w).max())
        amplitude = load**-0.5 if load else 0.0
        return Transceiver(amplitude * inverse, np.full((fading.shape[1], 1), self.max_gain * load**0.5, complex))

    @property
    def _cutoff(self) -> float:
        return self.scenario.uplink.cutoff if self.scenario.radio and self.scenario.radio.fading else 0.0

    @cached_property
    def _transmit_probability(self) -> float:
        from scipy.special import gammaincc

        radio = self.scenario.radio
        assert radio
        if radio.fading_model == "rayleigh":  # The mean power of the branches has a gamma distribution.
            return max(float(gammaincc(radio.fading_branches, radio.fading_branches * self._cutoff)), 1e-100)
        keys = np.random.default_rng(0).integers(2**64, size=SAMPLED_LINK_COUNT, dtype=np.uint64)
        blocks = np.arange(SAMPLED_LINK_COUNT)[:, None] % MAX_SUBCHANNELS
        power_gains = Fading(radio, mobility=None).compute_power_gains(keys, "analog", 1, 0.0, blocks)
        return max(int(np.count_nonzero(power_gains >= self._cutoff)), 1) / SAMPLED_LINK_COUNT
