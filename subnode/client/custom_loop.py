"""The modules that one call of a method's hook has created, and the batches for its training loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from cellfed_core.config.schema.learning import Training
from cellfed_core.methods.plain_loop import PlainLoop
from cellfed_core.protocol.layout import Vectors
from subnode.client.pass_counter import PassCounter
from subnode.execution.optimizers import Parameters, create_optimizer


class ModuleCopies:
    """The loops behind the results of `local.module`. Their passes are reported to `record_passes`."""

    def __init__(self, record_passes: Callable[[int], None]) -> None:
        self._record_passes = record_passes
        self._loops: dict[int, tuple[PlainLoop, PassCounter, set[int]]] = {}

    def add_loop(self, loop: PlainLoop) -> None:
        """Track the module of `loop`."""
        hook_ids = {hook_id for table in _list_hook_tables(loop.module) for hook_id in table}
        self._loops[id(loop.module)] = loop, PassCounter(loop.module, self._record_passes), hook_ids

    def read_weights(self, module: Any) -> Vectors | None:
        """Return the weights of `module` and retain its unregistered state, or return None if it is not tracked."""
        if id(module) not in self._loops:
            return None
        loop, pass_counter, hook_ids = self._loops[id(module)]
        with pass_counter.suspend_hook(), _suspend_method_hooks(module, hook_ids):
            return loop.read_weights()


def _list_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    names = ("_forward_hooks", "_forward_pre_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")
    return [vars(layer)[name] for layer in module.modules() for name in names if name in vars(layer)]


@contextmanager
def _suspend_method_hooks(module: nn.Module, initial_ids: set[int]) -> Iterator[None]:
    """Remove the forward hooks that the method added to `module`, or they would persist as its unregistered state.

    A hook is the module's if it is in `initial_ids`, or if it is defined in the class of one of its layers.
    """
    class_names = {base.__name__ for layer in module.modules() for base in type(layer).__mro__}
    tables = [(table, dict(table)) for table in _list_hook_tables(module) if table.keys() - initial_ids]
    hooks = (entry for _, entries in tables for entry in entries.items() if callable(entry[1]))
    method_ids = {key for key, hook in hooks if not class_names & set(getattr(hook, "__qualname__", "").split("."))}
    for table, entries in tables:
        for hook_id in entries.keys() & method_ids - initial_ids:
            del table[hook_id]
    yield
    for table, entries in tables:
        table.clear()
        table.update(entries)


def create_round_optimizer(module: nn.Module, settings: Training, learning_rate: float) -> Optimizer:
    """Return a new optimizer of `settings` for the trainable parameters of `module`, at `learning_rate`."""
    weights = (weight for weight in module.parameters() if weight.requires_grad)
    optimizer = create_optimizer(settings, Parameters(weights, module))
    for group in optimizer.param_groups:
        if group.get("lr"):
            group["lr"] *= learning_rate / settings.learning_rate
    return optimizer
