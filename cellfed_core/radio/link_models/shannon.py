"""The patents' link model: the Shannon rate, and optionally one packet per upload."""

import numpy as np

from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.keyed_random import Floats
from cellfed_core.radio.link_models.base import MAX_REPETITIONS, Direction, LinkQuality


class ShannonLink:
    """Transmits at capacity, up to `max_bps_per_hz`."""

    duty_cycle = 1.0
    uses_estimates = False

    def __init__(self, settings: Radio, direction: Direction) -> None:
        self._settings = settings
        self.bandwidth_hz = settings.get_bandwidth_hz(direction)
        self.outage_bps = self.bandwidth_hz * settings.min_bps_per_hz / MAX_REPETITIONS
        self.upload_retransmissions = settings.retransmissions

    def compute_quality(self, sinr: Floats, mean_sinr: Floats, estimated_sinr: Floats) -> LinkQuality:
        settings, zeros = self._settings, np.broadcast_to(0.0, sinr.shape)
        rate_bps = self.bandwidth_hz * np.minimum(np.log1p(sinr) / np.log(2), settings.max_bps_per_hz)
        error_rate = compute_error_rate(mean_sinr, settings.waterfall_db) if settings.packet_errors else zeros
        return LinkQuality(
            sinr, rate_bps, np.broadcast_to(error_rate, sinr.shape), np.broadcast_to(np.nan, sinr.shape), zeros
        )

    def describe_transmission(self, size: int, mcs: float, harq_retransmissions: float) -> dict[str, int]:
        return {}


def compute_error_rate(mean_sinr: Floats, waterfall_db: float) -> Floats:
    """Return the failure probability of one attempt, 1 - exp(-m / `mean_sinr`), where m is `waterfall_db` as a ratio.

    This is the probability that a Rayleigh fade takes the SINR below m, so `mean_sinr` must exclude fading. Chen et
    al., "A Joint Learning and Communications Framework for Federated Learning over Wireless Networks", arXiv
    1909.07972.
    """
    return np.asarray(-np.expm1(-(10 ** (waterfall_db / 10)) / mean_sinr))
