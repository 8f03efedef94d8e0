"""Selection by learning efficiency: the set with the largest `sqrt(sum of utilities) / maximum time_s`."""

import heapq

import numpy as np

from central_node.selection.assignment import assign_blocks
from central_node.selection.candidates import Allocation, Candidates, Floats, Indices, find_top_indices, policies
from central_node.selection.genetic import solve_genetically


@policies
def efficiency(candidates: Candidates) -> Allocation:
    """Select the subset of `candidates` with the highest learning efficiency, using `selection.solver`."""
    settings, utility = candidates.settings, compute_utility(candidates)
    if settings.solver == "genetic":
        selected = solve_genetically(
            utility * candidates.arrival, candidates.time_s, candidates.limit, settings, candidates.rng
        )
    else:
        selected = solve_exactly(utility * candidates.arrival, candidates.time_s, candidates.limit)
    return assign_blocks(candidates, selected, utility)


def compute_utility(candidates: Candidates) -> Floats:
    """Return the utility of each of `candidates`: its sample count, or 1 in a task without rows.

    With `selection.age_weighted`, it is multiplied by `weight * age_s`.
    """
    samples = candidates.samples if candidates.samples.any() else np.ones(len(candidates.ids))
    return samples * candidates.weight * candidates.age_s if candidates.settings.age_weighted else samples


def solve_exactly(utility: Floats, time_s: Floats, limit: int) -> Indices:
    """Return the at most `limit` indices that maximize the learning efficiency of `utility` and `time_s`.

    Under any time limit the optimal set is the top `limit` by utility, so one pass in time order covers all limits.
    """
    time_order = np.argsort(time_s)
    gains = utility[time_order]
    top_gains_heap = np.sort(gains[:limit]).tolist()
    gains[limit:] -= [heapq.heappushpop(top_gains_heap, gain) for gain in gains[limit:].tolist()]
    round_s = time_s[time_order[np.argmax(np.sqrt(np.cumsum(gains)) / time_s[time_order])]]
    return find_top_indices(utility, np.flatnonzero(time_s <= round_s), limit)
