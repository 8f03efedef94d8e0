"""A dense layer for a stack: one batched matrix product that applies each subnode's weights to its rows."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from subnode.execution.stacking.batch import StackedBatch, StackedWeights

CACHE_LINE_VALUES = 16


class _Dense(torch.autograd.Function):
    """A batched linear function whose weight gradient has the weight's memory layout, which makes updates fast."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        outputs = rows.new_empty(*rows.shape[:-1], weight.shape[1])
        subnode_rows, products = (tensor.reshape(len(weight), -1, tensor.shape[-1]) for tensor in (rows, outputs))
        _multiply_batched(subnode_rows, weight.mT, products)
        if bias is not None:
            products += bias[:, None]
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight) = ctx.saved_tensors
        (needs_rows_gradient, needs_weight_gradient, needs_bias_gradient) = ctx.needs_input_grad
        subnode_rows, gradient = (
            tensor.reshape(len(weight), -1, tensor.shape[-1]).contiguous() for tensor in (rows, gradient)
        )
        return (
            _multiply_batched(gradient, weight).view(rows.shape) if needs_rows_gradient else None,
            _compute_weight_gradient(gradient, subnode_rows) if needs_weight_gradient else None,
            gradient.sum(dim=1) if needs_bias_gradient else None,
        )


def _multiply_batched(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `left @ right`. A single column avoids `bmm`, whose rounding would then depend on the stack size."""
    if right.shape[2] == 1:
        return torch.sum(left * right.mT, dim=2, keepdim=True, out=out)
    return torch.bmm(left, right, out=out)


def _compute_weight_gradient(gradient: Tensor, rows: Tensor) -> Tensor:
    """Return the weight gradient, each subnode's part aligned to a cache line, since alignment affects rounding."""
    output_count = gradient.shape[2]
    # Transpose: a matrix product with fewer than CACHE_LINE_VALUES columns is four times slower.
    if rows.shape[2] < CACHE_LINE_VALUES <= output_count:
        return _compute_weight_gradient(rows, gradient).mT
    if padding := -output_count % (CACHE_LINE_VALUES // math.gcd(CACHE_LINE_VALUES, rows.shape[2])):
        return torch.bmm(nn.functional.pad(gradient, (0, padding)).mT, rows)[:, :output_count]
    return torch.bmm(gradient.mT, rows)


def apply_dense(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply each subnode's `weight` (subnodes x outputs x inputs) and `bias` to its block of `rows`."""
    outputs: Tensor = _Dense.apply(rows.contiguous(), weight, bias)  # type: ignore[no-untyped-call]
    return outputs


def apply_linear(layer: nn.Linear, batch: StackedBatch, weights: StackedWeights, input: Tensor) -> Tensor:
    """Apply the stacked `weights` of a linear `layer` to `input`."""
    return apply_dense(input, weights["weight"], weights.get("bias"))
