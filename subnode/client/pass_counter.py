"""Counts the forward and backward passes of a custom training loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def _ignore_passes(pass_count: int) -> None:
    """The recorder of an unpickled module, which belongs to no subnode."""


def _remove_counters(module: nn.Module) -> nn.Module:
    """Return `module` without its PassCounters, which `torch.jit.script` cannot compile."""
    vars(module).pop("__prepare_scriptable__", None)
    for key in [key for key, hook in module._forward_hooks.items() if isinstance(hook, PassCounter)]:
        del module._forward_hooks[key], module._forward_hooks_with_kwargs[key]
    return module


class PassCounter:
    """A forward hook that reports the work on `module` to `record_passes`, in forward passes of one row.

    A backward pass counts as two. TorchScript supports no hooks, so nothing is reported for it.
    """

    def __init__(self, module: nn.Module, record_passes: Callable[[int], None]) -> None:
        self._module, self._record_passes = module, record_passes
        self._register_hook()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # The passes of a copy of the module are charged too.

    def __getstate__(self) -> dict[str, Any]:
        return {"_record_passes": _ignore_passes}

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        inputs = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.dim())
        self._record_passes(row_count := len(next(inputs, ())))
        if tensors := [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.requires_grad]:
            tensors[0].register_hook(lambda _: self._record_passes(2 * row_count))

    @contextmanager
    def suspend_hook(self) -> Iterator[None]:
        """Remove the hook within the block, since a module's hooks are saved as part of its unregistered state."""
        _remove_counters(self._module)
        yield
        self._register_hook()

    def _register_hook(self) -> None:
        if not isinstance(self._module, torch.jit.ScriptModule):
            self._module.register_forward_hook(self, with_kwargs=True)
            vars(self._module).setdefault("__prepare_scriptable__", partial(_remove_counters, self._module))
