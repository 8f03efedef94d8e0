"""Epsilon for a series of Gaussian releases, by the privacy loss distributions of `dp-accounting`."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from cellfed_core.config.schema.privacy import Privacy

# Privacy losses are rounded up to multiples of privacy.epsilon / DISCRETIZATION_STEPS.
DISCRETIZATION_STEPS = 8000
MAX_NOISE_MULTIPLIER = 1e6
# Lower bound on epsilon * multiplier^2. If delta exceeds the probability of ever being sampled, any noise would satisfy
# the budget.
MIN_SCALED_NOISE_VARIANCE = 0.1
# The fraction of delta reserved for the event that a name unique to one subnode passes the threshold.
NAMES_DELTA_FRACTION = 1e-3


class Release(NamedTuple):
    """A series of `sums` noisy sums whose terms have an L2 norm of at most 1."""

    noise_multiplier: float
    sampling_rate: float
    """The probability that a subnode was included in a sum; 1 without Poisson sampling."""
    sums: int


def compute_epsilon(releases: Sequence[Release], privacy: Privacy) -> float:
    """Return the total epsilon of `releases` at the delta of `privacy`."""
    assert privacy.epsilon
    delta = privacy.delta * (1 - NAMES_DELTA_FRACTION)
    return _compose_epsilon(tuple(releases), delta, privacy.epsilon / DISCRETIZATION_STEPS) if releases else 0.0


def is_within_budget(releases: Sequence[Release], privacy: Privacy) -> bool:
    """Return True if `releases` spend at most `privacy.epsilon`."""
    return compute_epsilon(releases, privacy) <= (privacy.epsilon or 0)


def find_min_noise_multiplier(
    previous_releases: Sequence[Release], sampling_rate: float, sum_count: int, privacy: Privacy
) -> float:
    """Return the smallest multiplier, within 0.1%, that keeps `sum_count` more sums within the budget, or infinity."""

    def is_sufficient(multiplier: float) -> bool:
        return is_within_budget([*previous_releases, Release(multiplier, sampling_rate, sum_count)], privacy)

    # Search downwards, since the accountant's cost grows as the noise decreases.
    upper_bound = MAX_NOISE_MULTIPLIER
    if not is_sufficient(upper_bound):
        return math.inf
    while is_sufficient(lower_bound := upper_bound / 2):
        if (upper_bound := lower_bound) ** 2 * (privacy.epsilon or 0) < MIN_SCALED_NOISE_VARIANCE:
            return upper_bound
    while upper_bound / lower_bound > 1.001:
        midpoint = math.sqrt(upper_bound * lower_bound)
        upper_bound, lower_bound = (midpoint, lower_bound) if is_sufficient(midpoint) else (upper_bound, midpoint)
    return upper_bound


@lru_cache(maxsize=1024)
def _compose_epsilon(releases: tuple[Release, ...], delta: float, discretization_interval: float) -> float:
    # Gaussian releases without sampling compose into a single Gaussian release.
    precision = sum(release.sums / release.noise_multiplier**2 for release in releases if release.sampling_rate == 1)
    distributions = [_build_loss_distribution(precision**-0.5, 1.0, discretization_interval)] if precision else []
    distributions += [
        _build_loss_distribution(noise, rate, discretization_interval).self_compose(sums)
        for noise, rate, sums in releases
        if rate < 1
    ]
    return float(reduce(lambda first, second: first.compose(second), distributions).get_epsilon_for_delta(delta))


@lru_cache(maxsize=8)
def _build_loss_distribution(noise_multiplier: float, sampling_rate: float, discretization_interval: float) -> Any:
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism  # The import takes about 1 s.

    return from_gaussian_mechanism(
        noise_multiplier, sampling_prob=sampling_rate, value_discretization_interval=discretization_interval
    )
