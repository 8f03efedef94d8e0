"""The stacked forward function of each torch layer type.

Each takes the layer, the batch, the layer's tensors for every subnode, and then the layer's forward arguments.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from subnode.execution.stacking.attention import apply_attention
from subnode.execution.stacking.batch import StackedBatch, StackedWeights
from subnode.execution.stacking.convolution import apply_convolution_1d, apply_convolution_2d, can_use_windows
from subnode.execution.stacking.dense import apply_linear
from subnode.execution.stacking.per_subnode import apply_per_subnode
from subnode.execution.stacking.recurrent import apply_recurrent

StackedForward = Callable[..., Any]


def find_stacked_forward(layer: nn.Module) -> StackedForward | None:
    """Return the stacked forward function for `layer`, or None for a custom or container layer."""
    if type(layer) is nn.Conv1d and can_use_windows(layer):
        return apply_convolution_1d
    is_torch_layer = type(layer).__module__.startswith("torch.nn.modules.")
    is_leaf_layer = (
        is_torch_layer and not any(layer.children()) and not isinstance(layer, nn.ParameterList | nn.ParameterDict)
    )
    return _STACKED_FORWARDS.get(type(layer), apply_per_subnode if is_leaf_layer else None)


def apply_layer_norm(layer: nn.LayerNorm, batch: StackedBatch, weights: StackedWeights, input: Tensor) -> Tensor:
    """Normalize `input` as `layer` does, then apply each subnode's scale and bias from `weights`."""
    weight, shape = weights["weight"], layer.normalized_shape
    values = nn.functional.layer_norm(input, shape, eps=layer.eps).reshape(len(weight), -1, *shape) * weight[:, None]
    return (values.add_(weights["bias"][:, None]) if "bias" in weights else values).reshape(input.shape)


_STACKED_FORWARDS: dict[type, StackedForward] = {
    nn.Linear: apply_linear,
    nn.modules.linear.NonDynamicallyQuantizableLinear: apply_linear,
    nn.LayerNorm: apply_layer_norm,
    nn.Conv2d: apply_convolution_2d,
    nn.GRU: apply_recurrent,
    nn.LSTM: apply_recurrent,
    nn.MultiheadAttention: apply_attention,
}
