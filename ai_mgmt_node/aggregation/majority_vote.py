"""Majority vote over uploaded signs, for any method."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash

from ai_mgmt_node.federation.server import Upload
from cellfed_core.aggregation.compressors.sign import compute_majority_vote
from cellfed_core.common.vector_math import compute_weighted_sum
from cellfed_core.methods.bundles import PERSONALIZED
from cellfed_core.methods.weights import Weights


def shift_to_majority_vote(uploads: Sequence[Upload]) -> list[Upload]:
    """Return `uploads` with a common offset for each shared model, which makes their weighted mean the majority vote.

    Each subnode has one vote, and the step is the median magnitude. The differences between uploads are unchanged,
    since personalized methods need them.
    """
    groups, uploads = defaultdict(list), [replace(upload, bundles=dict(upload.bundles)) for upload in uploads]
    for upload in uploads:
        for name in sorted(upload.sent.keys() - {PERSONALIZED}):
            for part, base in upload.sent[name].vectors.items():
                groups[name, part, xxhash.xxh3_128_digest(base.tobytes())].append(upload)
    for (name, part, _), voters in groups.items():
        layout, sample_counts = voters[0][name].layout, np.array([voter.samples for voter in voters])
        count, base = layout[part].trainable_size, voters[0].sent[name].vectors[part]
        updates = [voter[name].vectors[part][:count] - base[:count] for voter in voters]
        scale = float(np.median([np.abs(update).max(initial=0) for update in updates]))
        offset = np.zeros_like(base)
        offset[:count] = compute_majority_vote(sum(map(np.sign, updates), offset[:count]), scale)
        offset[:count] -= compute_weighted_sum(updates, sample_counts / sample_counts.sum())
        for voter in voters:
            voter.bundles[name] |= Weights(layout, {part: voter[name].vectors[part] + offset})
    return uploads
