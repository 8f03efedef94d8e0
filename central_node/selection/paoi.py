"""Selection by peak age of information.

Subnodes are ranked by `weight * age / time`. A prefix P of that ranking sets the round duration T. The set Q of other
subnodes that finish within T is added, up to the block limit. The P + Q with the lowest remaining weighted age is
selected. Every P contains the top-ranked subnode, and waiting raises a subnode's rank, so there is no starvation. An
age is reset only if the upload arrives, so it is multiplied by the arrival probability.
"""

import heapq

import numpy as np

from central_node.selection.assignment import assign_blocks
from central_node.selection.candidates import Allocation, Candidates, Floats, Indices, find_top_indices, policies


@policies
def paoi(candidates: Candidates) -> Allocation:
    """Select the subset of `candidates` that minimizes the weighted peak age of information."""
    return assign_blocks(candidates, _minimize_weighted_age(candidates), candidates.weight * candidates.age_s)


def _minimize_weighted_age(candidates: Candidates) -> Indices:
    time_s, limit = candidates.time_s, candidates.limit
    weighted_age = candidates.weight * candidates.age_s * candidates.arrival
    ranking = np.argsort(-weighted_age / time_s, kind="stable")[:limit]

    # A prefix is a candidate when the next subnode would lengthen the round, or when it is the longest allowed.
    longest_s = np.maximum.accumulate(time_s[ranking])
    prefix_lengths = 1 + np.flatnonzero(np.diff(longest_s, append=np.inf))
    round_s = longest_s[prefix_lengths - 1]

    time_order = np.argsort(time_s)
    on_time_counts = np.searchsorted(time_s[time_order], round_s, side="right")
    age_reset = np.cumsum(weighted_age[time_order])[on_time_counts - 1]
    if on_time_counts[-1] > limit:
        age_reset -= _compute_excluded_age(weighted_age, ranking, prefix_lengths, time_order, on_time_counts)
    # The objective, minus the sum of all weighted ages, which is constant.
    best_index = np.argmin(round_s * candidates.weight.sum() - age_reset)

    prefix = ranking[: prefix_lengths[best_index]]
    is_on_time = time_s <= round_s[best_index]
    is_on_time[prefix] = False
    return np.concatenate([prefix, find_top_indices(weighted_age, np.flatnonzero(is_on_time), limit - len(prefix))])


def _compute_excluded_age(
    weighted_age: Floats, ranking: Indices, prefix_lengths: Indices, time_order: Indices, on_time_counts: Indices
) -> list[float]:
    """Return, for each of `prefix_lengths`, the total `weighted_age` of the on-time subnodes that get no block.

    With each longer prefix, more subnodes finish on time and fewer blocks are free. An excluded subnode therefore stays
    excluded until it enters P, so a single pass covers all prefixes.
    """
    # Subnodes are renumbered by ascending weighted age, because a heap of integers is fast.
    age_order = np.argsort(weighted_age)
    age_ranks = np.argsort(age_order)
    ages = weighted_age[age_order].tolist()
    ranked = age_ranks[ranking].tolist()
    arrivals = age_ranks[time_order].tolist()
    on_time_heap: list[int] = []
    in_prefix, excluded = set[int](), set[int]()
    arrived_count, excluded_age, totals = 0, 0.0, []
    for length, count in zip(prefix_lengths.tolist(), on_time_counts.tolist(), strict=True):
        for subnode in ranked[len(in_prefix) : length]:
            in_prefix.add(subnode)
            if subnode in excluded:
                excluded.remove(subnode)
                excluded_age -= ages[subnode]
        for subnode in arrivals[arrived_count:count]:
            heapq.heappush(on_time_heap, subnode)
        arrived_count = count
        while arrived_count - len(excluded) > len(ranked):
            if (youngest := heapq.heappop(on_time_heap)) not in in_prefix:
                excluded.add(youngest)
                excluded_age += ages[youngest]
        totals.append(excluded_age)
    return totals
