"""The compressor interface and registry."""

from typing import ClassVar, Literal

import numpy as np

from cellfed_core.common.registry import Registry
from cellfed_core.protocol.layout import Vector


class Compressor:
    """Encodes a flat vector as bytes of any length. Each call gets a new instance."""

    keep: float
    bits: int
    """The link settings `keep` and `bits`, unless a subclass defines attributes with these names."""

    kind: ClassVar[Literal["quantizer", "sparsifier", "linear", "other"]] = "other"
    """A quantizer rounds each value to `bit_width` bits. The encodings of a linear compressor can be summed."""
    needs_difference: ClassVar[bool] = True
    """Whether it is too lossy for weights, so that differences are sent whatever `form` is."""
    error_feedback: ClassVar[bool] = True
    """Whether the compression error of an uploaded difference is added to the next."""
    majority_vote: ClassVar[bool] = False
    """Whether the server aggregates the updates by `compute_majority_vote` instead of their mean."""

    @property
    def bit_width(self) -> int | None:
        """A quantizer's bits per value, excluding scales."""
        return None

    def encode(self, values: Vector, rng: np.random.Generator) -> bytes:
        """Encode the finite `values`. `rng` is seeded by the run's seed, the sender, the round and the bundle."""
        raise NotImplementedError("a compressor must define `encode`")

    def decode(self, data: bytes, count: int) -> Vector:
        """Return the `count` values that `data` encodes."""
        raise NotImplementedError("a compressor must define `decode`")


compressors: Registry[type[Compressor]] = Registry("compressor", ["none"], normalize_name=str.lower)
