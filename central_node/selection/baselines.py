"""Baseline selection policies: all subnodes, a random subset, and a deadline that excludes stragglers."""

import numpy as np

from central_node.selection.candidates import Candidates, Indices, compute_selection_size, policies


@policies.named("all")
def select_all(candidates: Candidates) -> Indices:
    """Select all `candidates`, or rotate through them in round-robin order if there are fewer blocks."""
    return _select_round_robin(candidates, np.arange(len(candidates.ids)))


@policies
def random(candidates: Candidates) -> Indices:
    """Select `selection.fraction` of `candidates` uniformly at random."""
    return candidates.rng.choice(len(candidates.ids), compute_selection_size(candidates), replace=False)


@policies
def deadline(candidates: Candidates) -> Indices:
    """Select the `candidates` that meet `selection.deadline_s`. If none does, the deadline is the smallest `time_s`."""
    deadline_s = candidates.settings.deadline_s or np.median(candidates.time_s)
    meets_deadline = candidates.time_s <= max(deadline_s, candidates.time_s.min())
    return _select_round_robin(candidates, np.flatnonzero(meets_deadline))


def _select_round_robin(candidates: Candidates, eligible: Indices) -> Indices:
    """Return the least recently selected of `eligible`. Ties rotate, since id order would favour the first ids."""
    previous_round_count = candidates.round - 1 + candidates.lost_rounds
    queue_index = (eligible - previous_round_count * candidates.limit) % len(candidates.ids)
    return eligible[np.lexsort((queue_index, candidates.last_round[eligible]))[: candidates.limit]]
