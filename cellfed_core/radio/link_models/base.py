"""The interface of a link model, which converts an SINR to a rate and an error rate in one direction."""

from typing import Literal, NamedTuple, Protocol

from cellfed_core.radio.keyed_random import Floats

Direction = Literal["uplink", "downlink"]
# A link that needs more repetitions of the lowest scheme than this, NR Release 16's maximum, is in outage.
MAX_REPETITIONS = 16


class LinkQuality(NamedTuple):
    """The predicted performance of links. All fields have the same shape."""

    sinr: Floats
    rate_bps: Floats
    """Never above the Shannon capacity at `sinr`."""
    error_rate: Floats
    """The probability that one attempt at a whole upload fails."""
    mcs: Floats
    """The index of the modulation and coding scheme; NaN if the model has none."""
    harq_retransmissions: Floats
    """The expected number of retransmissions per transport block, which `rate_bps` already accounts for."""


class LinkModel(Protocol):
    """The link layer of one direction."""

    bandwidth_hz: float
    """The occupied bandwidth, over which noise is received."""
    duty_cycle: float
    """The fraction of a transmission's duration in which the radio is active."""
    outage_bps: float
    """A link with a lower rate is in outage."""
    upload_retransmissions: int
    """The maximum number of times that a whole upload is sent again."""
    uses_estimates: bool
    """Whether `compute_quality` reads `estimated_sinr`."""

    def compute_quality(self, sinr: Floats, mean_sinr: Floats, estimated_sinr: Floats) -> LinkQuality:
        """Return the quality at the linear `sinr`.

        `mean_sinr` excludes fading, and `estimated_sinr` is the transmitter's possibly stale estimate of `sinr`.
        """

    def describe_transmission(self, size: int, mcs: float, harq_retransmissions: float) -> dict[str, int]:
        """Return the trace fields for `size` bytes on a link with the given fields of `LinkQuality`."""
