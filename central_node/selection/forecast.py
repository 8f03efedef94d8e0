"""The predicted time and energy of a round for each subnode and resource block, at any transmit power."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cellfed_core.radio.keyed_random import Floats
from cellfed_core.radio.rates import compute_arrival_probability, compute_expected_attempts, convert_to_decibels
from cellfed_core.radio.uplinks import Uplinks

MIN_TIME_S = 1e-6
MIN_POWER_DBM = -60.0


class Channel(NamedTuple):
    """Predicted uplink quantities. Each field has a row for each subnode and a column for each block."""

    gain_db: Floats
    """The path gain including the round's fading. With `radio.rate_table`, it and `sinr_db` are NaN."""
    power_dbm: Floats
    sinr_db: Floats
    rate_bps: Floats
    error_rate: Floats
    """The probability that one transmission attempt fails."""
    arrival: Floats
    """The probability that the upload arrives, including retransmissions."""
    time_s: Floats
    """The expected time to download, train and upload."""
    energy_j: Floats
    """The subnode's expected energy to download, train and upload."""
    mcs: Floats
    """The index of the modulation and coding scheme; NaN unless `radio.link_model` is `nr`."""
    retransmissions: Floats
    """The expected number of retransmissions of the upload or, under `nr`, of each transport block."""


@dataclass(frozen=True)
class Forecast:
    """Predicts a round's `Channel`. The arrays have a single column if all blocks are identical."""

    uplinks: Uplinks
    upload_bits: Floats
    before_upload_s: Floats
    """The time to download and train."""
    before_upload_j: Floats

    @cached_property
    def default_channel(self) -> Channel:
        return self._compute_channel_watts(self.uplinks.transmit_w)

    @property
    def has_selective_blocks(self) -> bool:
        return self.uplinks.settings.has_selective_blocks

    @property
    def max_power_dbm(self) -> float:
        return self.uplinks.settings.subnode_power_dbm

    @property
    def depends_on_power(self) -> bool:
        """False with `radio.rate_table`, whose measured rates do not depend on the transmit power."""
        return not self.uplinks.settings.rate_table

    def compute_channel(self, power_dbm: ArrayLike) -> Channel:
        """Return the channel at the transmit power `power_dbm`: a scalar, or one value per subnode."""
        power_w = 10 ** ((np.asarray(power_dbm, float) - 30) / 10)
        return self._compute_channel_watts(np.broadcast_to(power_w, self.upload_bits.shape))

    def _compute_channel_watts(self, transmit_w: Floats) -> Channel:
        sinr, rate_bps, error_rate, mcs, harq_retransmissions = self.uplinks.compute_quality(transmit_w)
        retransmissions, duty_cycle = self.uplinks.link_model.upload_retransmissions, self.uplinks.link_model.duty_cycle
        attempts = compute_expected_attempts(error_rate, retransmissions)
        upload_s = self.upload_bits[:, None] / rate_bps * attempts
        return Channel(
            convert_to_decibels(self.uplinks.gain),
            np.broadcast_to(convert_to_decibels(transmit_w)[:, None] + 30, sinr.shape),
            convert_to_decibels(sinr),
            rate_bps,
            error_rate,
            compute_arrival_probability(error_rate, retransmissions),
            np.maximum(self.before_upload_s[:, None] + upload_s, MIN_TIME_S),
            self.before_upload_j[:, None] + transmit_w[:, None] * duty_cycle * upload_s,
            mcs,
            attempts - 1 + harq_retransmissions,
        )
