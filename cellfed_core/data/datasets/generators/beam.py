"""Beam prediction: features are 8 wide-beam strengths (3.5 GHz); the label is the best of 32 narrow beams (28 GHz).

Both are DFT codebooks on uniform linear arrays with half-wavelength spacing. The channel has a direct path within
60 degrees of broadside, a reflection from the opposite wall at the mirrored angle, and two weak scatterers. The bands
share these angles and fade independently. Elevation, polarization and movement are left out.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cellfed_core.data.datasets.generators import (
    GeneratorSpec,
    SiteParameters,
    build_environment_cycle,
    sample_complex_noise,
)
from cellfed_core.data.shard import Rows

WIDE_BEAM_COUNT, NARROW_BEAM_COUNT = 8, 32
SECTOR_DEG = 60.0
PATH_POWERS_DB = np.array([0.0, -12.0, -18.0, -18.0])
FADING_DB = 2.0


@dataclass(frozen=True)
class PropagationEnvironment:
    """The impairments of one propagation environment."""

    blockage_db: float = 0.0
    """The attenuation of the direct path, at 28 GHz only."""
    misalignment_deg: float = 0.0
    """The angle between the two arrays."""


ENVIRONMENTS = {
    "street": PropagationEnvironment(),
    "trees": PropagationEnvironment(blockage_db=22.0),
    "misaligned": PropagationEnvironment(misalignment_deg=10.0),
}


def _compute_beam_outputs(
    angles_deg: NDArray[np.float64], powers_db: NDArray[np.float64], beam_count: int, rng: np.random.Generator
) -> NDArray[np.complex128]:
    amplitudes = 10 ** ((powers_db + rng.normal(0, FADING_DB, angles_deg.shape)) / 20)
    gains = amplitudes * np.exp(2j * np.pi * rng.random(angles_deg.shape))
    steering = np.exp(1j * np.pi * np.sin(np.radians(angles_deg))[..., None] * np.arange(beam_count))
    return np.fft.fftshift(np.fft.fft(np.einsum("rp,rpe->re", gains, steering)), axes=1) / beam_count


def _generate_rows(site: SiteParameters, rng: np.random.Generator) -> Rows:
    environment = ENVIRONMENTS[site.environment]
    angles_deg = rng.uniform(-SECTOR_DEG, SECTOR_DEG, (site.row_count, len(PATH_POWERS_DB)))
    angles_deg[:, 1] = -angles_deg[:, 0]

    wide_outputs = _compute_beam_outputs(
        angles_deg + site.interpolate_linear(0, environment.misalignment_deg), PATH_POWERS_DB, WIDE_BEAM_COUNT, rng
    )
    measured = np.abs(wide_outputs + sample_complex_noise(rng, wide_outputs.shape, -site.snr_db))
    narrow_powers_db = PATH_POWERS_DB - site.interpolate_linear(0, [environment.blockage_db, 0, 0, 0])
    gains_db = 20 * np.log10(np.abs(_compute_beam_outputs(angles_deg, narrow_powers_db, NARROW_BEAM_COUNT, rng)))
    best_beams = np.strings.zfill(gains_db.argmax(axis=1).astype("U2"), 2)
    return Rows(measured / measured.max(axis=1, keepdims=True), best_beams, side=gains_db)


GENERATOR_SPEC = GeneratorSpec(
    _generate_rows,
    build_environment_cycle(*ENVIRONMENTS),
    row_count=400,
    snr_db=30.0,
    feature_names=tuple(f"wide_beam{beam}" for beam in range(WIDE_BEAM_COUNT)),
    target_names=("best_beam",),
)
