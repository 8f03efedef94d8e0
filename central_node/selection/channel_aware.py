"""Policies that assign blocks by one score: channel quality, rate relative to its average, or the last update norm."""

import numpy as np

from central_node.selection.assignment import TIE_BREAK_FRACTION, select_best_pairs
from central_node.selection.candidates import Allocation, Candidates, compute_selection_size, policies

# The weight of the latest round's rate in the moving average `served_bps`, which spans about ten rounds.
RATE_SMOOTHING_FACTOR = 0.1


@policies
def best_channel(candidates: Candidates) -> Allocation:
    """Select the `candidates` that maximize the sum of log(1 + SINR). Unlike the rate, it has no cap to cause ties."""
    forecast = candidates.require_forecast()
    channel = forecast.default_channel
    score = np.log1p(10 ** (channel.sinr_db / 10)) if forecast.depends_on_power else channel.rate_bps
    return select_best_pairs(candidates, score, compute_selection_size(candidates))


@policies
def proportional_fair(candidates: Candidates) -> Allocation:
    """Maximize the sum, over all `candidates`, of the logarithm of the moving average rate after this round."""
    channel = candidates.require_forecast().default_channel
    decayed_bps = np.maximum((1 - RATE_SMOOTHING_FACTOR) * candidates.served_bps, 1.0)
    score = np.log1p(RATE_SMOOTHING_FACTOR * channel.rate_bps * channel.arrival / decayed_bps[:, None])
    return select_best_pairs(candidates, score, compute_selection_size(candidates))


@policies
def update_aware(candidates: Candidates) -> Allocation:
    """Maximize the sum of `update_norm` times arrival probability. `candidates` without an update have priority."""
    channel, norm = candidates.require_forecast().default_channel, candidates.update_norm
    has_norm = np.isfinite(norm)
    relative_norm = np.where(has_norm, norm / (norm[has_norm].max(initial=0.0) or 1.0), 2.0)
    score = relative_norm[:, None] * channel.arrival - TIE_BREAK_FRACTION * channel.time_s / channel.time_s.max()
    return select_best_pairs(candidates, score, compute_selection_size(candidates))
