"""The interface of an analog scheme, and its registry."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cellfed_core.common.registry import Registry
from cellfed_core.config import Scenario
from cellfed_core.errors import CellfedError, describe_error
from cellfed_core.protocol.layout import Vector
from cellfed_core.radio.fading import ComplexGains
from cellfed_core.radio.keyed_random import Floats


@dataclass(frozen=True)
class AnalogChannel:
    """What the senders and the site know before one sum. The first axis of each array is the subnode."""

    fading: ComplexGains
    """The estimated fading, by subnode, subchannel and antenna."""
    mean_gains: Floats
    """The power gain of path loss and shadowing."""
    mean_squares: Floats
    """The mean square of each subnode's weighted values; under `privacy.epsilon`, its public bound."""
    limit_w: Floats
    """The limit of each subnode's mean power, which is `mean_squares` times the mean of |transmit|^2."""
    noise_w: float
    """The noise and interference at each antenna."""

    @cached_property
    def gains(self) -> ComplexGains:
        """The estimated complex gains, by subnode, subchannel and antenna."""
        return np.asarray(np.sqrt(self.mean_gains)[:, None, None] * self.fading)


class Transceiver(NamedTuple):
    """On subchannel s, the site obtains Re sum_a receive[s, a] (sum_k gains[k, s, a] transmit[k, s] x_k + noise_a)."""

    transmit: ComplexGains
    """By subnode and subchannel."""
    receive: ComplexGains
    """By subchannel and antenna."""


class AnalogScheme:
    """The transmit scaling and the receiver of an analog sum. It must keep no state, since none is checkpointed."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario

    @property
    def antenna_count(self) -> int:
        """The number of receive antennas at a site."""
        return 1

    @property
    def max_gain(self) -> float | None:
        """The largest magnitude by which `design` and the channel can multiply a value, or None if it is unbounded.

        `privacy.epsilon` needs a bound, and scales its noise by it.
        """
        return None

    def design(self, channel: AnalogChannel) -> Transceiver:
        """Return the coefficients with which the site estimates the sum of the subnodes' values over `channel`."""
        raise NotImplementedError("an analog scheme must define design(channel)")

    def encode(self, values: Vector, rng: np.random.Generator) -> Vector:
        """Return the symbols that a subnode sends for `values`. Every subnode and `decode` get an identical `rng`."""
        return values

    def decode(self, symbols: Vector, value_count: int, rng: np.random.Generator) -> Vector:
        """Return the weighted mean of `value_count` values from the received weighted mean of the `symbols`."""
        return symbols

    def has_bounded_gain(self) -> bool:
        """Return True if `max_gain` bounds a subnode's effect on the decoded sum."""
        is_uncoded = (type(self).encode, type(self).decode) == (AnalogScheme.encode, AnalogScheme.decode)
        return is_uncoded and self.max_gain is not None


analog_schemes: Registry[type[AnalogScheme]] = Registry("analog scheme", normalize_name=str.lower)


def create_scheme(scenario: Scenario) -> AnalogScheme:
    """Return an instance of the `uplink.analog_scheme` of `scenario`."""
    scheme_class = analog_schemes[name := scenario.uplink.analog_scheme]
    if not (isinstance(scheme_class, type) and issubclass(scheme_class, AnalogScheme)):
        raise CellfedError(f"analog scheme {name!r} must be a subclass of cellfed.AnalogScheme")
    return scheme_class(scenario)


@contextmanager
def attribute_errors_to(scheme: AnalogScheme) -> Iterator[None]:
    """Convert an exception within the block to a CellfedError that names `scheme`."""
    try:
        yield
    except Exception as error:
        name = scheme.scenario.uplink.analog_scheme
        raise CellfedError(f"analog scheme {name!r} failed: {describe_error(error)}") from error
