"""Channel estimation: features are noisy pilots on every third of 24 subcarriers; targets are the channel on all 24.

Subcarriers are 120 kHz apart. The channel is a sum of 12 Rayleigh paths of equal power, whose delays are exponentially
distributed with the environment's delay spread after a common first arrival. With `channel_model = "tr38901"` it is
Sionna's TDL-A of 3GPP TR 38.901 with that delay spread. There is one antenna and one symbol, so no Doppler.
"""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.data.datasets.generators import (
    GeneratorSpec,
    SiteParameters,
    build_environment_cycle,
    sample_complex_noise,
)
from cellfed_core.data.shard import Rows
from cellfed_core.errors import CellfedError

SUBCARRIER_COUNT, SPACING_HZ, CARRIER_HZ = 24, 120e3, 3.5e9
PILOT_INDICES = np.arange(1, SUBCARRIER_COUNT, 3)
PATH_COUNT = 12
Paths = tuple[NDArray[Any], NDArray[Any]]
"""Complex gains and delays in seconds, both (rows, paths)."""


@dataclass(frozen=True)
class PropagationEnvironment:
    """The delay profile of one propagation environment."""

    delay_spread_ns: float
    first_arrival_ns: float = 0.0
    """The residual delay after timing advance."""


ENVIRONMENTS = {
    "street": PropagationEnvironment(100),
    "hills": PropagationEnvironment(300),
    "repeater": PropagationEnvironment(60, 600),
}
_sionna_seed_lock = threading.Lock()


def _sample_clustered_paths(row_count: int, spread_s: float, rng: np.random.Generator) -> Paths:
    return sample_complex_noise(rng, (row_count, PATH_COUNT)) / np.sqrt(PATH_COUNT), rng.exponential(
        spread_s, (row_count, PATH_COUNT)
    )


def _sample_tr38901_paths(row_count: int, spread_s: float, rng: np.random.Generator) -> Paths:
    try:
        from sionna.phy import config
        from sionna.phy.channel.tr38901 import TDL
    except ImportError:
        raise CellfedError("TR 38.901 channels need Sionna: pip install 'cellfed[sionna]'") from None
    # Sionna's random generator is process-global.
    with _sionna_seed_lock:
        config.seed = int(rng.integers(2**31))
        gains, delays_s = TDL("A", spread_s, CARRIER_HZ, device="cpu")(row_count, 1, SPACING_HZ)
    return gains.numpy().reshape(row_count, -1), delays_s.numpy().reshape(row_count, -1)


def _interleave_real_imag(values: NDArray[Any]) -> NDArray[np.float64]:
    return np.stack([values.real, values.imag], axis=-1).reshape(len(values), -1)


def _generate_rows(site: SiteParameters, rng: np.random.Generator) -> Rows:
    baseline, environment = ENVIRONMENTS["street"], ENVIRONMENTS[site.environment]
    sample_paths = (
        _sample_tr38901_paths if site.settings.generated.channel_model == "tr38901" else _sample_clustered_paths
    )
    gains, delays_s = sample_paths(
        site.row_count, 1e-9 * site.interpolate_log(baseline.delay_spread_ns, environment.delay_spread_ns), rng
    )
    delays_s = delays_s + 1e-9 * site.interpolate_linear(baseline.first_arrival_ns, environment.first_arrival_ns)

    subcarriers = np.arange(SUBCARRIER_COUNT)
    response = np.einsum("rp,rps->rs", gains, np.exp(-2j * np.pi * delays_s[..., None] * SPACING_HZ * subcarriers))
    pilots = response[:, PILOT_INDICES] + sample_complex_noise(rng, (site.row_count, len(PILOT_INDICES)), -site.snr_db)
    interpolation = np.array(
        [np.interp(subcarriers, PILOT_INDICES, unit_vector) for unit_vector in np.eye(len(PILOT_INDICES))]
    )
    interpolated = pilots @ interpolation
    return Rows(
        _interleave_real_imag(pilots), _interleave_real_imag(response), side=_interleave_real_imag(interpolated)
    )


GENERATOR_SPEC = GeneratorSpec(
    _generate_rows,
    build_environment_cycle(*ENVIRONMENTS),
    row_count=300,
    snr_db=5.0,
    feature_names=tuple(f"pilot{pilot}_{part}" for pilot in PILOT_INDICES for part in ("re", "im")),
    target_names=tuple(f"h{subcarrier}_{part}" for subcarrier in range(SUBCARRIER_COUNT) for part in ("re", "im")),
)
