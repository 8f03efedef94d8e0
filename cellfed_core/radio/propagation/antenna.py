"""The gain of a sector's antenna: a vertical column of the elements of 3GPP TR 38.901, table 7.3-1."""

import numpy as np

from cellfed_core.radio.keyed_random import Floats

ELEMENT_GAIN_DBI, BEAMWIDTH_DEG, MAX_ATTENUATION_DB = 8.0, 65.0, 30.0


def compute_antenna_gain_db(
    azimuth_deg: Floats, depression_deg: Floats, element_count: int, downtilt_deg: float
) -> Floats:
    """Return the gain at `azimuth_deg` from the boresight and `depression_deg` below the horizon.

    The `element_count` elements are half a wavelength apart, and steered electrically to `downtilt_deg`.
    """
    attenuation_db = 12 * (((azimuth_deg + 180) % 360 - 180) ** 2 + depression_deg**2) / BEAMWIDTH_DEG**2
    half_phase = (np.sin(np.radians(depression_deg)) - np.sin(np.radians(downtilt_deg))) / 2
    array_gain = element_count * (np.sinc(element_count * half_phase) / np.sinc(half_phase)) ** 2
    array_gain_db = 10 * np.log10(np.maximum(array_gain, 10 ** (-MAX_ATTENUATION_DB / 10)))
    return np.asarray(ELEMENT_GAIN_DBI - np.minimum(attenuation_db, MAX_ATTENUATION_DB) + array_gain_db)
