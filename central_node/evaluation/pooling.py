"""Pooling of the test results of a subnode with few validation rows with those of similar subnodes.

candidate gain = w * local gain + (1 - w) * neighbours' mean gain,     w = rows / (rows + tests.prior_rows)
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from cellfed_core.coordination.member import Member
from cellfed_core.protocol import pb

# With fewer rows, the standard error cannot be estimated from the rows.
MIN_ROWS_FOR_STANDARD_ERROR = 5
# A test measures one round, but a model that stops mixing overfits over many rounds and cannot be mixed again. An
# `own_share` of 1 must therefore exceed the gain of 0.5 by this margin.
ISOLATION_COST = 0.04
# A subnode with this many validation rows needs no neighbours against overfitting, so the margin does not apply.
MIN_ROWS_FOR_ISOLATION = 60
MIN_GAIN = -1.0


def clamp_gains(result: pb.TestResult) -> list[float]:
    """Clamp the candidate gains in `result` to [MIN_GAIN, 1], since one outlier row can give an unbounded loss."""
    return [min(max(gain, MIN_GAIN), 1.0) if math.isfinite(gain) else MIN_GAIN for gain in result.candidate_gains]


def pool_result(
    result: pb.TestResult,
    member: Member,
    neighbours: Sequence[tuple[Member, float]],
    own_shares: Sequence[float],
    prior_rows: float,
) -> pb.TestResult:
    """Return `result` with the gain of each of `own_shares` pooled over `member` and its weighted `neighbours`.

    `prior_rows` is the weight of the neighbours, in rows. Untested neighbours count as zero gain.
    """
    if not prior_rows or len(result.candidate_gains) != len(own_shares):
        return result
    shares, row_count, prior = np.array(own_shares), member.validation_rows, np.zeros(len(own_shares))
    if tested := [entry for entry in neighbours if len(entry[0].candidate_gains) == len(shares)]:
        neighbour_gains = np.array([neighbour.candidate_gains for neighbour, _ in tested])
        row_ratios = np.array([[min(member.training_rows / neighbour.training_rows, 1)] for neighbour, _ in tested])
        # Discount the gain from a neighbour's personalized model if that neighbour has more training rows.
        discounted = np.minimum(neighbour_gains, (1 - shares + shares * row_ratios) * neighbour_gains)
        prior += (np.array([[weight] for _, weight in tested]) * discounted).sum(axis=0)
    local_weight = row_count / (row_count + prior_rows) if neighbours else 1.0
    local_gains = np.array(clamp_gains(result))
    if neighbours and local_gains[shares.argmin()] <= MIN_GAIN:
        # The neighbours' model doubles the loss, so the similarity is spurious, as is common with few training rows.
        prior = np.minimum(prior, 0)
        local_gains = local_gains if row_count >= MIN_ROWS_FOR_STANDARD_ERROR else np.minimum(local_gains, 0)
    gains = local_weight * local_gains + (1 - local_weight) * prior
    if row_count < MIN_ROWS_FOR_STANDARD_ERROR:
        gains = np.minimum(gains, _compute_max_gain(result, neighbours))
    evidence = pb.TestResult()
    evidence.CopyFrom(result)
    evidence.gain = gains.max()
    isolation_cost = ISOLATION_COST * (row_count < MIN_ROWS_FOR_ISOLATION)
    evidence.candidate_gains[:] = (gains - isolation_cost * np.maximum(2 * shares - 1, 0)).tolist()
    # Estimate a neighbour's standard error from this subnode's, rescaled to the neighbour's row count.
    neighbour_variance = sum(
        weight**2 * row_count / max(neighbour.validation_rows, 1) for neighbour, weight in neighbours
    )
    standard_error = result.gain_error if row_count >= MIN_ROWS_FOR_STANDARD_ERROR else row_count**-0.5
    evidence.gain_error = standard_error * math.sqrt(local_weight**2 + (1 - local_weight) ** 2 * neighbour_variance)
    return evidence


def _compute_max_gain(result: pb.TestResult, neighbours: Sequence[tuple[Member, float]]) -> float:
    """Return the gain that would reduce the loss in `result` to the weighted loss of `neighbours`.

    Neighbours gain because the global model fits them poorly. If it fits this subnode, the similarity may be spurious.
    """
    if not result.HasField("global_loss"):
        return math.inf
    neighbour_loss = sum(weight * (neighbour.validation_loss or 0.0) for neighbour, weight in neighbours)
    return max(1 - neighbour_loss / max(result.global_loss, 1e-12), 0.0) if neighbour_loss > 0 else math.inf


def list_member_neighbours(weights: Mapping[str, float], members: Mapping[str, Member]) -> list[tuple[Member, float]]:
    """Return (member, weight) for each id in `weights` that is in `members`, in id order."""
    return [(members[subnode_id], weight) for subnode_id, weight in sorted(weights.items()) if subnode_id in members]
