"""The `topk` sparsifier."""

import math

import numpy as np

from cellfed_core.aggregation.compressors.compressor import Compressor, compressors
from cellfed_core.aggregation.compressors.quantizers import BLOCK_SIZE, Int8
from cellfed_core.protocol.layout import Vector


@compressors
class TopK(Compressor):
    """The uint32 indices of the largest fraction `keep` of the values, then those values as in `Int8`."""

    kind = "sparsifier"

    def encode(self, values: Vector, rng: np.random.Generator) -> bytes:
        kept_count = math.ceil(self.keep * len(values))
        indices = np.sort(np.argpartition(np.abs(values), -kept_count)[-kept_count:]).astype(np.uint32)
        return indices.tobytes() + Int8().encode(values[indices], rng)

    def decode(self, data: bytes, count: int) -> Vector:
        block_count = math.ceil(len(data) / (5 * BLOCK_SIZE + 4))  # 5 bytes per value and 4 per block
        indices, values = np.frombuffer(data, np.uint32, (len(data) - 4 * block_count) // 5), np.zeros(count, "f4")
        values[indices] = Int8().decode(data[indices.nbytes :], len(indices))
        return values
