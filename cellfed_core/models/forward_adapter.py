"""Conversion of a batch into a module's arguments, and extraction of the prediction from its outputs."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from cellfed_core.errors import CellfedError, describe_error
from cellfed_core.models.tensors import Nested, format_row_shapes, list_leaf_tensors, map_nested

# The keys of the prediction in Hugging Face and torchvision outputs.
MAIN_OUTPUT_KEYS = ("logits", "out")
RESHAPE_OPERATIONS = (
    "View", "Unsafe", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Permute", "Transpose", "ToCopy",
)  # fmt: skip
NO_CONVERSION, TO_MODULE_PRECISION, TO_FLOATS, TO_REAL_COLUMNS = CONVERSIONS = range(4)


@dataclass(frozen=True)
class ForwardAdapter:
    """Calls a module with the input conversion and the argument passing that the module accepts."""

    conversion: int
    """One of CONVERSIONS; each level includes the previous one."""
    precision: torch.dtype
    """The dtype of the module's real-valued weights."""
    unpack_arguments: bool
    """Whether a tuple or a dict is unpacked into several arguments."""
    output_ndim: int = 0
    needs_gradients: bool = False
    """Whether `forward` computes gradients, so that evaluation cannot disable autograd."""
    outputs_probabilities: bool = False

    def convert_rows(self, rows: Nested) -> Nested:
        """Apply `conversion` to every tensor in `rows`."""
        return rows if self.conversion == NO_CONVERSION else map_nested(self._convert_tensor, rows)

    def __call__(self, module: Callable[..., Nested], rows: Nested) -> Nested:
        if self.needs_gradients and not torch.is_grad_enabled():
            with torch.enable_grad():
                return map_nested(Tensor.detach, self(module, rows))
        rows = self.convert_rows(rows)
        # TorchScript would fuse operations after a few calls, which hides their order and changes their rounding.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            if self.unpack_arguments:
                outputs = module(**rows) if isinstance(rows, Mapping) else module(*rows)
            else:
                outputs = module(rows)
        # A final `squeeze()` also removes the batch axis if the batch has one row.
        return outputs[None] if isinstance(outputs, Tensor) and outputs.dim() == self.output_ndim - 1 else outputs

    def _convert_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex() and self.conversion < TO_REAL_COLUMNS:
            return tensor.to(torch.promote_types(self.precision, torch.complex64))
        if self.conversion == TO_REAL_COLUMNS:
            tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            tensor = tensor[:, None] if tensor.dim() == 1 else tensor
        return tensor.to(self.precision) if tensor.is_floating_point() or self.conversion >= TO_FLOATS else tensor


def infer_forward_adapter(module: nn.Module, rows: Nested) -> tuple[ForwardAdapter, Nested]:
    """Return an adapter with the least conversion under which `module` accepts `rows`, and the accepted batch.

    For example, float64 rows are converted for float32 weights. The batch is `rows`, or zeros of the same shape.
    """
    weight_dtypes = (
        weight.dtype.to_real() for weight in module.parameters() if weight.is_floating_point() or weight.is_complex()
    )
    precision, unpack_arguments, errors = next(weight_dtypes, torch.float32), _should_unpack_arguments(module, rows), []
    # Fall back to zeros, so that one subnode's invalid rows do not cause the module to be rejected.
    for example in (rows, map_nested(torch.zeros_like, rows)):
        for conversion in CONVERSIONS:
            adapter = ForwardAdapter(conversion, precision, unpack_arguments)
            try:
                with torch.enable_grad():
                    outputs = adapter(module, map_nested(torch.clone, example))
            except Exception as error:
                errors.append(error)
                continue
            if isinstance(rows, Tensor) and rows.dim() == 1 and get_main_output(outputs).shape[:1] != rows.shape:
                errors.append(ValueError("it takes a batch of single values for one row"))
                continue
            output = get_main_output(outputs)
            adapter = replace(adapter, output_ndim=output.dim(), outputs_probabilities=ends_in_sigmoid(output))
            try:
                with torch.no_grad():
                    adapter(module, map_nested(torch.clone, example))
            except RuntimeError:
                adapter = replace(adapter, needs_gradients=True)
            return adapter, example
    cause = errors[TO_MODULE_PRECISION]
    raise CellfedError(
        f"the model fails on rows of shape {format_row_shapes(rows)}: {describe_error(cause)}"
    ) from cause


def get_main_output(outputs: Nested) -> Tensor:
    """Return the logits in `outputs`, or else its first tensor."""
    if isinstance(outputs, Tensor):
        return outputs
    named_outputs = outputs if isinstance(outputs, Mapping) else getattr(outputs, "__dict__", {})
    main_outputs = [named_outputs[name] for name in MAIN_OUTPUT_KEYS if name in named_outputs]
    tensors = list_leaf_tensors([main_outputs, outputs, named_outputs])
    if not tensors:
        raise CellfedError(f"the model returns {type(outputs).__name__}, which holds no tensor")
    return tensors[0]


def ends_in_sigmoid(output: Tensor) -> bool:
    """Return whether the last autograd operation of `output`, ignoring reshapes, is a sigmoid."""
    grad_node = output.grad_fn
    while grad_node is not None and grad_node.name().startswith(RESHAPE_OPERATIONS):
        grad_node = grad_node.next_functions[0][0]
    return grad_node is not None and grad_node.name().startswith("Sigmoid")


def _should_unpack_arguments(module: nn.Module, rows: Nested) -> bool:
    if not isinstance(rows, Mapping | tuple | list) or isinstance(rows, nn.utils.rnn.PackedSequence):
        return False
    if schema := getattr(module.forward, "schema", None):  # a TorchScript `schema` includes `self`
        return len(schema.arguments) > 2
    signature = inspect.signature(module.forward)
    try:
        signature.bind(**rows) if isinstance(rows, Mapping) else signature.bind(*rows)
    except TypeError:
        return sum(parameter.default is parameter.empty for parameter in signature.parameters.values()) != 1
    return True
