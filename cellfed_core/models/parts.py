"""Assignment of each of a module's tensors to a part of the federated model."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from cellfed_core.errors import CellfedError
from cellfed_core.models.dry_run import DryRun
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import DTYPE_NAMES, Layout, Part, PartLayout

# float32 arithmetic would change a larger integer, so a tensor that contains one is treated as a constant.
MAX_EXACT_INTEGER = 2**24


def assign_parts(
    tensors: Mapping[str, Tensor], parameter_names: Collection[str], dry_run: DryRun, model_spec: pb.Blueprint
) -> Layout:
    """Group `tensors` into parts, following `model_spec` and the observations in `dry_run`.

    `parameter_names` lists the module's parameters; the other tensors are its buffers.
    """
    declared_last = [name for name, tensor in tensors.items() if tensor.requires_grad][-1]
    last_layer = get_layer_name(dry_run.last_weight if model_spec.last_by_use else declared_last)
    local_names = _match_tensor_names(model_spec.kept_layers, tensors, last_layer)
    individualized_names = _match_tensor_names(model_spec.individualized_layers, tensors, last_layer)
    specs: dict[Part, list[pb.TensorSpec]] = {}
    for name, tensor in tensors.items():
        dtype, is_modified = str(tensor.dtype).removeprefix("torch."), name in dry_run.changed_tensors
        if dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
            kind = "sparse" if dtype in DTYPE_NAMES else dtype
            raise CellfedError(f"the model's tensor {name!r} is {kind}, which cannot be federated")
        is_trained = name in parameter_names and tensor.requires_grad
        is_buffer = name not in parameter_names or (is_modified and not is_trained)
        if not is_trained and not (is_buffer and _can_be_averaged(tensor, is_modified)):
            part = pb.PART_FROZEN
        elif name in local_names or (is_buffer and model_spec.keep_buffers):
            part = pb.PART_KEPT
        elif individualized_names:
            part = pb.PART_INDIVIDUALIZED_LAYERS if name in individualized_names else pb.PART_GLOBAL_LAYERS
        else:
            part = pb.PART_WHOLE
        specs.setdefault(part, []).append(pb.TensorSpec(name=name, dtype=dtype, shape=tensor.shape, buffer=is_buffer))
    return {
        part: PartLayout(pb.TensorList(tensors=sorted(specs[part], key=lambda spec: spec.buffer)))
        for part in sorted(specs)
    }


def get_layer_name(weight_name: str) -> str:
    """Return the layer that owns `weight_name`. A parametrization, such as weight norm, nests the weight deeper."""
    layer, parametrized, _ = weight_name.partition(".parametrizations.")
    return layer if parametrized else weight_name.rpartition(".")[0] or weight_name


def _match_tensor_names(patterns: Sequence[str], tensors: Mapping[str, Tensor], last_layer: str) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        layer = last_layer if pattern == "last" else pattern
        matches = {name for name in tensors if fnmatchcase(name, layer) or fnmatchcase(name, f"{layer}.*")}
        if not matches:
            raise CellfedError(f"no layer matches {pattern!r}; the model has {', '.join(list(tensors)[:12])}")
        matched |= matches
    return matched


def _can_be_averaged(buffer: Tensor, is_modified: bool) -> bool:
    if not buffer.numel() or ((buffer.is_complex() or buffer.dtype == torch.bool) and not is_modified):
        return False
    return buffer.is_complex() or bool((buffer.double().abs() < MAX_EXACT_INTEGER).all())  # a mask may hold infinities
