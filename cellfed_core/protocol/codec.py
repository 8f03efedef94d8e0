"""Encoding of a part's vector as payload bytes: raw or compressed, as weights or as a difference from a base."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cellfed_core.aggregation.compressors import Compressor, compressors
from cellfed_core.common.seeds import create_generator
from cellfed_core.config.schema.federation import LinkDirection
from cellfed_core.errors import CellfedError, describe_error
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import ProtocolError, join_payloads
from cellfed_core.protocol.layout import (
    Part,
    PartLayout,
    Vector,
    get_byte_views,
    iterate_typed_tensors,
    parse_raw_tensors,
)

COMPRESSIONS = {
    "none": pb.COMPRESSION_UNSPECIFIED,
    "float16": pb.COMPRESSION_FLOAT16,
    "int8": pb.COMPRESSION_INT8,
    "topk": pb.COMPRESSION_TOPK,
}
"""The compressors that the protocol identifies by an enum value. All others are sent with their name and settings."""
_NAMES_BY_COMPRESSION = {compression: name for name, compression in COMPRESSIONS.items()}
_DETERMINISTIC, _UNUSED_GENERATOR = (pb.COMPRESSION_FLOAT16, pb.COMPRESSION_INT8), create_generator(0)


class VersionedVector(NamedTuple):
    """A part's flat vector with its model version."""

    version: int
    vector: Vector


class EncodedPart(NamedTuple):
    """A part's header and payload bytes."""

    header: pb.PartHeader
    data: memoryview


def build_upload_form(direction: LinkDirection, part: Part) -> pb.UploadForm:
    """Return the encoding options for `part` from the uplink or downlink settings `direction`."""
    form = direction.individualized_form if part == pb.PART_INDIVIDUALIZED_LAYERS else None
    compression = COMPRESSIONS.get(name := direction.compression, pb.COMPRESSION_REGISTERED)
    upload_form = pb.UploadForm(part=part, compression=compression, keep=direction.keep if name == "topk" else 0)
    if compression == pb.COMPRESSION_REGISTERED:
        upload_form.compressor.CopyFrom(pb.CompressorSpec(name=name, keep=direction.keep, bits=direction.bits or 4))
    upload_form.difference = (form or direction.form) == "difference" or (
        bool(compression) and build_compressor(upload_form).needs_difference
    )
    return upload_form


def build_compressor(message: pb.UploadForm | pb.PartHeader) -> Compressor:
    """Instantiate the compressor that `message` specifies."""
    spec = message.compressor
    compressor_class = compressors[name := _get_compressor_name(message)]
    if not (isinstance(compressor_class, type) and issubclass(compressor_class, Compressor)):
        raise CellfedError(f"compressor {name!r} must be a subclass of cellfed.Compressor")
    compressor, settings = compressor_class(), {"keep": spec.keep or getattr(message, "keep", 0), "bits": spec.bits}
    vars(compressor).update({key: value for key, value in settings.items() if not hasattr(compressor, key)})
    return compressor


def encode(
    layout: PartLayout,
    form: pb.UploadForm,
    vector: Vector,
    version: int = 0,
    base: VersionedVector | None = None,
    seed: int = 0,
) -> EncodedPart:
    """Encode `vector`, which has `layout` and `version`, in `form`. `seed` and `version` seed the compressor.

    If `base` is provided, the trainable tensors are encoded as a difference from it.
    """
    header, count = pb.PartHeader(), layout.trainable_size
    header.CopyFrom(_build_header_template(layout, form.part, version))
    if base is not None or form.compression:
        vector = vector.copy()
    if base is not None:
        vector[:count] -= base.vector[:count]
        header.base_version = base.version
    # Non-finite values are sent raw, since a compressor could hide them from update validation.
    if form.compression and count and np.isfinite(vector[:count]).all():
        arrays = [_compress_values(form, vector[:count], seed, version)]
        arrays += [tensor for _, tensor in iterate_typed_tensors(layout.buffers, vector)]
        header.compression, header.kept_values = form.compression, math.ceil(form.keep * count)
        if form.HasField("compressor"):
            header.compressor.CopyFrom(form.compressor)
    else:
        arrays = [vector] if layout.is_plain else [tensor for _, tensor in iterate_typed_tensors(layout.slots, vector)]
    data = join_payloads(get_byte_views(arrays))
    header.size = len(data)
    return EncodedPart(header, data)


def decode(layout: PartLayout, encoded: EncodedPart, base: VersionedVector | None = None) -> Vector:
    """Decode `encoded` into a vector of `layout`, adding `base` if it is a difference.

    The result may share memory with the payload, so it must not be modified.
    """
    header, data = encoded
    if difference := layout.describe_mismatch(header.layout):
        raise ProtocolError(difference)
    compression = header.compression
    raw_slots, raw_size = (layout.buffers, layout.buffer_raw_size) if compression else (layout.slots, layout.raw_size)
    compressed_size = len(data) - raw_size
    if compressed_size < 0 or (compressed_size and not compression):
        raise ProtocolError(f"{len(data)} bytes of weights instead of {raw_size}")
    is_difference = header.HasField("base_version")
    if is_difference and (base is None or base.version != header.base_version):
        raise ProtocolError(f"a difference from version {header.base_version}, which is not cached")
    if layout.is_plain and not compression and not is_difference:
        vector = np.frombuffer(data, layout.dtype)
        return vector if vector.flags.aligned else vector.copy()
    vector = np.empty(layout.size, layout.dtype)
    with np.errstate(all="ignore"):  # update validation reports non-finite values
        if compression and layout.trainable_size:
            vector[: layout.trainable_size] = _decompress_values(header, data[:compressed_size], layout.trainable_size)
        for slot, tensor in parse_raw_tensors(raw_slots, data[compressed_size:]):
            slot.get_view(vector)[...] = tensor
        if is_difference and base is not None:
            vector[: layout.trainable_size] += base.vector[: layout.trainable_size]
        # Round to the tensors' dtypes, so that a receiver without the base can be sent identical weights.
        return vector if layout.is_plain else layout.flatten_tensors(dict(iterate_typed_tensors(layout.slots, vector)))


def split_payload(headers: Sequence[pb.PartHeader], payload: memoryview) -> Iterator[EncodedPart]:
    """Yield the slice of `payload` that belongs to each of `headers`."""
    headers = headers[:]  # A list iterates three times as fast as a repeated field.
    if sum([header.size for header in headers]) != len(payload):
        raise ProtocolError("the parts' sizes do not add up to the payload")
    offset = 0
    for header in headers:
        yield EncodedPart(header, payload[offset : offset + header.size])
        offset += header.size


def compute_nominal_size(layout: PartLayout, form: pb.UploadForm) -> int:
    """Return the bytes of `layout` in `form` for fixed Gaussian values. Raise if the compressor cannot decode them."""
    if not form.compression:
        return layout.raw_size
    encoded = encode(layout, form, create_generator(0).standard_normal(layout.size, layout.dtype))
    decode_own(layout, encoded)
    return len(encoded.data)


def decode_own(layout: PartLayout, encoded: EncodedPart, base: VersionedVector | None = None) -> Vector:
    """Like `decode`, for bytes that this node has encoded, so that a failure is the compressor's and not a peer's."""
    try:
        return decode(layout, encoded, base)
    except ProtocolError as error:
        raise CellfedError(str(error)) from None


def _get_compressor_name(message: pb.UploadForm | pb.PartHeader) -> str:
    return _NAMES_BY_COMPRESSION.get(message.compression, message.compressor.name[:80])


@lru_cache(maxsize=16)
def _build_header_template(layout: PartLayout, part: Part, version: int) -> pb.PartHeader:
    return pb.PartHeader(part=part, version=version, layout=layout.tensors)


def _compress_values(form: pb.UploadForm, values: Vector, seed: int, version: int) -> Vector:
    try:
        # Seeding a generator takes longer than compressing a small model.
        rng = _UNUSED_GENERATOR if form.compression in _DETERMINISTIC else create_generator(seed, version, form.part)
        with np.errstate(all="ignore"):
            data = build_compressor(form).encode(values, rng)
        return np.frombuffer(data if isinstance(data, bytes) else memoryview(data).tobytes(), np.uint8)
    except Exception as error:
        raise CellfedError(
            f"compressor {_get_compressor_name(form)!r} cannot encode: {describe_error(error)}"
        ) from None


def _decompress_values(header: pb.PartHeader, data: memoryview, count: int) -> Vector:
    try:
        values = np.asarray(build_compressor(header).decode(bytes(data), count))
        if values.size != count or values.dtype.kind not in "biuf":
            raise CellfedError(f"it returned {values.size} values of {values.dtype} instead of {count} real numbers")
    except Exception as error:
        name = _get_compressor_name(header)
        raise ProtocolError(f"compressor {name!r} cannot decode: {describe_error(error)}") from None
    return values.reshape(count)
