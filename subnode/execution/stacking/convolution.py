"""Convolutions for a stack. Their outputs use the channels-last memory format, which about halves the CPU time."""

from typing import Any

import torch
from torch import Tensor, autograd, nn

from subnode.execution.stacking.batch import PADDING_MULTIPLE, StackedBatch, StackedWeights
from subnode.execution.stacking.dense import apply_dense
from subnode.execution.stacking.per_subnode import apply_per_subnode

MAX_WINDOW_VALUES = 512


class _UnfoldWindows(autograd.Function):
    """Unfolds (rows, length, channels) to (rows, windows, values), with a faster backward pass than `unfold`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, size: int, stride: int) -> Tensor:
        ctx.form = values.shape, size, stride
        return values.contiguous().unfold(1, size, stride).mT.contiguous().flatten(2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        shape, size, stride = ctx.form
        input_gradient, span = gradient.new_zeros(shape), (gradient.shape[1] - 1) * stride + 1
        for offset, offset_gradient in enumerate(gradient.chunk(size, dim=2)):
            input_gradient[:, offset : offset + span : stride] += offset_gradient
        return input_gradient, None, None


class _ToContiguous(autograd.Function):
    """Like `contiguous`, but the backward pass returns the gradient in the input's channels-last format."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return values.contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.movedim(1, -1).contiguous().movedim(-1, 1)


def has_channels_last(values: Tensor) -> bool:
    """Return whether `values` is in the channels-last memory format and not contiguous."""
    return values.dim() > 2 and not values.is_contiguous() and values.movedim(1, -1).is_contiguous()


def make_contiguous(values: Tensor) -> Tensor:
    """Return `values` in contiguous format, which a `view` in the user's code requires."""
    contiguous: Tensor = _ToContiguous.apply(values)  # type: ignore[no-untyped-call]
    return contiguous


def can_use_windows(layer: nn.Conv1d) -> bool:
    """Return whether `layer` can be computed as a dense layer over windows of at most `MAX_WINDOW_VALUES`."""
    is_plain = layer.groups == 1 and layer.dilation == (1,) and layer.padding_mode == "zeros"
    return is_plain and layer.in_channels * layer.kernel_size[0] <= MAX_WINDOW_VALUES


def apply_convolution_1d(layer: nn.Conv1d, batch: StackedBatch, weights: StackedWeights, input: Tensor) -> Tensor:
    """Apply `layer` to `input` as a dense layer over windows; call overhead dominates torch's small convolutions."""
    values, padding = input.mT, layer._reversed_padding_repeated_twice
    values = nn.functional.pad(values, (0, 0, *padding)) if any(padding) else values
    windows = _UnfoldWindows.apply(values, layer.kernel_size[0], layer.stride[0])  # type: ignore[no-untyped-call]
    batch.record_width(windows)
    kernels = weights["weight"].mT.flatten(1)
    aligned = nn.functional.pad(kernels, (0, -kernels.shape[1] % PADDING_MULTIPLE))[:, : kernels.shape[1]]
    return apply_dense(windows, aligned.view(len(kernels), layer.out_channels, -1), weights.get("bias")).mT


def apply_convolution_2d(layer: nn.Conv2d, batch: StackedBatch, weights: StackedWeights, input: Tensor) -> Tensor:
    """Apply `layer` to each subnode's rows of `input` with its `weights`, in the channels-last format."""
    channels_last = torch.channels_last
    # Unlike `contiguous`, `to` also sets the strides that identify the format for a single-channel image.
    layer_outputs = apply_per_subnode(layer, batch, weights, input.to(memory_format=channels_last))
    return layer_outputs.contiguous(memory_format=channels_last)
