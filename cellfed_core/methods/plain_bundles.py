"""Encoding of the bundles that are not `Weights`.

A float tensor with the name and shape of one of the model's trainable tensors is compressed. The others may be counts
or statistics that a method needs exactly, so they follow raw.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cellfed_core.common.vector_math import compute_distance
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import EncodedPart, VersionedVector, build_compressor, decode, decode_own, encode
from cellfed_core.protocol.framing import ProtocolError
from cellfed_core.protocol.layout import (
    Layout,
    PartLayout,
    Vector,
    get_byte_views,
    iterate_typed_tensors,
    parse_raw_tensors,
)


def encode_plain_bundle(
    value: Vector | dict[str, Vector],
    version: int,
    form: pb.UploadForm,
    layout: Layout,
    model: Mapping[str, Vector],
    residual: Vector | None = None,
    seed: int = 0,
) -> tuple[EncodedPart, Vector | None]:
    """Encode `value`, an array or a dict of arrays, and return it with the residual for the next call, if any.

    The tensors that `layout` has are compressed in `form`. A difference is from the nearer of zero and the `model` that
    both nodes hold. Without that base, a compressor that needs one is replaced by int8.
    """
    tensors = value if isinstance(value, dict) else {"": value}
    specs = [pb.TensorSpec(name=name, dtype=array.dtype.name, shape=array.shape) for name, array in tensors.items()]
    compressed, raw = _split_specs(specs, layout if form.compression else {})
    header, data, new_residual = pb.PartHeader(version=version), memoryview(b""), None
    vector, base = compressed.flatten_tensors(tensors), None
    if not (compressed.size and np.isfinite(vector).all()):
        _, raw = _split_specs(specs, {})
    else:
        if form.difference and all(slot.name in model for slot in compressed.slots):
            weights = compressed.flatten_tensors(model)
            is_near_model = compute_distance(vector, weights) < compute_distance(vector)
            base = VersionedVector(version - 1, weights if is_near_model else np.zeros_like(vector))
            vector += residual if residual is not None and len(residual) == len(vector) else 0
        elif build_compressor(form).needs_difference:
            form = pb.UploadForm(compression=pb.COMPRESSION_INT8)
        header, data = encoded = encode(compressed, form, vector, version, base, seed)
        if base:
            header.base_name = "model" if is_near_model else ""
            new_residual = (
                vector - decode_own(compressed, encoded, base) if build_compressor(form).error_feedback else None
            )
    data = memoryview(b"".join([data, *get_byte_views(tensors[slot.name] for slot in raw.slots)]))
    header.part, header.size = pb.PART_UNSPECIFIED, len(data)
    header.layout.CopyFrom(pb.TensorList(tensors=specs))
    return EncodedPart(header, data), new_residual


def decode_plain_bundle(encoded: EncodedPart, layout: Layout, model: Mapping[str, Vector]) -> Any:
    """Decode `encoded` with the sender's `layout` and `model`. A 0-dimensional array becomes a Python number."""
    header, data = pb.PartHeader.FromString(encoded.header.SerializeToString()), encoded.data
    specs = encoded.header.layout.tensors
    compressed, raw = _split_specs(list(specs), layout if header.compression else {})
    if (offset := len(data) - raw.raw_size) < 0 or (offset and not compressed.size):
        raise ProtocolError(f"{len(data)} bytes of tensors instead of {raw.raw_size}")
    try:
        arrays = {slot.name: tensor for slot, tensor in parse_raw_tensors(raw.slots, data[offset:])}
        base = compressed.flatten_tensors(model) if header.base_name else np.zeros(compressed.size, compressed.dtype)
    except ValueError:
        raise ProtocolError("a tensor with an impossible shape") from None
    except KeyError:
        raise ProtocolError("a difference from tensors that were not delivered") from None
    header.layout.CopyFrom(compressed.tensors)
    vector = decode(compressed, EncodedPart(header, data[:offset]), VersionedVector(header.base_version, base))
    arrays |= dict(iterate_typed_tensors(compressed.slots, vector))
    tensors = {spec.name: array.copy() if (array := arrays[spec.name]).ndim else array.item() for spec in specs}
    return tensors[""] if tensors.keys() == {""} else tensors


def _split_specs(specs: list[pb.TensorSpec], layout: Layout) -> tuple[PartLayout, PartLayout]:
    """Return the layouts of the compressible `specs`, each name at most once, and of the others."""
    shapes = {slot.name: slot.shape for part in layout.values() for slot in part.slots if not slot.buffer}
    compressed, raw = pb.TensorList(), pb.TensorList()
    for spec in specs:
        is_compressible = "float" in spec.dtype and not spec.buffer and shapes.pop(spec.name, None) == tuple(spec.shape)
        (compressed if is_compressible else raw).tensors.append(spec)
    return PartLayout(compressed), PartLayout(raw)
