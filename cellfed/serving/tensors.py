"""The tensors of the Open Inference Protocol, as JSON or in its binary extension."""

import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from cellfed_core.errors import CellfedError

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
MAX_DIMENSIONS, MAX_STRING_LENGTH = 8, 256
Document = dict[str, Any]


def parse_request(body: bytes, header_length: str | None) -> tuple[Document, dict[str, NDArray[Any]]]:
    """Return the JSON document in `body` and its inputs by name. Binary inputs follow `header_length` bytes."""
    try:
        offset = len(body) if header_length is None else int(header_length)
        document, inputs = orjson.loads(body[:offset]), {}
        for entry in document["inputs"]:
            name, size = str(entry["name"]), (entry.get("parameters") or {}).get("binary_data_size")
            if name in inputs:
                raise CellfedError(f"the request has two inputs named {name[:64]!r}")
            inputs[name] = _parse_tensor(entry, None if size is None else body[offset : offset + size])
            offset += size or 0
    except KeyError as error:
        raise CellfedError(f"the request lacks the key {error}") from None
    except (ValueError, TypeError, AttributeError, OverflowError, struct.error) as error:
        raise CellfedError(f"the request is not a valid inference request: {str(error)[:200]}") from None
    if not inputs:
        raise CellfedError("the request has no inputs")
    return document, inputs


def _parse_tensor(entry: Document, data: bytes | None) -> NDArray[Any]:
    name, datatype, shape = str(entry["name"])[:64], entry["datatype"], entry["shape"]
    if not (0 < len(shape) <= MAX_DIMENSIONS and all(type(size) is int and size > 0 for size in shape)):
        raise CellfedError(f"the shape of {name!r} must have 1 to {MAX_DIMENSIONS} positive sizes")
    if datatype == "BYTES":
        strings = _unpack_strings(data) if data is not None else np.array(entry["data"], object).ravel().tolist()
        if not all(isinstance(string, str) and len(string) <= MAX_STRING_LENGTH for string in strings):
            raise CellfedError(f"the values of {name!r} must be strings of at most {MAX_STRING_LENGTH} characters")
        values = np.array(strings, object)
    elif datatype not in DTYPES:
        raise CellfedError(f"{name!r} has the datatype {datatype!r:.32}; expected BYTES or one of {', '.join(DTYPES)}")
    elif data is not None:
        values = np.frombuffer(bytearray(data), DTYPES[datatype])
    elif DTYPES[datatype].kind == "f":
        values = np.array(entry["data"], DTYPES[datatype])
    elif not np.array_equal(values := np.array(entry["data"], DTYPES[datatype]), np.array(entry["data"], float)):
        raise CellfedError(f"{name!r} has values that are not {datatype}")
    if values.size != math.prod(shape):
        raise CellfedError(f"{name!r} has {values.size} values, but its shape is {shape}")
    return values.reshape(shape)


def _unpack_strings(data: bytes) -> list[str]:
    strings, offset = [], 0
    while offset < len(data):
        end = offset + 4 + struct.unpack_from("<I", data, offset)[0]
        strings.append(data[offset + 4 : end].decode())
        offset = end
    return strings


def encode_response(header: Document, outputs: Mapping[str, tuple[NDArray[Any], bool]]) -> tuple[bytes, int | None]:
    """Return the body for `header` and `outputs`, and the length of its JSON if any output is flagged as binary."""
    entries, chunks = [], []
    for name, (values, is_binary) in outputs.items():
        entry: Document = {"name": name, "datatype": DATATYPES.get(values.dtype, "BYTES"), "shape": values.shape}
        if not is_binary:
            entry["data"] = values.ravel().tolist()
        else:
            chunks.append(_pack_strings(values) if entry["datatype"] == "BYTES" else values.tobytes())
            entry["parameters"] = {"binary_data_size": len(chunks[-1])}
        entries.append(entry)
    document = orjson.dumps(header | {"outputs": entries})
    return b"".join([document, *chunks]), len(document) if chunks else None


def _pack_strings(values: NDArray[Any]) -> bytes:
    strings = (str(value).encode() for value in values.ravel().tolist())
    return b"".join(struct.pack("<I", len(string)) + string for string in strings)
