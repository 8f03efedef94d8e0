"""JSON encoding of Python values, without pickle. Decoding imports nothing and calls no user constructor."""

import base64
import copy
import logging
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cellfed_core.models.function_code import get_code_name, get_definition

SCALAR_TYPES = (type(None), bool, int, float, str)
GLOBAL_TYPES = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, Enum, logging.Logger)
"""Types whose instances are process-global, and so are not part of the referring object's state."""
_CONTAINER_TYPES = (dict, OrderedDict, Counter, defaultdict, list, set, deque)
_HEAP_TYPE_FLAG = 1 << 9
_classes: dict[str, type] = {}


class MissingValueError(LookupError):
    """The encoded value refers to an object or a class that this process does not have."""


def get_items(container: Any) -> list[Any]:
    """Return the elements of `container`; for a dict, its keys followed by its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def set_items(container: Any, items: list[Any]) -> None:
    """Replace the contents of `container` with `items`, in the format of `get_items`."""
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def copy_if_possible(value: Any) -> Any:
    """Return a deep copy of `value`, or `value` itself if it cannot be copied."""
    with suppress(Exception):  # generators, locks and graph tensors cannot be copied
        return copy.deepcopy(value)
    return value


class Encoder:
    """Encodes an object in `paths` as a reference, and one without a JSON form as an index into `opaque_objects`."""

    def __init__(self, paths: Mapping[int, str]) -> None:
        self._paths = paths
        self._visited: dict[int, tuple[int, Any]] = {}
        self.opaque_objects: list[Any] = []

    def encode(self, value: Any) -> Any:
        """Return the JSON-serializable form of `value`."""
        value_type = type(value)
        if value_type in SCALAR_TYPES:
            return value
        if id(value) in self._paths:
            return ["reference", self._paths[id(value)]]
        if id(value) in self._visited:
            return ["alias", self._visited[id(value)][0]]
        if value_type in (tuple, torch.Size, frozenset) or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return ["tuple", _register_class(value_type), [self.encode(item) for item in value]]
        if value_type is complex:
            return ["complex", value.real, value.imag]
        if value_type is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if value_type in (torch.dtype, torch.device):
            return [value_type.__name__, str(value).removeprefix("torch.")]
        if value_type is type:
            return ["class", _register_class(value)]
        self._visited[id(value)] = (index := len(self._visited)), value
        if isinstance(value, Tensor) and value.layout == torch.strided:
            flat = value.detach().cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
            fields = flat.view(torch.uint8).numpy().tobytes(), value.dtype, value.device
            return ["tensor", index, list(value.shape), *map(self.encode, fields)]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUS":
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return ["array", index, shape, self.encode(value.tobytes()), value.dtype.str]
        if value_type in _CONTAINER_TYPES:
            option = self.encode(getattr(value, "maxlen", getattr(value, "default_factory", None)))
            return ["container", index, _register_class(value_type), option, list(map(self.encode, get_items(value)))]
        if value_type is types.FunctionType and (code_name := get_code_name(value)):
            cells = list(map(self.encode, value.__closure__ or ()))
            return ["function", index, code_name, cells, *map(self.encode, (value.__defaults__, value.__kwdefaults__))]
        if value_type is types.CellType:
            return ["cell", index, [] if value == types.CellType() else [self.encode(value.cell_contents)]]
        if value_type is types.MethodType:
            return ["method", index, self.encode(value.__func__), self.encode(value.__self__)]
        if value_type is partial:
            return ["partial", index, *map(self.encode, (value.func, value.args, value.keywords))]
        # A hook's RemovableHandle holds a weak reference to the hook dict.
        if value_type is weakref.ref and id(value()) in self._paths:
            return ["weakref", index, self.encode(value())]
        if _is_plain_object(value):
            attributes = {name: self.encode(attribute) for name, attribute in vars(value).items()}
            return ["object", index, _register_class(value_type), attributes]
        self.opaque_objects.append(value)
        return ["opaque", index, len(self.opaque_objects) - 1]


class Decoder:
    """Inverse of `Encoder`. Mutable values are new objects, so a state can be decoded again after a rollback."""

    def __init__(self, objects: Mapping[str, Any], opaque_objects: list[Any]) -> None:
        self._objects, self._opaque_objects = objects, opaque_objects
        self._decoded: dict[int, Any] = {}

    def decode(self, encoded: Any) -> Any:
        """Return the value that `encoded` represents, or raise MissingValueError."""
        value: Any
        match encoded:
            case ["reference", path] if path in self._objects:
                return self._objects[path]
            case ["alias", index] if index in self._decoded:
                return self._decoded[index]
            case ["tuple", name, items]:
                tuple_type: Any = _find_class(name)
                return getattr(tuple_type, "_make", tuple_type)([self.decode(item) for item in items])
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["dtype", name]:
                return getattr(torch, name)
            case ["device", name]:
                return torch.device(name)
            case ["class", name]:
                return _find_class(name)
            case ["tensor", index, shape, data, dtype, device]:
                value = torch.empty(shape, dtype=self.decode(dtype))
                value.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(self.decode(data), np.uint8)
                value = value.to(self.decode(device))
            case ["array", index, shape, data, dtype]:
                value = np.frombuffer(self.decode(data), dtype)
                value = value[0] if shape is None else value.reshape(shape).copy()
            case ["container", index, name, option, items]:
                container_type, option = _find_class(name), self.decode(option)
                arguments = () if option is None else ((), option) if container_type is deque else (option,)
                value = self._decoded[index] = container_type(*arguments)
                set_items(value, [self.decode(item) for item in items])
            case ["object", index, name, attributes]:
                value = self._decoded[index] = object.__new__(_find_class(name))
                vars(value).update({key: self.decode(attribute) for key, attribute in attributes.items()})
            case ["function", index, name, closure, defaults, keyword_defaults] if definition := get_definition(name):
                value = self._decode_function(index, definition, closure)
                value.__defaults__, value.__kwdefaults__ = self.decode(defaults), self.decode(keyword_defaults)
            case ["cell", index, contents]:
                value = self._decoded.setdefault(index, types.CellType())
                for item in contents:
                    value.cell_contents = self.decode(item)
            case ["method", index, function, instance]:
                value = types.MethodType(self.decode(function), self.decode(instance))
            case ["partial", index, function, arguments, keywords]:
                value = partial(self.decode(function), *self.decode(arguments), **self.decode(keywords))
            case ["weakref", index, referent]:
                value = weakref.ref(self.decode(referent))
            case ["opaque", index, opaque_index] if opaque_index < len(self._opaque_objects):
                value = copy_if_possible(self._opaque_objects[opaque_index])
            case list():
                raise MissingValueError(encoded[0])
            case _:
                return encoded
        self._decoded[index] = value
        return value

    def _decode_function(self, index: int, definition: tuple[types.CodeType, dict[str, Any]], cells: list[Any]) -> Any:
        """Rebuild a function from `definition`. The `cells` are filled last, since one may refer to the function."""
        if len(cells) != len(definition[0].co_freevars):
            raise MissingValueError(definition[0].co_qualname)
        closure = tuple(self._decoded.setdefault(cell[1], types.CellType()) for cell in cells)
        function = self._decoded[index] = types.FunctionType(*definition, closure=closure)
        for cell in cells:
            self.decode(cell)
        return function


def _is_plain_object(value: Any) -> bool:
    """Return whether `vars(value)` is all of its state."""
    bases = type(value).__mro__[:-1]
    return (
        hasattr(value, "__dict__")
        and not isinstance(value, GLOBAL_TYPES)
        and all(base.__flags__ & _HEAP_TYPE_FLAG and "__new__" not in vars(base) for base in bases)
        and not any(vars(base).get("__slots__") for base in bases)
    )


def _get_class_name(class_type: type) -> str:
    return f"{getattr(class_type, '__module__', '')}:{class_type.__qualname__}"


def _register_class(class_type: type) -> str:
    _classes[name := _get_class_name(class_type)] = class_type
    return name


def _iterate_classes() -> Iterator[type]:
    pending: list[type] = [object]
    while pending:
        yield (class_type := pending.pop())
        children: list[type] = type.__subclasses__(class_type)
        pending += [child for child in children if child.__base__ is class_type]


def _find_class(name: str) -> type:
    """Search the classes that this process has already defined."""
    if name not in _classes:
        match = next((class_type for class_type in _iterate_classes() if _get_class_name(class_type) == name), None)
        if match is None:
            raise MissingValueError(name)
        _classes[name] = match
    return _classes[name]
