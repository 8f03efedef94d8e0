"""Multi-head attention for a stack. Only its projections and its dropout differ among subnodes."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from subnode.execution.stacking.batch import StackedBatch, StackedWeights
from subnode.execution.stacking.dense import apply_dense


def apply_attention(
    layer: nn.MultiheadAttention,
    batch: StackedBatch,
    weights: StackedWeights,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Compute unmasked self-attention of `layer` on `query`, with each subnode's `weights` and dropout from `batch`."""
    # An attention mask may cover an entire row, which torch special-cases and the numeric check would not detect.
    is_masked = key_padding_mask is not None or attn_mask is not None or is_causal
    if is_masked or not (query is key is value) or layer.bias_k is not None or layer.add_zero_attn:
        raise NotImplementedError
    rows = query if layer.batch_first else query.transpose(0, 1)
    projected = apply_dense(rows, weights["in_proj_weight"], weights.get("in_proj_bias"))
    head_projections = projected.unflatten(2, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
    queries, keys, values = head_projections.contiguous().unbind()
    attention_weights = (queries / math.sqrt(layer.head_dim) @ keys.mT).softmax(dim=-1)
    if layer.training and layer.dropout:
        attention_weights = batch.apply_dropout(attention_weights, layer.dropout)
    batch.record_width(projected)
    batch.record_width(attention_weights)
    outputs: Tensor = layer.out_proj(torch.matmul(attention_weights, values).transpose(1, 2).flatten(2))
    outputs = outputs if layer.batch_first else outputs.transpose(0, 1)
    return outputs, (
        attention_weights.mean(dim=1) if average_attn_weights else attention_weights
    ) if need_weights else None


def convert_to_batch_first(module: nn.Module) -> None:
    """Make the transformer encoders in `module` batch-first internally, as their stacked layers require."""
    for encoder in module.modules():
        if type(encoder) in (nn.TransformerEncoder, nn.TransformerEncoderLayer):
            layers = [submodule for submodule in encoder.modules() if isinstance(submodule, nn.MultiheadAttention)]
            if not any(layer.batch_first for layer in layers):
                vars(encoder)["forward"] = partial(_forward_batch_first, encoder)
                for layer in layers:
                    layer.batch_first = True


def _forward_batch_first(encoder: nn.Module, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    outputs: Tensor = type(encoder).forward(encoder, src.transpose(0, 1).contiguous(), *args, **kwargs)
    return outputs.transpose(0, 1).contiguous()
