"""Rayleigh block fading."""

from cellfed_core.radio.fading.base import ComplexGains, FadingLinks, fading_models


@fading_models.named("rayleigh")
def draw_rayleigh_gains(links: FadingLinks) -> ComplexGains:
    """Return circular Gaussian gains, independent per link and round."""
    return links.draw_gaussian(links.round)
