"""A module replica that processes several subnodes' batches as one batch, with separate weights for each subnode."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cellfed_core.models.copying import has_hooks
from cellfed_core.models.network import Network
from subnode.execution.stacking.attention import convert_to_batch_first
from subnode.execution.stacking.batch import StackedBatch
from subnode.execution.stacking.convolution import has_channels_last, make_contiguous
from subnode.execution.stacking.layers import StackedForward, find_stacked_forward
from subnode.execution.stacking.noise import RANDOM_FUNCTIONS, draw_stacked_noise
from subnode.execution.stacking.trace import Trace, get_operation_name

if TYPE_CHECKING:
    from subnode.execution.training_job import TrainingJob

# Stacking does not speed up a larger model, and its copies would only consume memory.
MAX_STACKABLE_WEIGHTS = 1 << 22
# Each value is the input rank at which the function drops whole channels; 0 for elementwise dropout.
DROPOUT_FUNCTIONS = {
    nn.functional.dropout: 0,
    nn.functional.dropout1d: 3,
    nn.functional.dropout2d: 4,
    nn.functional.dropout3d: 5,
}
_RESHAPES = (Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten)


def is_stack_candidate(network: Network) -> bool:
    """Return whether the dtypes, size and hooks of `network` permit stacking, before the proof and numeric check."""
    return (
        {network.tensors[name].dtype for name in network.trainable_names} in ({torch.float32}, {torch.float64})
        and sum(part.size for part in network.list_federated_layouts()) <= MAX_STACKABLE_WEIGHTS
        and not has_hooks(network.module)
    )


class StackedModule(TorchFunctionMode):
    """A replica of a network whose layers are replaced by their stacked forward functions."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network.create_replica()
        convert_to_batch_first(self.network.module)
        self._tensors: Mapping[str, Tensor] = {}
        self._trace: Trace | None = None
        self._direct_tensors: list[tuple[nn.Module, str, str]] = []
        """The tensors that the user's code reads directly, as (layer, attribute name, tensor name)."""
        self.federated_names = [slot.name for part in network.list_federated_layouts() for slot in part.slots]
        names = {id(self.network.tensors[name]): name for name in self.federated_names}
        for layer_name, layer in self.network.module.named_modules():
            layer_tensors = dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
            tensor_sources = {key: names.get(id(tensor), tensor) for key, tensor in layer_tensors.items()}
            if not (stacked_forward := find_stacked_forward(layer)):
                self._direct_tensors += [
                    (layer, key, name) for key, name in tensor_sources.items() if isinstance(name, str)
                ]
            elif any(id(tensor) in names for tensor in layer.state_dict(keep_vars=True).values()):
                vars(layer)["forward"] = self._make_forward(stacked_forward, layer_name, layer, tensor_sources)

    def compute_losses(
        self,
        job: "TrainingJob",
        tensors: Mapping[str, Tensor],
        batch: StackedBatch,
        rows: tuple[Tensor, Tensor],
        trace: Trace | None,
    ) -> Tensor:
        """Return each row's loss, and record the calls in `trace`. `tensors` have a leading axis of subnodes."""
        self._tensors, self._batch, self._trace = tensors, batch, trace
        features, targets = rows
        for layer, key, name in self._direct_tensors:
            vars(layer)[key] = self._repeat_per_row(tensors[name])
        try:
            if trace:
                trace.record_inputs([features, targets, *(vars(layer)[key] for layer, key, _ in self._direct_tensors)])
            with self:
                outputs = self.network.module(features)
            with self if trace else nullcontext():
                losses = job.readout.compute_losses(job.task.parameters.loss, outputs, targets)
            if trace:
                trace.record_output(losses)
            return losses
        finally:
            self._tensors, self._trace = {}, None
            for layer, key, _ in self._direct_tensors:
                del vars(layer)[key]

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._trace is None:
            return self._run_function(call, args, kwargs)
        run = partial(self._run_function, call, args, kwargs)
        return self._trace.record_call(call, get_operation_name(call), args, kwargs, run)

    def _run_function(self, call: Any, args: Any, kwargs: Any) -> Any:
        is_active_dropout = call in DROPOUT_FUNCTIONS and kwargs["training"] and 0 < kwargs["p"] < 1
        if is_active_dropout and DROPOUT_FUNCTIONS[call] in (0, args[0].dim()):
            (values,) = args
            shape = [*values.shape[:2], *[1] * (values.dim() - 2)] if DROPOUT_FUNCTIONS[call] else None
            dropped = self._batch.apply_dropout(values, kwargs["p"], shape)
            return values.copy_(dropped) if kwargs["inplace"] else dropped
        if call in RANDOM_FUNCTIONS:
            return draw_stacked_noise(self._batch, call, args, kwargs)
        if call in _RESHAPES and args and has_channels_last(args[0]):
            args = make_contiguous(args[0]), *args[1:]
        return call(*args, **kwargs)

    def _make_forward(
        self, stacked_forward: StackedForward, name: str, layer: nn.Module, tensor_sources: dict[str, Any]
    ) -> Callable[..., Any]:
        signature = type(layer), getattr(layer, "batch_first", True), name

        def run_stacked_forward(args: Any, kwargs: Any) -> Any:
            stack_size = len(self._batch.row_counts)
            weights = {
                key: self._tensors[source] if isinstance(source, str) else source.expand(stack_size, *source.shape)
                for key, source in tensor_sources.items()
            }
            outputs = stacked_forward(layer, self._batch, weights, *args, **kwargs)
            self._batch.record_width(outputs[0] if isinstance(outputs, tuple) else outputs)
            return outputs

        def forward(*args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                if self._trace is None:
                    return run_stacked_forward(args, kwargs)
                return self._trace.record_call(
                    signature, "layer", args, kwargs, partial(run_stacked_forward, args, kwargs)
                )

        return forward

    def _repeat_per_row(self, tensors: Tensor) -> Tensor:
        """Repeat each subnode's entry of `tensors` for its rows, for broadcast tensors such as position embeddings."""
        tensors = tensors[:, 0] if tensors.dim() > 2 and tensors.shape[1] == 1 else tensors
        repeated = tensors[:, None].expand(-1, self._batch.padded_rows, *tensors.shape[1:]).flatten(0, 1)
        self._batch.record_width(repeated)
        return repeated
