"""Subnode selection for a round. A policy is a function from `Candidates` to indices or an `Allocation`."""

import math

import numpy as np

from cellfed_core.errors import CellfedError
from central_node.selection import baselines, channel_aware, efficiency, joint, paoi
from central_node.selection.assignment import solve_assignment
from central_node.selection.candidates import Allocation, Candidates, Indices, Policy, find_top_indices, policies
from central_node.selection.policy_results import SelectionResult, validate_policy_result

__all__ = [
    "Allocation",
    "Candidates",
    "Policy",
    "baselines",
    "channel_aware",
    "efficiency",
    "joint",
    "paoi",
    "policies",
    "select_subnodes",
]

RADIO_POLICIES = ("best_channel", "proportional_fair", "update_aware", "joint")
# For policies that can starve a subnode: the default wait limit, as a multiple of the round-robin period.
MAX_WAIT_FACTOR = 4


def select_subnodes(candidates: Candidates, quorum: int = 1) -> SelectionResult:
    """Run the chosen policy on `candidates`, validate the result, add overdue subnodes and extend it to `quorum`."""
    policy = policies[candidates.settings.policy]
    if not candidates.ids:
        raise CellfedError("there is no subnode to select")
    choice = validate_policy_result(policy(candidates), candidates)
    selected = _extend_to_quorum(
        candidates, _add_overdue_subnodes(candidates, np.array(choice.subnodes)), quorum
    ).tolist()
    blocks = {index: choice.blocks[index] for index in selected if index in choice.blocks}
    if choice.blocks and (added := [index for index in selected if index not in blocks]):
        blocks |= _assign_free_blocks(candidates, added, set(blocks.values()))
    powers_dbm = {index: choice.power_dbm[index] for index in selected if index in choice.power_dbm}
    return SelectionResult(selected, blocks, powers_dbm)


def compute_max_wait_rounds(candidates: Candidates) -> int:
    """Return the maximum number of rounds that any of `candidates` may go unselected; 0 means no limit."""
    settings = candidates.settings
    if settings.max_wait_rounds is not None:
        return settings.max_wait_rounds
    round_robin_period = math.ceil(len(candidates.ids) / max(candidates.limit, 1))
    if settings.policy == "paoi" and settings._limits_paoi_wait:
        # With short transmissions, slow subnodes would rarely train their personalized models.
        return math.ceil(1.5 * round_robin_period)
    could_starve = settings.policy == "deadline" or (settings.policy == "efficiency" and settings.age_weighted)
    return MAX_WAIT_FACTOR * round_robin_period if could_starve else 0


def _assign_free_blocks(candidates: Candidates, added: list[int], used_blocks: set[int]) -> dict[int, int]:
    free_blocks = [block for block in range(candidates.blocks or len(candidates.ids)) if block not in used_blocks]
    if not candidates.require_forecast().has_selective_blocks:
        return dict(zip(added, free_blocks, strict=False))
    _, columns = solve_assignment(-candidates.channel.time_s[np.ix_(added, free_blocks)])
    return {index: free_blocks[column] for index, column in zip(added, columns, strict=True)}


def _add_overdue_subnodes(candidates: Candidates, selected: Indices) -> Indices:
    """Add the overdue subnodes to `selected`. At the block limit, they replace those with the lowest weighted age."""
    if not (wait_limit_rounds := compute_max_wait_rounds(candidates)):
        return selected
    waited_rounds = (candidates.round - 1 - candidates.last_round).astype(np.float64)
    overdue = find_top_indices(waited_rounds, np.flatnonzero(waited_rounds >= wait_limit_rounds), candidates.limit)
    remaining = np.setdiff1d(selected, overdue).astype(np.intp)
    weighted_ages = candidates.weight * candidates.age_s
    return np.union1d(overdue, find_top_indices(weighted_ages, remaining, candidates.limit - len(overdue)))


def _extend_to_quorum(candidates: Candidates, selected: Indices, quorum: int) -> Indices:
    """Extend `selected` to `quorum` by weighted age; a smaller selection would repeat the round indefinitely."""
    if len(selected) >= quorum:
        return selected
    remaining = np.setdiff1d(np.arange(len(candidates.ids)), selected)
    weighted_ages = candidates.weight * candidates.age_s
    return np.union1d(selected, find_top_indices(weighted_ages, remaining, quorum - len(selected)))
