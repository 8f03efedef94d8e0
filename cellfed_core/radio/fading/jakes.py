"""Time-correlated Rayleigh fading with the Jakes Doppler spectrum, as a sum of sinusoids."""

import math

import numpy as np

from cellfed_core.radio.fading.base import ComplexGains, FadingLinks, fading_models

PATH_COUNT = 16


@fading_models.named("jakes")
def compute_jakes_gains(links: FadingLinks) -> ComplexGains:
    """Return gains whose correlation over a distance d is J0(2 pi d / wavelength); d is the speed times the lag.

    Each path has a random phase, and a random angle of arrival within its own sector of a half circle.
    """
    wavelengths_travelled, gains = links.travelled_m / links.wavelength_m, np.zeros(links.shape, complex)
    for path in range(PATH_COUNT):
        angle = np.pi * (path + links.draw_uniform("angle", path)) / PATH_COUNT
        gains += np.exp(2j * np.pi * (wavelengths_travelled * np.cos(angle) + links.draw_uniform("phase", path)))
    return np.asarray(gains / math.sqrt(PATH_COUNT), complex)
