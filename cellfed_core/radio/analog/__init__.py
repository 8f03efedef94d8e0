"""Over-the-air aggregation: the `@cellfed.analog_scheme` interface, the built-in schemes and the channel."""

from cellfed_core.radio.analog import beamforming, min_mse, truncated_inversion
from cellfed_core.radio.analog.base import AnalogChannel, AnalogScheme, Transceiver, analog_schemes, create_scheme

__all__ = [
    "AnalogChannel",
    "AnalogScheme",
    "Transceiver",
    "analog_schemes",
    "beamforming",
    "create_scheme",
    "min_mse",
    "truncated_inversion",
]
