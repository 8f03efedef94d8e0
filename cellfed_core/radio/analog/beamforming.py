"""A receiver with `uplink.antennas` antennas, followed by the power control of `min_mse`.

The optimal combiner is a non-convex problem. This heuristic starts from the first antenna, repeatedly steers towards
the weakest subnode, and keeps the combiner with the lowest error. It is optimal for one subnode, and never worse than
one antenna.
"""

import numpy as np

from cellfed_core.radio.analog.base import AnalogChannel, analog_schemes
from cellfed_core.radio.analog.min_mse import MinMse, combine_antennas, optimize_scales
from cellfed_core.radio.fading import ComplexGains

STEP_COUNT = 12


@analog_schemes.named("beamforming")
class Beamforming(MinMse):
    """Combines a site's antennas, separately on each subchannel."""

    @property
    def antenna_count(self) -> int:
        return self.scenario.uplink.antennas

    def choose_combiners(self, channel: AnalogChannel) -> ComplexGains:
        best_combiners = combiners = super().choose_combiners(channel)
        gains = combine_antennas(channel, combiners)
        min_errors, subchannels = optimize_scales(channel, gains)[2], np.arange(gains.shape[1])
        demands = np.sqrt(channel.mean_squares / channel.limit_w)[:, None]
        for step in range(STEP_COUNT):
            weakest = np.argmax(demands / np.maximum(np.abs(gains), 1e-100), axis=0)
            matched_filters = _normalize_rows(channel.fading[weakest, subchannels].conj())
            phasors = np.exp(1j * np.angle(gains[weakest, subchannels]))[:, None]
            combiners = _normalize_rows(step * combiners + phasors * matched_filters)
            gains = combine_antennas(channel, combiners)
            errors = optimize_scales(channel, gains)[2]
            best_combiners = np.where((errors < min_errors)[:, None], combiners, best_combiners)
            min_errors = np.minimum(errors, min_errors)
        return best_combiners


def _normalize_rows(vectors: ComplexGains) -> ComplexGains:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
