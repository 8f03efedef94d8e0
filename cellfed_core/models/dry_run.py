"""A training-mode forward pass through a copy of a module, to detect its side effects and its last layer."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cellfed_core.models.copying import copy_module
from cellfed_core.models.forward_adapter import ForwardAdapter, get_main_output
from cellfed_core.models.randomness import get_generator_states, use_seeded_generators
from cellfed_core.models.tensors import Nested, map_nested


class DryRun(NamedTuple):
    """The observations from one training-mode forward pass."""

    last_weight: str
    """The name of the trainable tensor that was used last."""
    changed_tensors: frozenset[str]
    """The names of the tensors that the forward pass modified."""
    draws_random: bool


def perform_dry_run(module: nn.Module, forward_adapter: ForwardAdapter, rows: Nested) -> DryRun:
    """Run a copy of `module` on `rows` through `forward_adapter`, and return the observations.

    Errors are suppressed: a module that fails in training mode fails again in its round, which shows the traceback.
    """
    for example in (rows, map_nested(torch.zeros_like, rows)):
        with suppress(Exception), use_seeded_generators(0):
            return _run_training_pass(copy_module(module), forward_adapter, map_nested(torch.clone, example))
    trainable_names = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    return DryRun(trainable_names[-1], frozenset(), True)


def _run_training_pass(module: nn.Module, forward_adapter: ForwardAdapter, rows: Nested) -> DryRun:
    trainable = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    with torch.no_grad():  # simulate an optimizer step, so that a moving average of the weights changes
        for weight in trainable.values():
            weight.mul_(1.01)
    state_before = {name: tensor.clone() for name, tensor in module.state_dict().items() if name not in trainable}
    initial_rng_states = get_generator_states()
    outputs = forward_adapter(module, rows)
    state_after = module.state_dict()
    changed_tensors = frozenset(
        name for name, tensor in state_before.items() if not torch.equal(tensor, state_after[name])
    )
    # Use only the main output: an auxiliary head may run later, but does not affect the prediction.
    use_order = _find_weight_use_order(get_main_output(outputs))
    last_weight = max(reversed(trainable), key=lambda name: use_order.get(id(trainable[name]), -1))
    return DryRun(last_weight, changed_tensors, initial_rng_states != get_generator_states())


def _find_weight_use_order(output: Tensor) -> dict[int, int]:
    """Map the id of each weight that `output` depends on to the autograd sequence number of its last use."""
    use_order: dict[int, int] = {}
    pending: list[Any] = [output.grad_fn] if output.grad_fn else []
    visited = set(pending)
    while pending:
        node = pending.pop()
        for input_node, _ in node.next_functions:
            if hasattr(input_node, "variable"):
                use_order[id(input_node.variable)] = max(use_order.get(id(input_node.variable), 0), node._sequence_nr())
            elif input_node is not None and input_node not in visited:
                visited.add(input_node)
                pending.append(input_node)
    return use_order
