"""Per-row noise that a module draws, such as channel noise. In a stack, each subnode has a separate generator."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from subnode.execution.stacking.batch import StackedBatch

# Maps each random function to its uninitialized tensor factory, and to whether it is Gaussian.
RANDOM_FUNCTIONS: dict[Any, tuple[Any, bool]] = {
    torch.randn: (torch.empty, True),
    torch.randn_like: (torch.empty_like, True),
    torch.rand: (torch.empty, False),
    torch.rand_like: (torch.empty_like, False),
}


def make_constant_noise(call: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Return a constant tensor in place of `call(*args, **kwargs)`, for comparing a stack with the plain loop."""
    values: Tensor = RANDOM_FUNCTIONS[call][0](*args, **kwargs)
    return values.fill_(0.25)


def draw_stacked_noise(batch: StackedBatch, call: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Emulate `call(*args, **kwargs)`, drawing each subnode's rows from its generator in `batch`."""
    values, is_gaussian = make_constant_noise(call, args, kwargs), RANDOM_FUNCTIONS[call][1]
    if values.shape[:1] != (len(batch.row_counts) * batch.padded_rows,):
        raise NotImplementedError("the subnodes would share this draw")
    if not batch.generators:
        return values
    parts = torch.view_as_real(values) if values.is_complex() else values
    samples = np.empty((len(batch.row_counts), parts.numel() // len(batch.row_counts)), np.float32)
    for row, generator in zip(samples, map(np.random.Generator, batch.generators), strict=False):
        (generator.standard_normal if is_gaussian else generator.random)(dtype=np.float32, out=row)
    if is_gaussian and values.is_complex():  # the real and imaginary parts each have variance 0.5
        samples *= math.sqrt(0.5)
    parts.copy_(torch.from_numpy(samples).view(parts.shape))
    return values
