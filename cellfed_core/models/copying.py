"""Copies a user's module, within a process or to another, preserving its hooks and behaviour."""

import copy
import io
import pickle
import types
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

_REGISTER_METHOD_BY_HOOK_TABLE = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
_TensorHooks = list[tuple[Tensor, str, Any]]


def copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy of `module` whose hooks refer to the copy, and keep their external references."""
    # deepcopy rejects non-leaf tensors, such as the weight that `nn.utils.weight_norm` derives.
    memo: dict[int, Any] = {id(tensor): tensor.detach().clone() for tensor in _iter_non_leaf_tensors(module)}
    for buffer in filter(nn.parameter.is_lazy, module.buffers()):  # deepcopy also rejects uninitialized buffers.
        memo[id(buffer)] = nn.UninitializedBuffer(device=buffer.device, dtype=buffer.dtype)  # type: ignore[call-arg]
    for layer in _find_scripted_layers(module):  # A deep copy would share torch's optimized graph.
        # A layer that calls Python cannot be saved.
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            memo[id(layer)] = reloaded = torch.jit.load(_serialize_script_module(layer))
            vars(reloaded).update({key: value for key, value in vars(layer).items() if key.startswith("cellfed_")})
            memo.update(zip(map(id, layer.parameters()), reloaded.parameters(), strict=True))
    duplicate = copy.deepcopy(module, memo)
    for layer in duplicate.modules():
        if isinstance(layer, torch.jit.ScriptModule):  # A copied ScriptModule's weights are non-leaf tensors.
            for weight in layer.parameters(recurse=False):
                if not weight.is_leaf:
                    weight.detach_().requires_grad_()
            continue
        for namespace in (vars(layer), *(hooks for name, hooks in vars(layer).items() if name.endswith("_hooks"))):
            if isinstance(namespace, dict):
                namespace.update(
                    {key: _rebind_function(item, memo) for key, item in namespace.items() if _is_function(item)}
                )
    rebound_hooks = [
        (memo[id(weight)], register_method, _rebind_function(hook, memo))
        for weight, register_method, hook in _collect_tensor_hooks(module)
    ]
    _register_tensor_hooks(rebound_hooks)
    return duplicate


class ModuleTemplate:
    """A picklable factory that returns copies of a module, including its weights."""

    def __init__(self, module: nn.Module) -> None:
        self._module = copy_module(module)

    def __call__(self) -> nn.Module:
        return copy_module(self._module)

    def __getstate__(self) -> bytes:
        stream = io.BytesIO()
        # torch warns that tensor hooks are lost; they are pickled separately.
        with warnings.catch_warnings(action="ignore"):
            _ModulePickler(stream).dump((self._module, _collect_tensor_hooks(self._module)))
        return stream.getvalue()

    def __setstate__(self, state: bytes) -> None:
        self._module, hooks = pickle.loads(state)
        _register_tensor_hooks(hooks)


class _ModulePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that also supports TorchScript and parametrized modules."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            return torch.jit.load, (_serialize_script_module(value),)
        if isinstance(value, nn.Module) and nn.utils.parametrize.is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def _find_scripted_layers(module: nn.Module) -> list[nn.Module]:
    """Return the outermost TorchScript modules in `module`."""
    if isinstance(module, torch.jit.ScriptModule):
        return [module]
    return [layer for child in module.children() for layer in _find_scripted_layers(child)]


def _serialize_script_module(module: Any) -> io.BytesIO:
    torch.jit.save(module, stream := io.BytesIO())
    return io.BytesIO(stream.getvalue())


def _iter_non_leaf_tensors(module: nn.Module) -> Iterator[Tensor]:
    for layer in module.modules():
        for value in (*vars(layer).values(), *layer.buffers(recurse=False)):
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            yield from (item for item in items if isinstance(item, Tensor) and not item.is_leaf)


def _collect_tensor_hooks(module: nn.Module) -> _TensorHooks:
    return [
        (weight, register_method, hook)
        for weight in module.parameters()
        if not nn.parameter.is_lazy(weight)
        for table_name, register_method in _REGISTER_METHOD_BY_HOOK_TABLE.items()
        for hook in (getattr(weight, table_name) or {}).values()
    ]


def _register_tensor_hooks(hooks: _TensorHooks) -> None:
    for weight, register_method, hook in hooks:
        getattr(weight, register_method)(hook)


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module` has any forward, backward or tensor hook."""
    hook_tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return bool(_collect_tensor_hooks(module)) or any(
        getattr(layer, table_name) for layer in module.modules() for table_name in hook_tables
    )


def _is_function(value: object) -> bool:
    return isinstance(value, types.FunctionType)


def _rebind_function(function: Any, memo: dict[int, Any]) -> Any:
    """Return `function` with its references to objects in `memo` redirected to their copies.

    deepcopy shares functions, so the function would otherwise keep using the original module.
    """
    if not _is_function(function):
        return function

    def rebind_cell(original_cell: types.CellType) -> types.CellType:
        is_copied = original_cell != types.CellType() and id(original_cell.cell_contents) in memo
        return types.CellType(memo[id(original_cell.cell_contents)]) if is_copied else original_cell

    scope = function.__globals__
    copied_globals = {name: memo[id(scope[name])] for name in function.__code__.co_names if id(scope.get(name)) in memo}
    rebound = types.FunctionType(
        function.__code__,
        scope | copied_globals if copied_globals else scope,
        function.__name__,
        tuple(memo.get(id(value), value) for value in function.__defaults__ or ()),
        tuple(map(rebind_cell, function.__closure__ or ())),
    )
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound
