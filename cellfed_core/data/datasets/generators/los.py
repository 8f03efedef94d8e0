"""Line-of-sight detection: features are impulse response magnitudes; the label is "los" or "nlos".

Taps are 10 ns apart and Rayleigh, under an exponential power delay profile. With line of sight the first tap also has
a direct path, K times as strong as all the others. Without, the profile builds up over a rise time and decays more
slowly. K and the decay time are log-normal from row to row. Timing is off by up to three taps, and power is normalized.
"""

from dataclasses import dataclass

import numpy as np

from cellfed_core.data.datasets.generators import (
    GeneratorSpec,
    SiteParameters,
    build_environment_cycle,
    sample_complex_noise,
)
from cellfed_core.data.shard import Rows

TAP_COUNT, TAP_NS = 32, 10.0
K_SPREAD_DB, DECAY_SPREAD_DB = 4.0, 1.0


@dataclass(frozen=True)
class PropagationEnvironment:
    """The Rician K-factor and power delay profiles of one propagation environment."""

    k_factor_db: float
    los_decay_ns: float
    nlos_decay_ns: float
    nlos_rise_ns: float


ENVIRONMENTS = {
    "office": PropagationEnvironment(k_factor_db=0, los_decay_ns=25, nlos_decay_ns=45, nlos_rise_ns=10),
    "factory": PropagationEnvironment(k_factor_db=-9, los_decay_ns=55, nlos_decay_ns=100, nlos_rise_ns=50),
    "home": PropagationEnvironment(k_factor_db=7, los_decay_ns=12, nlos_decay_ns=18, nlos_rise_ns=3),
}


def _generate_rows(site: SiteParameters, rng: np.random.Generator) -> Rows:
    baseline, environment = ENVIRONMENTS["office"], ENVIRONMENTS[site.environment]
    is_los = rng.random((site.row_count, 1)) < 0.5
    delays_ns = TAP_NS * (np.arange(TAP_COUNT) - rng.integers(0, 4, (site.row_count, 1)))

    los_decay_ns = site.interpolate_log(baseline.los_decay_ns, environment.los_decay_ns)
    decay_ns = np.where(is_los, los_decay_ns, site.interpolate_log(baseline.nlos_decay_ns, environment.nlos_decay_ns))
    decay_ns = decay_ns * 10 ** (rng.normal(0, DECAY_SPREAD_DB, decay_ns.shape) / 10)
    elapsed_ns = np.maximum(delays_ns + TAP_NS, 0)
    rise_ns = site.interpolate_log(baseline.nlos_rise_ns, environment.nlos_rise_ns)
    rise = np.where(is_los, delays_ns >= 0, -np.expm1(-elapsed_ns / rise_ns))
    profile = rise * np.exp(-elapsed_ns / decay_ns)

    k_factor_db = rng.normal(
        site.interpolate_linear(baseline.k_factor_db, environment.k_factor_db), K_SPREAD_DB, is_los.shape
    )
    response = np.sqrt(profile / profile.sum(axis=1, keepdims=True)) * sample_complex_noise(rng, profile.shape)
    response += (is_los & (delays_ns == 0)) * 10 ** (k_factor_db / 20)
    response /= np.linalg.norm(response, axis=1, keepdims=True)
    response += sample_complex_noise(rng, response.shape, -site.snr_db)
    return Rows(np.abs(response), np.where(is_los[:, 0], "los", "nlos"))


GENERATOR_SPEC = GeneratorSpec(
    _generate_rows,
    build_environment_cycle(*ENVIRONMENTS),
    row_count=300,
    snr_db=25.0,
    feature_names=tuple(f"tap{tap}" for tap in range(TAP_COUNT)),
    target_names=("sight",),
)
