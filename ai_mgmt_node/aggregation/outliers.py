"""Detects uploads whose update norm is an outlier."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from cellfed_core.methods.bundles import Bundles
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol import pb

# An update is an outlier if its norm exceeds both this multiple of the median and MAX_BENIGN_NORM_RATIO model norms.
OUTLIER_FACTOR = 10
# A subnode whose labels contradict all other subnodes' has an update norm of about twice the model norm.
MAX_BENIGN_NORM_RATIO = 3
# Buffers hold batch counts and statistics of each subnode's data, so their update norms vary far more.
BUFFER_OUTLIER_FACTOR = 1000
# Without a reference norm, an update norm may be at most this multiple of the model norm.
FIRST_UPDATE_FACTOR = 100


@dataclass(slots=True)
class DecodedUpload:
    """An upload decoded to the common layout, with the weights that it was trained from and its update norms."""

    relay: pb.LocalModelRelay
    bundles: Bundles
    base_weights: dict[str, Weights]
    update_norm: float
    """L2 norm of the change in the trainable weights."""
    buffer_update_norm: float


def find_outlier_updates(
    uploads: Mapping[str, DecodedUpload], model_norm: float, previous_median_norm: float | None
) -> dict[str, str]:
    """Return the rejection reason for each outlier in `uploads`, by subnode id.

    The reference is the low median of the update norms, which is the smaller of two. A single upload is compared with
    `previous_median_norm` or, if that is None, with `model_norm`.
    """
    # an empty upload has norm 0
    update_norms = [upload.update_norm for upload in uploads.values() if upload.update_norm]
    if len(update_norms) > 1:
        median_norm = statistics.median_low(update_norms)
    else:
        median_norm = previous_median_norm or max(model_norm, 1) * FIRST_UPDATE_FACTOR / OUTLIER_FACTOR
    norm_limit = max(MAX_BENIGN_NORM_RATIO * max(model_norm, 1), OUTLIER_FACTOR * median_norm)
    median_buffer_norm = statistics.median_low(upload.buffer_update_norm for upload in uploads.values()) * (
        len(uploads) > 1
    )
    buffer_norm_limit = BUFFER_OUTLIER_FACTOR * max(model_norm, median_buffer_norm, 1)
    return {
        subnode_id: (
            f"an oversized update: {max(upload.update_norm, upload.buffer_update_norm):.3g}, "
            f"where {median_norm:.3g} is typical"
        )
        for subnode_id, upload in uploads.items()
        if upload.update_norm > norm_limit or upload.buffer_update_norm > buffer_norm_limit
    }
