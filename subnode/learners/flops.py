"""Counts floating-point operations, from which the radio model derives computing time and energy."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from cellfed_core.models.network import Network
from cellfed_core.models.randomness import use_seeded_generators
from cellfed_core.models.tensors import map_nested

# A multiplication and an addition for each of the output, the input gradient and the weight gradient.
FLOPS_PER_DENSE_PARAMETER = 6


def _count_recurrent_flops(inputs: Tensor, weights: Sequence[Tensor]) -> int:
    return 2 * (inputs.numel() // inputs.shape[-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _count_attention_flops(query: Tensor, key: Tensor, value: Tensor) -> int:
    return 2 * (query.numel() // query.shape[-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


# The fused kernels for which torch has no formula. A backward pass costs two forward passes.
FUSED_KERNEL_FLOPS: dict[str, Callable[[Sequence[Any]], int]] = {
    "mkldnn_rnn_layer": lambda args: _count_recurrent_flops(args[0], args[1:3]),
    "mkldnn_rnn_layer_backward": lambda args: 2 * _count_recurrent_flops(args[0], args[1:3]),
    "_cudnn_rnn": lambda args: _count_recurrent_flops(args[0], args[1]),
    "_cudnn_rnn_backward": lambda args: 2 * _count_recurrent_flops(args[0], args[1]),
    "_scaled_dot_product_flash_attention_for_cpu": lambda args: _count_attention_flops(*args[:3]),
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda args: 2 * _count_attention_flops(*args[1:4]),
}


class FlopCounter(TorchDispatchMode):
    """Counts matrix products, convolutions, recurrent layers and attention, and one operation per pointwise result."""

    flop_count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operator = func(*args, **(kwargs or {})), func.overloadpacket
        if operator in flop_registry:
            self.flop_count += flop_registry[operator](*args, **(kwargs or {}), out_val=result)
        elif operator.__name__ in FUSED_KERNEL_FLOPS:
            self.flop_count += FUSED_KERNEL_FLOPS[operator.__name__](args)
        elif torch.Tag.pointwise in func.tags and isinstance(result, Tensor):
            self.flop_count += result.numel()
        return result


_flop_counts: WeakKeyDictionary[Network, int] = WeakKeyDictionary()


def count_flops_per_sample(network: Network, public_shape: Sequence[int] | None = None) -> int:
    """Return the operations of a forward and a backward pass of `network`, per row.

    The input is the network's example. With `public_shape`, it is rows of ones with that shape, so that the count
    depends on no subnode's rows. A module that rejects the input is counted as if its layers were dense.
    """
    if network not in _flop_counts:
        try:
            _flop_counts[network] = max(_measure_flops(network, public_shape), 1)
        except Exception:
            parameter_count = sum(parameter.numel() for parameter in network.module.parameters())
            _flop_counts[network] = FLOPS_PER_DENSE_PARAMETER * parameter_count
    return _flop_counts[network]


def _measure_flops(network: Network, public_shape: Sequence[int] | None) -> int:
    inputs = map_nested(torch.clone, network.example)
    row_count = len(next(leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)))
    if public_shape is not None:
        inputs = inputs.new_ones((row_count, *public_shape))
    with use_seeded_generators(0), torch.enable_grad():
        replica, counter = network.create_replica(), FlopCounter()  # type: ignore[no-untyped-call]
        parameters = [parameter for parameter in replica.module.parameters() if parameter.requires_grad]
        with counter:
            outputs = tree_leaves(replica.forward_adapter(replica.module, inputs))
            sums = [output.sum() for output in outputs if isinstance(output, Tensor) and output.requires_grad]
            torch.autograd.grad(sums, parameters, allow_unused=True)
    return counter.flop_count // row_count
