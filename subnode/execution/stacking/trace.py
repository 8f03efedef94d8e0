"""The torch calls of one forward pass and its loss, with their arguments and the shapes of their results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]

_LITERAL_TYPES = (
    *(type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
# Calls that return no tensor and read no element. A returned size affects results only as a later call's argument.
_METADATA = {
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype", "device", "layout", "stride",
    "is_contiguous", "is_floating_point", "is_complex", "is_nested", "is_cuda", "is_cpu", "is_sparse", "requires_grad",
    "grad_fn", "element_size", "_set_grad_enabled",
}  # fmt: skip
# The result's shape determines their integer arguments, which may include the row count.
_SIZED_OPERATIONS = {
    "view", "reshape", "unflatten", "expand", "broadcast_to", "repeat", "zeros", "ones", "new_zeros", "new_ones",
    "rand", "randn",
}  # fmt: skip


class NotStackableError(Exception):
    """The computation is not proven to treat each row independently."""


class Operand(NamedTuple):
    """A tensor argument."""

    tensor_index: int


class Call(NamedTuple):
    """One recorded torch call, with its tensors replaced by their indices in the trace."""

    function: Any
    """A torch function or, for a stacked layer, its type, its `batch_first` and its name."""
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[int]
    is_grad_enabled: bool


def get_operation_name(function: Any) -> str:
    """Return the name of a torch function or tensor property, and "" for a function from elsewhere."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        descriptor = function.__self__
        return str(getattr(descriptor, "fget", descriptor).__name__)
    module_name = getattr(function, "__module__", None) or "torch"
    return name if module_name.partition(".")[0] == "torch" else ""


class Trace:
    """Records torch calls. Tensors are indexed in order of first appearance, starting with the inputs."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.shapes: list[Shape] = []
        self.tensors: list[Tensor] = []
        self.constants: list[int] = []
        """The indices of tensors that are neither inputs nor results of a call."""
        self.input_count = 0
        self.allows_kernels = True
        """False while the traced code runs, except inside a recorded call, whose nested calls are not recorded."""
        self._indices: dict[int, int] = {}

    def record_inputs(self, inputs: Sequence[Tensor]) -> None:
        """Register `inputs` as the first tensors and start recording."""
        self.input_count, self.allows_kernels = len(self._add_results(inputs)), False

    def record_call(
        self, function: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Record the call `function(*args, **kwargs)` under `name`, and return `run()`, which computes it."""
        if self.allows_kernels or name in _METADATA:
            return run()
        drop_sizes = name in _SIZED_OPERATIONS
        encoded_args = [self._encode_argument(argument, drop_sizes) for argument in args]
        encoded_kwargs = {key: self._encode_argument(argument, drop_sizes) for key, argument in kwargs.items()}
        if name in ("full", "new_full") and len(args) > (size_index := int(name == "new_full")):
            encoded_args[size_index] = None
        self.allows_kernels = True
        try:
            result = run()
        finally:
            self.allows_kernels = False
        results = self._add_results(args[0] if name == "__setitem__" else result)
        self.calls.append(Call(function, name, tuple(encoded_args), encoded_kwargs, results, torch.is_grad_enabled()))
        return result

    def record_output(self, losses: Tensor) -> None:
        """Record `losses` as the output of the traced computation."""
        self.record_call(None, "output", [losses], {}, lambda: losses)

    def _add_tensor(self, tensor: Tensor) -> int:
        self._indices[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)  # retaining `tensor` prevents reuse of its `id()`
        self.shapes.append(tensor.shape)
        return len(self.tensors) - 1

    def _add_results(self, result: Any) -> list[int]:
        if isinstance(result, Tensor):
            return [self._add_tensor(result)]
        return (
            [index for item in result for index in self._add_results(item)] if isinstance(result, tuple | list) else []
        )

    def _encode_argument(self, argument: Any, drop_sizes: bool) -> Any:
        if isinstance(argument, Tensor):
            if id(argument) not in self._indices:
                self.constants.append(self._add_tensor(argument))
            return Operand(self._indices[id(argument)])
        if isinstance(argument, _LITERAL_TYPES):
            return None if drop_sizes and type(argument) is int else argument
        if isinstance(argument, tuple | list):
            items = [self._encode_argument(item, drop_sizes) for item in argument]
            return items if isinstance(argument, list) else tuple(items)
        if isinstance(argument, slice):
            return slice(*self._encode_argument((argument.start, argument.stop, argument.step), False))
        raise NotStackableError(f"an argument of type {type(argument).__name__} cannot be traced")
