"""The proof that a module and a loss compute each row independently, and keep no state.

The module is traced at two row counts, which identifies the row axis of every tensor, and each call is checked against
the allow-list in `row_rules`. No allowed call returns an element to Python, so control flow cannot depend on the rows.
It can depend on the row count or on a global variable, so every later trace must equal the proven one.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from cellfed_core.models.randomness import get_generator_states, use_seeded_generators
from cellfed_core.models.tensors import map_nested
from subnode.execution.stacking.batch import StackedBatch
from subnode.execution.stacking.module import StackedModule
from subnode.execution.stacking.row_rules import TensorType, check_call
from subnode.execution.stacking.trace import Call, NotStackableError, Shape, Trace
from subnode.execution.training_job import TrainingJob

PROOF_ROW_COUNTS = (5, 11)


class RowProgram(NamedTuple):
    """A sequence of calls that is proven to act row by row."""

    calls: list[Call]
    types: list[TensorType]

    def check_trace(self, trace: Trace, row_count: int) -> None:
        """Raise NotStackableError unless `trace` has the proven calls and the shapes expected for `row_count` rows."""
        if trace.calls != self.calls or trace.shapes != [tensor.get_shape(row_count) for tensor in self.types]:
            raise NotStackableError(f"the calls for {row_count} rows differ from the proven calls")


def prove_row_program(job: TrainingJob) -> RowProgram:
    """Return the proven program of `job`. Raise NotStackableError, or the module's exception, if the proof fails."""
    first, second = (trace_step(job, row_count) for row_count in PROOF_ROW_COUNTS)
    if first.calls != second.calls:
        raise NotStackableError("the calls depend on the row count")
    types = [_infer_type(*shapes) for shapes in zip(first.shapes, second.shapes, strict=True)]
    if any(types[index].row_axis is not None for index in first.constants):
        raise NotStackableError("a tensor with rows was computed outside the trace")
    for call in first.calls:
        check_call(call, types)
    return RowProgram(first.calls, types)


def trace_step(job: TrainingJob, row_count: int) -> Trace:
    """Trace `job` on a batch of `row_count` rows with a new replica, and reject any side effect."""
    rows = job.network.move_to_device(job.table_loader.load_batch(np.arange(row_count) % len(job.table_loader)))
    try:
        return _trace_rows(job, *rows)
    except NotStackableError:
        raise
    except Exception:  # one subnode's invalid rows must not determine how other subnodes train
        return _trace_rows(job, *map_nested(torch.zeros_like, rows))


def _trace_rows(job: TrainingJob, features: Tensor, targets: Tensor) -> Trace:
    network, loss_name = job.network, job.task.parameters.loss
    module, trace, loss_state = StackedModule(network), Trace(), network.get_loss_state(loss_name)
    module_state = module.network.unregistered_state
    weights = {name: network.tensors[name].detach()[None].clone() for name in module.federated_names}
    for name in network.trainable_names:
        weights[name].requires_grad_()
    batch, features, targets = StackedBatch([len(features)], len(features)), features.clone(), targets.clone()
    with use_seeded_generators(0), loss_state.use_changes(None), torch.enable_grad():
        states = get_generator_states()
        with _UntracedCallGuard(trace):
            losses = module.compute_losses(job, weights, batch, (features, targets), trace)
        if states != get_generator_states():
            raise NotStackableError("the subnodes would share a random generator")
        if module_state.read_changes() is not None or loss_state.read_changes() is not None:
            raise NotStackableError("the module or the loss mutates its state")
    _check_backward(losses)
    _check_tensors(trace, module)
    # Only metadata may outlive the step: a tensor that is still referenced was stored in a global variable.
    constant_ids = {id(trace.tensors[index]) for index in trace.constants}
    references = [weakref.ref(tensor) for tensor in trace.tensors if id(tensor) not in constant_ids]
    trace.tensors.clear()
    del losses, features, targets
    if any(reference() is not None for reference in references):
        raise NotStackableError("the module or the loss retains a tensor")
    return trace


def _check_tensors(trace: Trace, module: StackedModule) -> None:
    federated_ids = {id(module.network.tensors[name]) for name in module.federated_names}
    if any(
        id(trace.tensors[index]) in federated_ids or trace.tensors[index].requires_grad for index in trace.constants
    ):
        raise NotStackableError("a layer's weights are read outside that layer")
    if any(tensor._version for tensor in trace.tensors[2 : trace.input_count]):
        raise NotStackableError("the module writes to its own weights")
    for call in trace.calls:
        is_in_place = call.name == "__setitem__" or (call.name.endswith("_") and not call.name.endswith("__"))
        if is_in_place and call.results and _has_shared_elements(trace.tensors[call.results[0]]):
            raise NotStackableError(f"{call.name} writes to an expanded tensor")


def _has_shared_elements(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _check_backward(losses: Tensor) -> None:
    """Reject a custom `autograd.Function` in the graph of `losses`: its backward pass may mix rows."""
    pending: list[Any] = [losses.grad_fn]
    visited = set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            function_type = getattr(node, "_forward_cls", None)
            if function_type and not function_type.__module__.startswith(f"{__package__}."):
                raise NotStackableError(f"{function_type.__name__} has a custom backward pass")
            pending += [parent for parent, _ in node.next_functions]


def _infer_type(first: Shape, second: Shape) -> TensorType:
    axes = [axis for axis, (size, other_size) in enumerate(zip(first, second, strict=True)) if size != other_size]
    if not axes:
        return TensorType(tuple(first), None)
    axis, (first_count, second_count) = axes[0], PROOF_ROW_COUNTS
    if len(axes) > 1 or first[axis] * second_count != second[axis] * first_count:
        raise NotStackableError(f"the shapes {tuple(first)} and {tuple(second)} have no single row axis")
    return TensorType((*first[:axis], first[axis] // first_count, *first[axis + 1 :]), axis)


class _UntracedCallGuard(TorchDispatchMode):
    """Rejects kernels that bypass Python, such as those of TorchScript and C++ extensions."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trace = trace

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False: the default imports the compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not self._trace.allows_kernels:
            raise NotStackableError(f"{function} runs outside a traced call")
        return function(*args, **kwargs or {})
