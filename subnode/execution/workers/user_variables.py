"""Detects changes to the global and closure variables of the user's model code, which processes do not share."""

import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from cellfed_core.errors import PROJECT_PACKAGES
from cellfed_core.models import losses, models, optimizers, schedules
from cellfed_core.models.tasks import tasks

# Bounds on the search, which runs for every batch of calls and may reach a whole data set.
MAX_VALUES, MAX_ITEMS, MAX_ARRAY_BYTES = 4000, 64, 1 << 12
_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def fingerprint_user_variables() -> list[object]:
    """Return a list that changes with the values that registered models, losses, optimizers and tasks can reach."""
    registries: tuple[Any, ...] = models, losses, optimizers, schedules, tasks
    pending = deque(entry for registry in registries for entry in registry.entries.values())
    fingerprint, visited = list[object](), dict[int, object]()
    while pending and len(fingerprint) < MAX_VALUES:
        if isinstance(value := pending.popleft(), str | bytes | int | float | np.number | None):
            fingerprint.append(value)
        elif id(value) not in visited:
            visited[id(value)] = value
            fingerprint.append((id(value), _summarize_content(value)))
            pending.extend(_iterate_references(value))
    return fingerprint


def _summarize_content(value: Any) -> object:
    if isinstance(value, Tensor):
        return None if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return value.flat[: MAX_ARRAY_BYTES // max(value.itemsize, 1)].tobytes()
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return repr(value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state(False))
    return len(value) if isinstance(value, dict | list | set | deque) else None


def _iterate_references(value: Any) -> Iterator[object]:
    if isinstance(value, dict | list | tuple | set | deque):
        yield from islice(value.values() if isinstance(value, dict) else value, MAX_ITEMS)
    elif isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the variable is unassigned
                yield cell.cell_contents
        if not _is_library(value.__module__):
            names = _list_names(value.__code__)
            for variable in (value.__globals__[name] for name in names if name in value.__globals__):
                is_user_module = isinstance(variable, ModuleType) and not _is_library(variable.__name__)
                yield from map(vars(variable).get, names) if is_user_module else [variable]
    elif isinstance(value, MethodType | partial):
        yield from (value.__func__, value.__self__) if inspect.ismethod(value) else (value.func, *value.args)
    elif isinstance(value, type):
        if not _is_library(value.__module__):
            yield from (*value.__bases__, *(item for name, item in vars(value).items() if name != "__dict__"))
    elif not type(value).__module__.startswith("logging") and not isinstance(value, ModuleType):
        attributes = getattr(value, "__dict__", {}).values()
        yield from (type(value), *(item for item in attributes if not isinstance(item, dict | set) or item))


@cache
def _list_names(code: CodeType) -> tuple[str, ...]:
    nested = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _list_names(constant))
    return *code.co_names, *nested


@cache
def _is_library(module_name: str | None) -> bool:
    path = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    package = (module_name or "").partition(".")[0]
    return package in PROJECT_PACKAGES or package in sys.stdlib_module_names or path.startswith(_LIBRARY_PATHS)
