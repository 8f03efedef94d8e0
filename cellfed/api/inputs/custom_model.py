"""A user-provided torch module, and the default scaling for it."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cellfed.inference.trained_model import MODEL_PATH_ATTRIBUTE, TrainedModel
from cellfed_core.errors import CellfedError
from cellfed_core.models.copying import ModuleTemplate, copy_module
from cellfed_core.models.forward_adapter import get_main_output, infer_forward_adapter
from cellfed_core.models.per_subnode import SubnodeFactories, list_required_parameters
from cellfed_core.models.randomness import use_seeded_generators
from cellfed_core.models.tensors import Nested
from cellfed_core.protocol import pb
from cellfed_core.protocol.model_specs import has_local_scaling, is_identity
from cellfed_core.storage.model_files import read_model_spec


def to_model_factory(model: Any) -> Callable[..., nn.Module]:
    """Return a module factory for `model`, which is a module, a `TrainedModel`, a factory or a dict of those."""
    if isinstance(model, Mapping):
        return SubnodeFactories(model, to_model_factory)
    model = model.module if isinstance(model, TrainedModel) else model
    if isinstance(model, nn.Module):
        return ModuleTemplate(model)
    if not callable(model):
        raise CellfedError(f"model must be a torch module or a function that returns one, not {type(model).__name__}")
    factory: Callable[..., nn.Module] = model
    return factory


class CustomModel:
    """Inspects the module that a user-provided factory builds."""

    def __init__(self, factory: Callable[..., nn.Module]) -> None:
        self._factory = next(iter(factory.factories.values())) if isinstance(factory, SubnodeFactories) else factory

    @cached_property
    def saved_model_info(self) -> tuple[str, pb.Blueprint] | None:
        """The file path and model spec of a module loaded from a previous run, or None."""
        saved_path = None if self._module is None else vars(self._module).get(MODEL_PATH_ATTRIBUTE)
        return (saved_path, read_model_spec(Path(saved_path))) if saved_path else None

    def resolve_auto_scaling(self, has_provided_data: bool) -> dict[str, str]:
        """Return the overrides that `data.scaling = "auto"` resolves to; `has_provided_data` means `data` is given."""
        if self.saved_model_info:
            saved_path, model_spec = self.saved_model_info
            is_scaled = has_local_scaling(model_spec) or not (
                is_identity(model_spec.features) and is_identity(model_spec.targets)
            )
            return {"data.scaling_from": saved_path, "data.scaling": "auto" if is_scaled else "none"}
        return {"data.scaling": "none"} if has_provided_data or self._has_pretrained_weights() else {}

    def count_outputs_per_target(self, features: Nested, targets: Nested) -> float | None:
        """Return the number of outputs on `features` per value of `targets`, or None if unknown before the run."""
        if self._module is None:
            return None
        module = copy_module(self._module).cpu().eval()
        try:
            forward_adapter, features = infer_forward_adapter(module, features)
        except CellfedError:
            return None
        with torch.no_grad():
            return get_main_output(forward_adapter(module, features)).numel() / math.prod(targets.shape)

    @cached_property
    def _module(self) -> nn.Module | None:
        """The module built with seed 0, or None if its sizes depend on the data."""
        return None if list_required_parameters(self._factory) else self._build_module(0)[0]

    def _build_module(self, seed: int) -> tuple[nn.Module | None, bool]:
        """Return the module built with `seed`, and whether the factory reseeds torch."""
        with use_seeded_generators(seed):
            module = self._factory()
            return module if isinstance(module, nn.Module) else None, torch.initial_seed() != seed

    def _has_pretrained_weights(self) -> bool:
        """Return whether any weight is pretrained: equal under two seeds, and neither a constant nor an identity."""
        if self._module is None or isinstance(self._factory, ModuleTemplate):
            return self._module is not None
        reseeded_module, sets_seed = self._build_module(1)
        reseeded_parameters = reseeded_module.parameters() if reseeded_module and not sets_seed else ()
        parameter_pairs = zip(self._module.parameters(), reseeded_parameters, strict=False)
        return any(
            not nn.parameter.is_lazy(weight)
            and torch.equal(weight, reseeded_weight)
            and len(weight.detach().real.unique()) > 2
            for weight, reseeded_weight in parameter_pairs
        )
