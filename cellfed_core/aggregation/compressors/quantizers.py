"""Compressors that round every value: `float16`, `int8`, `huffman` and `qsgd`."""

import math
import zlib

import numpy as np

from cellfed_core.aggregation.compressors.compressor import Compressor, compressors
from cellfed_core.protocol.layout import Vector

BLOCK_SIZE = 256


@compressors
class Float16(Compressor):
    """Half precision."""

    kind, bit_width, needs_difference = "quantizer", 16, False

    def encode(self, values: Vector, rng: np.random.Generator) -> bytes:
        return values.astype(np.float16).tobytes()

    def decode(self, data: bytes, count: int) -> Vector:
        return np.frombuffer(data, np.float16)


@compressors
class Int8(Compressor):
    """A float32 scale for each block, then an int8 for each value."""

    kind, needs_difference = "quantizer", False

    @property
    def bit_width(self) -> int:
        return 8

    def encode(self, values: Vector, rng: np.random.Generator) -> bytes:
        scales, levels = _normalize_blocks(values, 2 ** (self.bit_width - 1) - 1)
        return scales.tobytes() + np.rint(levels, out=levels).astype(np.int8).tobytes()

    def decode(self, data: bytes, count: int) -> Vector:
        scales, offset = _read_scales(data, count)
        return np.frombuffer(data, np.int8, offset=offset).reshape(count) * scales


@compressors
class Huffman(Int8):
    """`Int8` with only the levels of `bits` bits, in a Huffman-coded zlib stream."""

    needs_difference = True

    @property
    def bit_width(self) -> int:
        return self.bits

    def encode(self, values: Vector, rng: np.random.Generator) -> bytes:
        coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        return coder.compress(super().encode(values, rng)) + coder.flush()

    def decode(self, data: bytes, count: int) -> Vector:
        return super().decode(zlib.decompressobj().decompress(data, max_length=5 * count + 1), count)


@compressors
class Qsgd(Compressor):
    """Unbiased stochastic rounding: a float32 scale for each block, then `bits` packed bits for each value.

    Alistarh et al., "QSGD: Communication-Efficient SGD via Gradient Quantization and Encoding", NeurIPS 2017.
    Blocks are scaled by their maximum. Error feedback would amplify the rounding noise at 2 bits.
    """

    kind, error_feedback = "quantizer", False

    @property
    def bit_width(self) -> int:
        return self.bits

    def encode(self, values: Vector, rng: np.random.Generator) -> bytes:
        scales, levels = _normalize_blocks(values, max_level := 2 ** (self.bits - 1) - 1)
        codes = np.clip(np.floor(levels + rng.random(len(values))) + max_level, 0, 2 * max_level).astype(np.uint8)
        bits = np.unpackbits(codes[:, None], axis=1, count=self.bits, bitorder="little")
        return scales.tobytes() + np.packbits(bits, bitorder="little").tobytes()

    def decode(self, data: bytes, count: int) -> Vector:
        scales, offset = _read_scales(data, count)
        bits = np.unpackbits(np.frombuffer(data, np.uint8, offset=offset), bitorder="little")[: count * self.bits]
        codes = np.packbits(bits.reshape(count, self.bits), axis=1, bitorder="little")[:, 0]
        return np.asarray(scales * (codes.astype(np.float32) - (2 ** (self.bits - 1) - 1)))


def _normalize_blocks(values: Vector, max_level: int) -> tuple[Vector, Vector]:
    """Return the scale of each block, and `values` divided by it, which lie within ±`max_level`."""
    blocks = np.zeros((math.ceil(len(values) / BLOCK_SIZE), BLOCK_SIZE), np.float32)
    blocks.reshape(-1)[: len(values)] = values
    scales = np.abs(blocks).max(axis=1) / np.float32(max_level)
    blocks /= np.where(scales > 0, scales, np.float32(1))[:, None]
    return scales, blocks.reshape(-1)[: len(values)]


def _read_scales(data: bytes, count: int) -> tuple[Vector, int]:
    """Return the scale of each of `count` values, and the offset in `data` at which the scales end."""
    scales = np.frombuffer(data, np.float32, math.ceil(count / BLOCK_SIZE))
    return np.repeat(scales, BLOCK_SIZE)[:count], scales.nbytes
