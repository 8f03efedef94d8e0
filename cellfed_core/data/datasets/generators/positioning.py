"""Indoor positioning: features are the magnitudes of four impulse responses; targets are coordinates in metres.

Positions are uniform in a 30 m by 20 m hall. Each of four access points receives the direct path and one reflection
from each wall (the image method). A path of length d has amplitude 1/d and the phase of a 3.5 GHz carrier, and is seen
through a sinc pulse of 50 MHz. Floor, ceiling and diffuse scattering are left out.
"""

from dataclasses import dataclass

import numpy as np

from cellfed_core.data.datasets.generators import (
    SPEED_OF_LIGHT_M_PER_S,
    GeneratorSpec,
    SiteParameters,
    build_environment_cycle,
    sample_complex_noise,
)
from cellfed_core.data.shard import Rows

HALL_SIZE_M = np.array([30.0, 20.0])
MOUNTING_HEIGHT_M = 3.0
WAVELENGTH_M = SPEED_OF_LIGHT_M_PER_S / 3.5e9
TAP_M = SPEED_OF_LIGHT_M_PER_S / 50e6
TAP_COUNT = 12
SNR_DISTANCE_M = 10.0


@dataclass(frozen=True)
class PropagationEnvironment:
    """The access point positions, wall reflection and obstacles of one propagation environment."""

    access_points_m: tuple[tuple[float, float], ...] = ((2, 2), (28, 2), (28, 18), (2, 18))
    wall_reflection: float = 0.4
    detour_m: tuple[float, ...] = (0, 0, 0, 0)
    """The excess path length to each access point that an obstacle causes."""


ENVIRONMENTS = {
    "hall": PropagationEnvironment(),
    "racks": PropagationEnvironment(wall_reflection=0.6, detour_m=(12, 0, 0, 9)),
    "workshop": PropagationEnvironment(access_points_m=((15, 1), (29, 10), (15, 19), (1, 10))),
}


def _generate_rows(site: SiteParameters, rng: np.random.Generator) -> Rows:
    baseline, environment = ENVIRONMENTS["hall"], ENVIRONMENTS[site.environment]
    access_points_m = site.interpolate_linear(baseline.access_points_m, environment.access_points_m)
    positions_m = rng.uniform(0, HALL_SIZE_M, (site.row_count, 2))

    # Row 0 of `flips` and `shifts_m` is the access point; rows 1 to 4 are its mirror images in the walls.
    flips = np.array([[1, 1], [-1, 1], [-1, 1], [1, -1], [1, -1]])
    shifts_m = 2 * HALL_SIZE_M * np.array([[0, 0], [0, 0], [1, 0], [0, 0], [0, 1]])
    images_m = access_points_m[:, None] * flips + shifts_m
    ground_m = np.linalg.norm(positions_m[:, None, None] - images_m, axis=-1)
    detour_m = site.interpolate_linear(baseline.detour_m, environment.detour_m)
    lengths_m = np.hypot(ground_m, MOUNTING_HEIGHT_M) + detour_m[:, None]

    reflection = np.r_[1.0, np.full(4, -site.interpolate_linear(baseline.wall_reflection, environment.wall_reflection))]
    gains = reflection * SNR_DISTANCE_M / lengths_m * np.exp(-2j * np.pi * lengths_m / WAVELENGTH_M)
    response = np.einsum("rap,rapt->rat", gains, np.sinc(np.arange(TAP_COUNT) - lengths_m[..., None] / TAP_M))
    response += sample_complex_noise(rng, response.shape, -site.snr_db)
    return Rows(np.abs(response).reshape(site.row_count, -1), positions_m)


GENERATOR_SPEC = GeneratorSpec(
    _generate_rows,
    build_environment_cycle(*ENVIRONMENTS),
    row_count=200,
    snr_db=25.0,
    feature_names=tuple(f"ap{access_point}_tap{tap}" for access_point in range(1, 5) for tap in range(TAP_COUNT)),
    target_names=("x_m", "y_m"),
)
