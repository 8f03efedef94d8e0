"""Secure random numbers from the operating system. The scenario's seed is sent to every subnode, so it is unsafe."""

import os

import numpy as np

from cellfed_core.protocol.layout import Vector


def draw_integers(count: int) -> Vector:
    """Return `count` uniform uint64 values."""
    return np.frombuffer(os.urandom(8 * count), np.uint64)


def draw_uniform(count: int) -> Vector:
    """Return `count` uniform values in the open interval (0, 1)."""
    return ((draw_integers(count) >> 12) + 0.5) / 2**52


def draw_normal(count: int) -> Vector:
    """Return `count` standard normal values, using the Box-Muller transform."""
    return np.asarray(np.sqrt(-2 * np.log(draw_uniform(count))) * np.cos(2 * np.pi * draw_uniform(count)))
