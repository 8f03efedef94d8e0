"""Shamir's secret sharing. Every two bytes of a secret are the constant of a polynomial modulo 65,537."""

from collections.abc import Mapping
from functools import lru_cache
from math import prod

import numpy as np

from cellfed_core.privacy import secure_random
from cellfed_core.protocol.layout import Vector

PRIME = 65_537
SECRET_BYTES = 32
SHARE_BYTES = 2 * SECRET_BYTES


def compute_min_threshold(holder_count: int) -> int:
    """Return a majority of `holder_count`, so that two disjoint groups cannot recover both secrets of a subnode."""
    return holder_count // 2 + 1


def split_secret(secret: bytes, holder_count: int, threshold: int | None = None) -> list[bytes]:
    """Split `secret` into `holder_count` shares. Any `threshold` of them, by default a majority, recover it."""
    constants, degree = np.frombuffer(secret, "<u2"), (threshold or compute_min_threshold(holder_count)) - 1
    random_integers = secure_random.draw_integers(degree * len(constants))
    coefficients = (random_integers % PRIME).astype(np.int64).reshape(degree, len(constants))
    shares = _build_vandermonde_matrix(holder_count, degree) @ np.vstack([constants, coefficients]) % PRIME
    return [share.tobytes() for share in shares.astype("<u4")]


def recover_secret(shares: Mapping[int, bytes]) -> bytes:
    """Recover the secret from at least the threshold of `shares`, keyed by their index in `split_secret`'s result."""
    values = np.frombuffer(b"".join(shares.values()), "<u4").reshape(len(shares), -1)
    return bytes((_compute_lagrange_weights(tuple(shares)) @ values % PRIME).astype("<u2"))


@lru_cache(maxsize=64)
def _build_vandermonde_matrix(holder_count: int, degree: int) -> Vector:
    return np.array([[pow(x, n, PRIME) for n in range(degree + 1)] for x in range(1, holder_count + 1)], np.int64)


@lru_cache(maxsize=1024)
def _compute_lagrange_weights(positions: tuple[int, ...]) -> Vector:
    points = [position + 1 for position in positions]
    weights = [
        prod(y for y in points if y != x) * pow(prod(y - x for y in points if y != x), -1, PRIME) for x in points
    ]
    return np.array([weight % PRIME for weight in weights], np.int64)
