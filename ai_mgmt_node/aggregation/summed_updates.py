"""S22 when only the sum of the uploads is received. The method receives the sum as a single upload."""

import numpy as np

from ai_mgmt_node.aggregation.outliers import DecodedUpload
from cellfed_core.errors import CellfedError
from cellfed_core.methods.bundles import MODEL
from cellfed_core.methods.weights import Weights
from cellfed_core.privacy.batch_norm import denormalize_statistics
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import PartLayout, Vector

SUM_SUBNODE_ID = "the sum"
"""Placeholder subnode id of the summed upload."""


def decode_summed_update(summed: pb.SummedUpdate, payload: memoryview, model: Weights, variant: str) -> DecodedUpload:
    """Return an upload of `variant` equal to `model` plus the float64 update in `payload`, described by `summed`."""
    update, expected_size = np.frombuffer(payload, np.float64), sum(len(vector) for vector in model.vectors.values())
    if len(update) != expected_size or not np.isfinite(update).all():
        raise CellfedError(f"the sum of the uploads must be {expected_size} finite values")
    vectors, offset = {}, 0
    for part, old_vector in sorted(model.vectors.items()):
        part_update = update[offset : offset + len(old_vector)]
        if summed.whole_model:
            part_update = part_update - old_vector
        if summed.normalized_statistics:
            denormalize_statistics(model.layout[part], old_vector, part_update := part_update.copy())
        vectors[part] = _apply_update(model.layout[part], old_vector, part_update, summed.whole_buffers)
        offset += len(old_vector)
    updated_model = Weights(model.layout, vectors)
    summed_upload = pb.LocalModelUpload(sample_count=summed.samples)
    relay = pb.LocalModelRelay(subnode=SUM_SUBNODE_ID, variant=variant, upload=summed_upload)
    return DecodedUpload(relay, {MODEL: updated_model}, {MODEL: model}, (updated_model - model).norm(), 0.0)


def _apply_update(layout: PartLayout, old_vector: Vector, update: Vector, whole_buffers: bool) -> Vector:
    """Return `old_vector + update`, keeping the old value of any running variance that noise made non-positive."""
    updated_vector: Vector = (old_vector + update).astype(old_vector.dtype)
    if whole_buffers:
        updated_vector[layout.trainable_size :] = update[layout.trainable_size :]
    for slot in layout.buffers:
        if slot.name.endswith("running_var"):
            updated_values = updated_vector[slot.span]
            updated_vector[slot.span] = np.where(updated_values > 0, updated_values, old_vector[slot.span])
    return updated_vector
