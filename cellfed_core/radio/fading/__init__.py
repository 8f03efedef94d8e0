"""Small-scale fading: the `@cellfed.fading_model` interface, and the built-in models."""

from cellfed_core.radio.fading import jakes, rayleigh, rician
from cellfed_core.radio.fading.base import ComplexGains, Fading, FadingLinks, fading_models

__all__ = ["ComplexGains", "Fading", "FadingLinks", "fading_models", "jakes", "rayleigh", "rician"]
