"""A selection policy: in each round, train the third of the subnodes that has waited for the most rounds."""

import math

import numpy as np

import cellfed


@cellfed.policy
def take_turns(candidates: cellfed.Candidates) -> np.ndarray:
    selected_count = min(math.ceil(len(candidates.ids) / 3), candidates.limit)
    return np.argsort(candidates.last_round, kind="stable")[:selected_count]
