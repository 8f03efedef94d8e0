"""The neighbour graph of a masked sum: a random ring, in which each subnode is linked to the nearest on both sides.

The share count and the threshold follow Bell et al., "Secure Single-Server Aggregation with (Poly)Logarithmic
Overhead", CCS 2020. The ring is a uniform permutation, so the numbers of colluders and of dropouts in a neighbourhood
are hypergeometric. Their exact tails are combined by union bounds.
"""

import math
from collections.abc import Collection
from fractions import Fraction
from functools import lru_cache

from cellfed_core.privacy.masks import MIN_TERM_COUNT
from cellfed_core.privacy.shamir import compute_min_threshold

# Security: with this fraction of a sum's subnodes colluding with the central node, and any dropouts that leave
# MIN_SURVIVING_FRACTION, more than the honest survivors' total is revealed with at most this probability.
COLLUDING_FRACTION, MAX_EXPOSURE_PROBABILITY = Fraction(1, 3), 1e-6
MIN_SURVIVING_FRACTION = Fraction(2, 3)
# Correctness: with this fraction of dropouts, a sum fails with at most this probability.
DROPOUT_FRACTION, MAX_FAILURE_PROBABILITY = Fraction(1, 10), 1e-4
# Every neighbourhood tolerates this many dropouts, unless it holds all subnodes.
MIN_TOLERATED_DROPOUTS = 7


@lru_cache(maxsize=256)
def choose_sharing_parameters(subnode_count: int) -> tuple[int, int]:
    """Return the smallest share count that meets both bounds for `subnode_count`, and its smallest threshold."""
    colluder_count, dropout_count = int(COLLUDING_FRACTION * subnode_count), int(DROPOUT_FRACTION * subnode_count)
    untrusted_count = colluder_count + subnode_count - math.ceil(MIN_SURVIVING_FRACTION * subnode_count)
    for share_count in range(2 * MIN_TOLERATED_DROPOUTS + 1, subnode_count, 2):
        degree = share_count - 1
        # The honest survivors are disconnected only by two disjoint arcs of degree / 2 colluders or dropouts.
        partition = math.comb(subnode_count, 2) * _compute_upper_tail(subnode_count, untrusted_count, degree, degree)
        for threshold in range(compute_min_threshold(share_count), share_count - MIN_TOLERATED_DROPOUTS + 1):
            failure = subnode_count * _compute_upper_tail(
                subnode_count, dropout_count, share_count, share_count - threshold + 1
            )
            if failure > MAX_FAILURE_PROBABILITY:
                break
            # A subnode holds one of its own shares, so threshold - 1 colluders could be its only surviving neighbours.
            isolation = subnode_count * _compute_upper_tail(subnode_count - 1, colluder_count, degree, threshold - 1)
            if partition + isolation <= MAX_EXPOSURE_PROBABILITY:
                return share_count, threshold
    return subnode_count, compute_min_threshold(subnode_count)


def _compute_upper_tail(population: int, successes: int, draws: int, minimum: int) -> float:
    """Return P(X >= minimum) for X ~ Hypergeometric(population, successes, draws)."""
    outcomes = (
        math.comb(successes, drawn) * math.comb(population - successes, draws - drawn)
        for drawn in range(minimum, draws + 1)
    )
    return sum(outcomes) / math.comb(population, draws)


def compute_share_count(subnode_count: int) -> int:
    """Return the number of holders of each subnode's shares, itself included, among `subnode_count` subnodes."""
    return choose_sharing_parameters(subnode_count)[0]


class Ring:
    """The ring graph and secret-sharing parameters for `subnode_count` subnodes."""

    def __init__(self, subnode_count: int) -> None:
        self.subnode_count = subnode_count
        self.share_count, self.threshold = choose_sharing_parameters(subnode_count)

    def get_share_holders(self, ring_index: int) -> list[int]:
        """Return `ring_index` and its neighbours in ascending order, which is also the order of its shares."""
        return sorted(
            (ring_index + offset - self.share_count // 2) % self.subnode_count for offset in range(self.share_count)
        )

    def can_unmask(self, survivors: Collection[int], participants: Collection[int]) -> bool:
        """Return True if `survivors` can recover the required secrets of `participants` and form a connected graph."""
        for ring_index in participants:
            holder_count = sum(holder in survivors for holder in self.get_share_holders(ring_index))
            if 0 < holder_count < max(self.threshold, MIN_TERM_COUNT):
                return False
        ring_indices = sorted(survivors)
        gaps = [
            (ring_index - ring_indices[index - 1]) % self.subnode_count for index, ring_index in enumerate(ring_indices)
        ]
        return bool(ring_indices) and sum(gap > self.share_count // 2 for gap in gaps) < 2
