"""S22: decodes an upload and aligns it to the common layout."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ai_mgmt_node.aggregation.outliers import DecodedUpload
from ai_mgmt_node.models.delivery import DeliveredModel
from ai_mgmt_node.models.variants import Variants
from cellfed_core.aggregation.transforms import transform_model
from cellfed_core.aggregation.transforms.base import Update
from cellfed_core.common.vector_math import compute_distance
from cellfed_core.methods.bundles import MAX_NAME_LENGTH, MODEL, get_bundle_name
from cellfed_core.methods.plain_bundles import decode_plain_bundle
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import EncodedPart, VersionedVector, decode, split_payload
from cellfed_core.protocol.framing import ProtocolError
from cellfed_core.protocol.layout import Part, Vector, Vectors, parse_layout

MAX_PARTS = 256
DeliveryLookup = Callable[[str, Part], DeliveredModel | None]
"""Returns the model delivered to the subnode in this round, by bundle name and part."""


def decode_upload(
    relay: pb.LocalModelRelay,
    payload: memoryview,
    variants: Variants,
    get_delivered_model: DeliveryLookup,
    version: int,
) -> DecodedUpload:
    """Decode the upload in `relay` and `payload` to the common layout of `variants`.

    Differences are resolved with `get_delivered_model` against model `version`. Raises `ProtocolError` if the upload is
    malformed or not finite.
    """
    headers, variant = relay.upload.parts[: MAX_PARTS + 1], relay.variant
    part_keys = {(name, header.part) for header in headers if len(name := get_bundle_name(header)) <= MAX_NAME_LENGTH}
    if not len(part_keys) == len(headers) <= MAX_PARTS:
        raise ProtocolError(f"an upload must hold at most {MAX_PARTS} parts with short names, and each once")
    plain_bundles: dict[str, Any] = {}
    vectors: dict[str, Vectors] = defaultdict(dict)
    sources: dict[str, Vectors] = defaultdict(dict)
    update_norms: list[float] = []
    auxiliary_norms: list[float] = []
    buffer_norms: list[float] = []
    for encoded in split_payload(headers, payload):
        name, part = get_bundle_name(encoded.header), encoded.header.part
        if part == pb.PART_UNSPECIFIED:
            layouts = parse_layout(variants.models[variant].parts) if encoded.header.compression else {}
            received = {part: model.received.vector for part in layouts if (model := get_delivered_model(MODEL, part))}
            plain_bundles[name] = _require_finite(decode_plain_bundle(encoded, layouts, Weights(layouts, received)))
            continue
        if part not in variants.alignments:
            raise ProtocolError("an upload of a part that is not federated")
        alignment, delivered = variants.alignments[part], get_delivered_model(name, part)
        layout = alignment.layouts[variant]
        vector = decode(layout, encoded, _find_difference_base(encoded, get_delivered_model, layout.size, version))
        trainable_count = layout.trainable_size
        base_vector = delivered.received.vector if delivered else np.zeros_like(vector)
        update_norm = compute_distance(vector[:trainable_count], base_vector[:trainable_count])
        (update_norms if delivered else auxiliary_norms).append(update_norm)
        buffer_norms.append(
            compute_distance(vector[trainable_count:], base_vector[trainable_count:]) if layout.buffers else 0.0
        )
        if not math.isfinite(update_norm + buffer_norms[-1]):
            raise ProtocolError("an oversized update" if np.isfinite(vector).all() else "non-finite values")
        if delivered and delivered.exact is not None:
            # apply only the update, excluding the downlink's quantization error
            vector = vector.copy()
            vector[:trainable_count] += delivered.exact[:trainable_count] - base_vector[:trainable_count]
        if delivered and delivered.source is not None:
            sources[name][part] = delivered.source
            if alignment.has_gaps(variant):  # coordinates outside the variant keep their delivered values
                delta = vector - alignment.to_variant_layout(variant, delivered.source)
                vector = delivered.source + alignment.to_common_layout(variant, delta)
        else:
            vector = alignment.to_common_layout(variant, vector)
        vectors[name][part] = vector
    if plain_bundles and plain_bundles.keys() & vectors.keys():
        raise ProtocolError("an upload has two bundles with the same name")

    def build_weights(vectors_by_name: dict[str, Vectors]) -> dict[str, Weights]:
        return {name: Weights(variants.common, part_vectors) for name, part_vectors in vectors_by_name.items()}

    # Weights uploaded in addition to a model, such as gradients, have a different scale, so the looser buffer limit
    # applies to them.
    primary_norms, secondary_norms = (
        (update_norms, auxiliary_norms + buffer_norms) if update_norms else (auxiliary_norms, buffer_norms)
    )
    bundles = plain_bundles | build_weights(vectors)
    return DecodedUpload(
        relay, bundles, build_weights(sources), math.hypot(*primary_norms), math.hypot(*secondary_norms)
    )


def invert_transforms(upload: DecodedUpload, inverses: Sequence[Callable[[Update], None]]) -> DecodedUpload:
    """Return `upload` with the `inverses` of the update transforms applied to its model."""
    if not inverses:
        return upload
    uploaded, base = upload.bundles.get(MODEL), upload.base_weights.get(MODEL)
    if (model := transform_model(inverses, uploaded, base)) is uploaded:
        return upload
    return replace(upload, bundles=upload.bundles | {MODEL: model}, update_norm=(model - base).norm())


def _find_difference_base(
    encoded: EncodedPart, get_delivered_model: DeliveryLookup, size: int, version: int
) -> VersionedVector | None:
    header = encoded.header
    if not header.HasField("base_version"):
        return None
    name = header.base_name if header.HasField("base_name") else get_bundle_name(header)
    if not name:
        return VersionedVector(version, np.zeros(size, np.float32))
    delivered = get_delivered_model(name, header.part)
    return delivered.received if delivered else None


def _require_finite(value: Vector | float | dict[str, Any]) -> Any:
    if not all(np.isfinite(array).all() for array in (value.values() if isinstance(value, dict) else [value])):
        raise ProtocolError("non-finite values")
    return value
