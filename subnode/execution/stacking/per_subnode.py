"""The fallback for any torch leaf layer in a stack. It is no faster, but allows the other layers to be stacked."""

import torch
from torch import Tensor, nn

from subnode.execution.stacking.batch import StackedBatch, StackedWeights


def apply_per_subnode(layer: nn.Module, batch: StackedBatch, weights: StackedWeights, input: Tensor) -> Tensor:
    """Run `layer` on each subnode's rows of `input` with its `weights`, excluding padding, which BatchNorm counts."""
    is_single = len(batch.row_counts) == 1  # the backward passes of `unbind` and `split` would copy
    outputs, tensors = [], {key: [value.squeeze(0)] if is_single else value.unbind() for key, value in weights.items()}
    blocks = [input] if is_single else input.split(batch.padded_rows)
    for index, (row_count, padded) in enumerate(zip(batch.row_counts, blocks, strict=True)):
        vars(layer).update({key: tensor[index] for key, tensor in tensors.items()})
        padding = batch.padded_rows - row_count
        subnode_outputs = type(layer).forward(layer, padded[:row_count] if padding else padded)
        outputs.append(subnode_outputs)
        if padding:
            outputs.append(subnode_outputs[:1].detach().expand(padding, *subnode_outputs.shape[1:]))
    for key in weights:
        del vars(layer)[key]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
