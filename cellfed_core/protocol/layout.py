"""The position of each tensor in a part's flat vector."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import ProtocolError

Vector: TypeAlias = NDArray[Any]
Part: TypeAlias = "pb.Part.ValueType"
Vectors: TypeAlias = dict[Part, Vector]

FEDERATED_PARTS = (pb.PART_WHOLE, pb.PART_GLOBAL_LAYERS, pb.PART_INDIVIDUALIZED_LAYERS)
PERSONALIZED_PARTS = (pb.PART_WHOLE, pb.PART_INDIVIDUALIZED_LAYERS)
MAX_DIMENSIONS = 16
_NUMPY_NAMES = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool", "complex64")
DTYPE_NAMES = (*_NUMPY_NAMES, "bfloat16")


class _DtypeTable(dict[str, np.dtype[Any]]):
    def __missing__(self, name: str) -> np.dtype[Any]:
        import ml_dtypes  # lazy import: only bfloat16 needs it, and it takes almost 1 s

        return self.setdefault(name, np.dtype({"bfloat16": ml_dtypes.bfloat16}[name]))


DTYPES = _DtypeTable({name: np.dtype(name) for name in _NUMPY_NAMES})


class TensorSlot(NamedTuple):
    """One tensor's name, dtype, shape and index range in a flat vector."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    span: slice
    buffer: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def get_view(self, vector: Vector) -> Vector:
        """Return this tensor as a view into the flat `vector`."""
        values = vector[self.span]
        return (values.view(np.result_type(values, "c8")) if self.dtype.kind == "c" else values).reshape(self.shape)


class PartLayout:
    """The layout of one part as a flat vector of `dtype`: the trainable tensors first, then the buffers.

    A complex value occupies two elements, its real and imaginary part.
    """

    def __init__(self, tensors: pb.TensorList) -> None:
        self.tensors = tensors
        self.slots: list[TensorSlot] = []
        self.size = self.trainable_size = 0
        for spec in tensors.tensors:
            if spec.dtype not in DTYPE_NAMES or len(spec.shape) > MAX_DIMENSIONS or max(spec.shape, default=0) >> 40:
                raise ProtocolError(f"tensor {spec.name!r:.80} has an unsupported dtype or shape")
            if not spec.buffer and self.trainable_size < self.size:
                raise ProtocolError(f"trainable tensor {spec.name!r:.80} follows a buffer")
            span = slice(self.size, self.size + math.prod(spec.shape) * (2 if spec.dtype == "complex64" else 1))
            self.slots.append(TensorSlot(spec.name, DTYPES[spec.dtype], tuple(spec.shape), span, spec.buffer))
            self.size = span.stop
            self.trainable_size = self.trainable_size if spec.buffer else span.stop
        dtypes = {slot.dtype for slot in self.slots}
        self.dtype = DTYPES["float64" if DTYPES["float64"] in dtypes else "float32"]
        self.is_plain = dtypes <= {self.dtype}
        self.buffers = [slot for slot in self.slots if slot.buffer]
        self.raw_size, self.buffer_raw_size = compute_raw_size(self.slots), compute_raw_size(self.buffers)
        self._serialized_tensors = tensors.SerializeToString()

    def get_tensor_views(self, vector: Vector) -> dict[str, Vector]:
        """Return a view into `vector` for each tensor, keyed by name."""
        return {slot.name: slot.get_view(vector) for slot in self.slots}

    def flatten_tensors(self, tensors: Mapping[str, Vector]) -> Vector:
        """Copy `tensors`, keyed by name, into a new flat vector."""
        vector = np.empty(self.size, self.dtype)
        for slot in self.slots:
            slot.get_view(vector)[...] = tensors[slot.name].reshape(slot.shape)
        return vector

    def describe_mismatch(self, tensors: pb.TensorList) -> str | None:
        """Describe the first difference between `tensors` and this layout, or return None if they are equal."""
        if tensors.SerializeToString() == self._serialized_tensors or tensors == self.tensors:
            return None
        for actual, expected in zip(tensors.tensors, self.tensors.tensors, strict=False):
            if actual != expected:
                return f"tensor {_format_tensor_spec(actual)} should be {_format_tensor_spec(expected)}"
        return f"{len(tensors.tensors)} tensors instead of {len(self.slots)}"


Layout: TypeAlias = dict[Part, PartLayout]


def _format_tensor_spec(spec: pb.TensorSpec) -> str:
    return f"{spec.name!r:.80} {spec.dtype:.16}{spec.shape[:MAX_DIMENSIONS]}{' (buffer)' * spec.buffer}"


@lru_cache(maxsize=256)
def _get_cached_layout(serialized: bytes) -> PartLayout:
    return PartLayout(pb.TensorList.FromString(serialized))


def parse_layout(headers: Iterable[pb.PartHeader]) -> Layout:
    """Return the layout of each part in `headers`."""
    return {header.part: _get_cached_layout(header.layout.SerializeToString()) for header in headers}


def compute_raw_size(slots: Iterable[TensorSlot]) -> int:
    """Return the uncompressed size of `slots` in bytes."""
    return sum(slot.size * slot.dtype.itemsize for slot in slots)


def iterate_typed_tensors(slots: Iterable[TensorSlot], vector: Vector) -> Iterator[tuple[str, Vector]]:
    """Yield the name and the values in `vector` of each of `slots`, converted to the slot's dtype."""
    for slot in slots:
        values = np.rint(vector[slot.span]).reshape(slot.shape) if slot.dtype.kind in "iub" else slot.get_view(vector)
        yield slot.name, values.astype(slot.dtype, copy=False)


def parse_raw_tensors(slots: Iterable[TensorSlot], data: memoryview) -> Iterator[tuple[TensorSlot, Vector]]:
    """Yield each of `slots` with its tensor, as a view into the uncompressed bytes `data`."""
    offset = 0
    for slot in slots:
        tensor = np.frombuffer(data, slot.dtype, slot.size, offset).reshape(slot.shape)
        offset += tensor.nbytes
        yield slot, tensor


def get_byte_views(arrays: Iterable[Vector]) -> list[memoryview]:
    """Return the bytes of each of `arrays`, without a copy if it is contiguous."""
    return [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays]
