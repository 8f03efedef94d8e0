"""Names for the code of a user's module classes, so that a checkpoint can refer to a function without storing code."""

import inspect
from types import CodeType, FunctionType
from typing import Any

_definitions: dict[str, tuple[CodeType, dict[str, Any]]] = {}
_names: dict[CodeType, str] = {}


def register_class_code(class_type: type) -> None:
    """Register the methods of `class_type`, the global functions that they name, and all nested functions."""
    bases = (base for base in reversed(class_type.__mro__) if not base.__module__.startswith("torch."))
    members = (getattr(member, "__func__", member) for base in bases for member in vars(base).values())
    methods = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    for method in (method for method in methods if isinstance(method, FunctionType)):
        scope = method.__globals__
        helpers = [scope.get(name) for name in _list_global_names(method.__code__)]
        for function in (method, *helpers):
            if isinstance(function, FunctionType) and function.__globals__ is scope:
                _register_code(f"{function.__module__}:{function.__qualname__}", function.__code__, scope)


def get_code_name(function: FunctionType) -> str | None:
    """Return the registered name of the code of `function`, or None if it is not registered."""
    name = _names.get(function.__code__)
    return name if name and _definitions[name][0] == function.__code__ else None


def get_definition(name: str) -> tuple[CodeType, dict[str, Any]] | None:
    """Return the code and the globals that are registered as `name`."""
    return _definitions.get(name)


def _list_nested_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _list_global_names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for nested in _list_nested_code(code) for name in _list_global_names(nested))]


def _register_code(name: str, code: CodeType, scope: dict[str, Any]) -> None:
    _definitions[name], _names[code] = (code, scope), name
    for index, nested in enumerate(_list_nested_code(code)):
        _register_code(f"{name}/{index}", nested, scope)
