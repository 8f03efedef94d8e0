"""Rejects an oversized model before its memory is allocated."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cellfed_core.config.schema.federation import Limits
from cellfed_core.errors import CellfedError
from cellfed_core.models import is_built_in_structure
from cellfed_core.models.network import build_module
from cellfed_core.protocol import pb


class _SkipInitialization(TorchFunctionMode):
    """Skips random initialization, which on the meta device would import torch's compiler and take a second."""

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call is torch.nn.init.normal_:
            return kwargs["tensor"]
        return (torch.empty if call is torch.randn else call)(*args, **kwargs or {})


def validate_model_size(model_spec: pb.Blueprint, limits: Limits) -> None:
    """Raise `CellfedError` if the built-in structure in `model_spec` exceeds `limits.model_megabytes`.

    A custom module may not build on the meta device, so it is checked after construction.
    """
    if not is_built_in_structure(model_spec.structure):
        return
    with torch.device("meta"), _SkipInitialization():
        size_bytes = sum(tensor.nbytes for tensor in build_module(model_spec).state_dict().values())
    if size_bytes > limits.payload_bytes:
        raise CellfedError(
            f"the model has {size_bytes / 1e6:,.6g} MB, over limits.model_megabytes = {limits.model_megabytes:g}"
        )
