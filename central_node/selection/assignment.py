"""Matches subnodes to resource blocks by the Hungarian algorithm."""

import numpy as np

from central_node.selection.candidates import Allocation, Candidates, Floats, Indices, find_top_indices

# Among assignments of equal value, the faster one is preferred by this fraction of the largest value.
TIE_BREAK_FRACTION = 1e-9


def solve_assignment(value: Floats) -> tuple[Indices, Indices]:
    """Return the rows (ascending) and columns that maximize the sum of `value`, by the Hungarian algorithm.

    Raises ValueError if every assignment includes a pair at -inf.
    """
    from scipy.optimize import linear_sum_assignment  # lazy import: runs without block assignment skip it

    rows, columns = linear_sum_assignment(value, maximize=True)
    return rows, columns


def select_best_pairs(candidates: Candidates, value: Floats, count: int) -> Allocation:
    """Return the `count` pairs of subnode and block with the largest sum of `value` (shape: subnodes x blocks)."""
    if not candidates.require_forecast().has_selective_blocks:
        return Allocation(find_top_indices(value[:, 0], np.arange(len(value)), count))
    # Dummy rows, with a higher value than any subnode, are assigned the blocks that must stay unused.
    spare_block_count = value.shape[1] - count if count < min(value.shape) else 0
    spare_rows = np.full((spare_block_count, value.shape[1]), 2 * np.abs(value).max() + 1)
    rows, columns = solve_assignment(np.vstack([value, spare_rows]))
    return Allocation(rows[rows < len(value)], columns[rows < len(value)])


def assign_blocks(candidates: Candidates, selected: Indices, utility: Floats) -> Allocation:
    """Assign blocks to the `selected` subnodes to maximize the expected `utility` received per second of the round.

    The Hungarian assignment is optimal under a given time limit, so the limit is lowered until it is infeasible.
    """
    if not (candidates.forecast and candidates.forecast.has_selective_blocks):
        return Allocation(selected)
    channel = candidates.forecast.default_channel
    time_s, expected_utility = channel.time_s[selected], utility[selected, None] * channel.arrival[selected]
    value = expected_utility / (expected_utility.max() or 1.0) - TIE_BREAK_FRACTION * time_s / time_s.max()
    best_blocks, best_rate, limit_s = None, -1.0, np.inf
    while True:
        try:
            pairs = solve_assignment(np.where(time_s < limit_s, value, -np.inf))
        except ValueError:
            return Allocation(selected, best_blocks)
        limit_s = time_s[pairs].max()
        if (rate := expected_utility[pairs].sum() / limit_s) > best_rate:
            best_blocks, best_rate = pairs[1], rate
