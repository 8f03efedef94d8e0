"""Registries of models, losses, optimizers and schedules. Only the submodules import torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cellfed_core.common.registry import Registry
from cellfed_core.config.schema.learning import BUILT_IN_SCHEDULES, StructureParameters

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler


@dataclass(frozen=True)
class Shape:
    """The input and output sizes that a model factory receives."""

    input_shape: tuple[int, ...]
    """The shape of one row."""
    outputs: int
    parameters: StructureParameters
    """The scenario's `[model]` sizes."""
    discrete_actions: bool = False

    @property
    def inputs(self) -> int:
        """The number of values in one row."""
        return math.prod(self.input_shape)


CUSTOM_MODEL = "own-model"
"""The name of a module that was passed to the Python API."""
BUILT_IN_STRUCTURES = ("mlp", "periodic", "cnn", "rnn", "transformer", "svm", "forest", "places", "policy", "echo")
BUILT_IN_LOSSES = (
    "squared_error", "distance", "cross_entropy", "hinge", "binary_cross_entropy", "heads", "negated_return", "none",
)  # fmt: skip
NO_LABEL = -100
"""Marks a time step or pixel without a class, like torch's default `ignore_index`."""
UNLABELLED_VALUES = (NO_LABEL, -1, 255)
"""Values that data sets use for "no class", unless the module has a class with that index."""
PRESET_STRUCTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "mlp-128-64": ("mlp", {"hidden": [128, 64]}),
    "cnn-32-64-512": ("cnn", {"channels": [32, 64], "kernel": 5, "hidden": [512]}),
}

models: Registry[Callable[..., "nn.Module"]] = Registry("model", (*BUILT_IN_STRUCTURES, *PRESET_STRUCTURES))
"""A model factory takes a Shape or no argument."""
losses: Registry[Callable[[Any, Any], "Tensor"]] = Registry("loss", BUILT_IN_LOSSES)
"""A loss takes outputs and targets, and returns a value for each row or one for the batch."""
optimizers: Registry[Callable[..., "Optimizer"]] = Registry("optimizer", ("sgd", "adam"))
"""A custom optimizer factory takes the trainable parameters."""
schedules: Registry[Callable[..., "LRScheduler"]] = Registry("schedule", BUILT_IN_SCHEDULES)
"""A custom schedule factory takes the optimizer."""


def is_built_in_structure(structure: str) -> bool:
    """Return whether `structure` names a built-in model or a preset."""
    return structure in BUILT_IN_STRUCTURES or structure in PRESET_STRUCTURES
