"""Detects a global model that no round has updated."""

from collections.abc import Iterator

import numpy as np

from cellfed_core.coordination.variants.registry import Variant
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import decode, encode, split_payload
from cellfed_core.protocol.layout import Part, PartLayout, Vector, Vectors

# Averaging identical models changes them by rounding only.
RELATIVE_TOLERANCE = 1e-6


def has_initial_part(variant: Variant, model: Vectors) -> bool:
    """Return True if all trainable weights of `model`, or those of a part that subnodes individualize, are initial.

    An unchanged shared part alone is the one that every subnode uses, as when the optimizer leaves it out.
    """
    is_initial: dict[Part, bool] = {}
    for encoded in split_payload(variant.model.parts, variant.load_weights()):
        layout = variant.layout[part := encoded.header.part]
        if part in model and (size := layout.trainable_size):
            is_initial[part] = any(
                np.allclose(model[part][:size], initial[:size], rtol=RELATIVE_TOLERANCE, atol=0)
                for initial in _iterate_delivered_forms(layout, part, decode(layout, encoded))
            )
    return any(is_initial.values()) and (
        all(is_initial.values()) or is_initial.get(pb.PART_INDIVIDUALIZED_LAYERS, False)
    )


def _iterate_delivered_forms(layout: PartLayout, part: Part, vector: Vector) -> Iterator[Vector]:
    """Yield `vector` in each downlink compression, since the saved model is the delivered one."""
    yield vector
    for compression in (pb.COMPRESSION_FLOAT16, pb.COMPRESSION_INT8):
        with np.errstate(all="ignore"):
            decoded = decode(layout, encode(layout, pb.UploadForm(part=part, compression=compression), vector))
        yield decoded
