"""A stack's batch: the concatenated batches of its subnodes, each padded to the same row count."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

StackedWeights: TypeAlias = Mapping[str, Tensor]
"""A layer's tensors, each with a leading axis of subnodes."""

# Kernel rounding depends on the operands' memory alignment and on the remainder after the last full SIMD vector.
# Padding every subnode's batch and weights makes its result independent of the other subnodes in its stack, so `run`
# and `simulate` are bitwise identical.
PADDING_MULTIPLE = 32
# Dropout draws 16 bits for each value.
DROPOUT_LEVELS = 1 << 16


def round_up_to_padding(count: int) -> int:
    """Round `count` up to a multiple of `PADDING_MULTIPLE`."""
    return math.ceil(count / PADDING_MULTIPLE) * PADDING_MULTIPLE


@dataclass
class StackedBatch:
    """The row counts and random generators of the subnodes in a stack."""

    row_counts: Sequence[int]
    """Each subnode's row count, excluding padding."""
    padded_rows: int
    generators: Sequence[np.random.BitGenerator] = ()
    """One generator per subnode. If empty, dropout is disabled."""
    max_row_width: int = 0
    """The largest number of activations per row in any layer so far."""

    def record_width(self, values: Tensor) -> None:
        """Update `max_row_width` with the number of elements per row of `values`."""
        self.max_row_width = max(self.max_row_width, values.numel() // (len(self.row_counts) * self.padded_rows))

    def apply_dropout(self, values: Tensor, probability: float, shape: Sequence[int] | None = None) -> Tensor:
        """Drop elements of `values` with `probability`, using a mask of `shape`.

        Each subnode's mask is drawn from its separate generator, at a seventh of torch's cost.
        """
        shape = shape or values.shape
        if shape[0] % (len(self.row_counts) * self.padded_rows):
            raise NotImplementedError("the rows are not along the first axis")
        if not self.generators:
            return values
        count = math.prod(shape) // len(self.row_counts)
        drop_threshold = min(round(probability * DROPOUT_LEVELS), DROPOUT_LEVELS - 1)
        random_words = [generator.random_raw(-(-count // 4)) for generator in self.generators[: len(self.row_counts)]]
        is_retained = np.stack(random_words).view(np.uint16)[:, :count] >= np.uint16(drop_threshold)
        mask = torch.from_numpy(is_retained.astype(np.float32)).to(values).view(shape)
        return values * mask.mul_(DROPOUT_LEVELS / (DROPOUT_LEVELS - drop_threshold))
