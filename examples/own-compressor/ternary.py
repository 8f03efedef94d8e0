"""A custom compressor with a variable length: each value becomes -s, 0 or s, and the result is deflated."""

import zlib

import numpy as np

import cellfed


@cellfed.compressor
class Ternary(cellfed.Compressor):
    def encode(self, values, rng):
        is_large = np.abs(values) >= np.abs(values).mean()
        scale = np.float32(np.abs(values[is_large]).mean())
        return scale.tobytes() + zlib.compress((np.sign(values) * is_large).astype(np.int8))

    def decode(self, data, count):
        return np.frombuffer(data, np.float32, 1) * np.frombuffer(zlib.decompress(data[4:]), np.int8)
