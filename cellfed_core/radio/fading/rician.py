"""Rician block fading."""

import math

from cellfed_core.radio.fading.base import ComplexGains, FadingLinks, fading_models


@fading_models.named("rician")
def draw_rician_gains(links: FadingLinks) -> ComplexGains:
    """Return a constant direct path plus Rayleigh scattering, whose powers have the ratio `radio.rician_k_db`."""
    k_factor = 10 ** (links.settings.rician_k_db / 10)
    direct_path = math.sqrt(k_factor) * links.draw_phasor("direct path", per_block=False)
    return (direct_path + links.draw_gaussian(links.round)) / math.sqrt(k_factor + 1)
