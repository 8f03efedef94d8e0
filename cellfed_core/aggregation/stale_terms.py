"""`privacy.epsilon` under buffered timing: converts a term from an earlier sum's format to the current one."""

import math
from copy import copy

import numpy as np

from cellfed_core.aggregation.transforms.base import SumPlan, Update
from cellfed_core.aggregation.transforms.fixed_point import BoundedFixedPoint
from cellfed_core.aggregation.transforms.quantization import Quantization
from cellfed_core.config import Scenario
from cellfed_core.privacy.updates import VOTE_FRACTION, ClippedUpdate
from cellfed_core.protocol import pb


def compute_staleness_weight(staleness: int) -> float:
    """Return the scale factor of an update that is `staleness` versions old."""
    return 1 / math.sqrt(1 + staleness)


def convert_term(update: Update, term: pb.TermInstruction, staleness: int, scenario: Scenario, plan: SumPlan) -> None:
    """Encode the words of `update` again for `term`, weighted by `staleness`.

    They are encoded as on a subnode, so the sensitivity bound of `term`, times that weight, holds for any input.
    """
    encoding = (Quantization if term.quantization.lane_count else BoundedFixedPoint)(scenario)
    codec, old_term = ClippedUpdate(update.sections), update.term
    encoding.plan, plan.value_count = plan, codec.size
    encoding.invert(update)
    change, votes = codec.decode_update_and_votes(update.vector / old_term.share, old_term.clip_norms)
    update.vector = codec.build_clipped_vector(change, term.clip_norms)
    # A vote refers to the norm before any clipping, which `change` no longer has.
    votes = np.clip(votes + np.log(np.divide(old_term.clip_norms, term.clip_norms)), -1, 1)
    update.vector[-len(votes) :] = votes * math.sqrt(VOTE_FRACTION)
    update.term = copy(term)
    update.term.share = update.weight = term.share * compute_staleness_weight(staleness)
    encoding.apply(update)
