"""A differential privacy audit with canaries, whose updates are known and far exceed the clip norm.

The auditor sees only the global model's changes, and guesses for each axis and round whether a canary contributed. Its
error rates give a lower bound on the separation of the two cases, and so on a Gaussian mechanism's epsilon.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.stats import beta, norm

import cellfed

SIGNIFICANCE_LEVEL = 1e-6


class CanaryMethod(cellfed.Method):
    """Subnode k updates only axis k. The remaining axes have no canary."""

    def train(self, local, received):
        model = received["model"]
        ((part, vector),) = model.vectors.items()
        canary_vector = vector.copy()
        canary_vector[int(local.id.removeprefix("ue-")) - 1] += 1e4 * 2**local.round
        return {"model": cellfed.Weights(model.layout, {part: canary_vector})}


def estimate_epsilon_lower_bound(member_scores, non_member_scores, threshold, round_count, delta):
    """Bound the epsilon of `round_count` rounds from single-round scores, with error probability 2
    SIGNIFICANCE_LEVEL.
    """

    def compute_error_upper_bound(errors):
        return beta.ppf(1 - SIGNIFICANCE_LEVEL, errors.sum() + 1, max(errors.size - errors.sum(), 1e-9))

    separation = np.sqrt(round_count) * (
        norm.isf(compute_error_upper_bound(non_member_scores > threshold))
        - norm.ppf(compute_error_upper_bound(member_scores <= threshold))
    )

    def compute_excess_delta(epsilon):
        low, high = (-epsilon / separation + sign * separation / 2 for sign in (-1, 1))
        return norm.cdf(high) - np.exp(epsilon + norm.logcdf(low)) - delta

    return brentq(compute_excess_delta, 0, 1e5) if separation > 0 and compute_excess_delta(0) > 0 else 0.0
