"""Multi-word fixed-point numbers, whose sum can be decoded although masks allow no carry between words.

A value between -1 and 1 is split into signed digits: the first has 30 fractional bits, and each further one has
`digit_bits`. The remaining upper bits of a word absorb the carries. The array holds all first digits, then all second.
"""

import math

import numpy as np

from cellfed_core.privacy.word_encoding import FIXED_POINT_ONE, Words
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector


def create_format(term_count: int, precision_bits: int) -> pb.FixedPointFormat:
    """Return the shortest format in which a sum of `term_count` terms has an error below 2^-precision_bits."""
    carry_bits = term_count.bit_length()
    digit_bits = 32 - carry_bits
    extra_words = math.ceil((precision_bits + carry_bits - math.log2(FIXED_POINT_ONE)) / digit_bits)
    return pb.FixedPointFormat(words_per_value=1 + extra_words, digit_bits=digit_bits)


def encode_digits(values: Vector, format: pb.FixedPointFormat) -> Words:
    """Saturate `values` at -1 and 1, and round them to the last digit."""
    digits = np.empty((format.words_per_value, len(values)), np.int32)
    remainder = np.clip(values, -1, 1) * FIXED_POINT_ONE
    for row in digits:
        row[:] = np.rint(remainder)
        remainder -= row
        remainder *= 2.0**format.digit_bits
    return digits.ravel().view(np.uint32)


def decode_digits(total: Words, format: pb.FixedPointFormat) -> Vector:
    """Decode the word sum `total`, whose terms `encode_digits` produced in `format`."""
    digits = total.view(np.int32).reshape(format.words_per_value, -1)
    values = np.zeros(digits.shape[1])
    for row in digits[::-1]:
        values = values / 2.0**format.digit_bits + row
    return values / FIXED_POINT_ONE
