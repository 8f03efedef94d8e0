"""Creates the optimizer in `training.optimizer`: a `torch.optim` class or a registered custom optimizer."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from cellfed_core.common.registry import Registry
from cellfed_core.config.schema.learning import BUILT_IN_SCHEDULES, Training
from cellfed_core.errors import CellfedError, suggest_choice
from cellfed_core.models import optimizers

# These update each element independently, so a step on stacked weights equals a separate step for each subnode.
ELEMENTWISE_OPTIMIZERS = (
    "sgd", "adam", "adamw", "adamax", "nadam", "radam", "rmsprop", "rprop", "adagrad", "adadelta", "asgd",
)  # fmt: skip


class Parameters(list[Tensor]):
    """The trainable weights. Attribute access is delegated to `module`, for optimizers that group its layers."""

    def __init__(self, weights: Iterable[Tensor], module: nn.Module) -> None:
        super().__init__(weights)
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("module"), name)


def is_elementwise(settings: Training) -> bool:
    """Return whether `settings.optimizer` is a built-in optimizer that updates each element independently."""
    return settings.optimizer.lower() in ELEMENTWISE_OPTIMIZERS and settings.optimizer not in optimizers.entries


def create_optimizer(settings: Training, parameters: Parameters) -> Optimizer:
    """Create the optimizer that `settings` specifies for `parameters`."""
    name = settings.optimizer.lower()
    has_default_options = (
        is_elementwise(settings) and not settings.optimizer_options and settings.schedule in BUILT_IN_SCHEDULES
    )
    if has_default_options and name in ("sgd", "adam"):
        return cast(Optimizer, (_Sgd if name == "sgd" else _Adam)(parameters, settings))
    factory = resolve_factory(settings.optimizer, optimizers, torch.optim, Optimizer)
    common_options = {
        "lr": settings.learning_rate,
        "momentum": settings.momentum,
        "weight_decay": settings.weight_decay,
    }
    bound_options = factory.keywords if isinstance(factory, partial) else ()
    accepted_names = inspect.signature(factory).parameters.keys() - (bound_options)
    arguments = {key: value for key, value in common_options.items() if key in accepted_names and value is not None}
    optimizer = factory(parameters, **arguments | settings.optimizer_options)
    if not isinstance(optimizer, Optimizer):
        raise CellfedError(f"optimizer {settings.optimizer!r} returned {type(optimizer).__name__}, not an optimizer")
    parameter_ids = set(map(id, parameters))
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    if any(weight.requires_grad and id(weight) not in parameter_ids for weight in weights):
        raise CellfedError(
            "the optimizer must be made from the parameters that it is given, which are a subnode's copy"
        )
    return optimizer


def resolve_factory(name: str, registry: Registry[Any], library: ModuleType, base: type) -> Callable[..., Any]:
    """Return the factory `name` from `registry`, or else the `base` subclass in `library`, ignoring case."""
    classes = _find_subclasses(library, base)
    if not (factory := registry.entries.get(name) or classes.get(name.lower())):
        choices = [*registry.entries, *(subclass.__name__ for subclass in classes.values())]
        raise CellfedError(f"unknown {registry.kind} {name!r}; {suggest_choice(name, choices)}")
    return cast(Callable[..., Any], factory)


@cache
def _find_subclasses(library: ModuleType, base: type) -> dict[str, type]:
    return {
        name.lower(): member
        for name, member in vars(library).items()
        if isinstance(member, type) and issubclass(member, base) and member is not base and not name.startswith("_")
    }


class _FunctionalOptimizer:
    """An optimizer on torch's functional API. The `torch.optim` classes import the compiler, which takes seconds."""

    def __init__(self, parameters: Parameters, settings: Training) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": parameters, "lr": settings.learning_rate}]
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self._settings = settings

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self.param_groups[0]["params"]:
            weight.grad = None if set_to_none or weight.grad is None else weight.grad.zero_()

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        weights = [weight for weight in group["params"] if weight.grad is not None]
        common_options = {"lr": group["lr"], "weight_decay": self._settings.weight_decay or 0, "maximize": False}
        self._update_weights(weights, [weight.grad for weight in weights], common_options)

    def _update_weights(self, weights: list[Tensor], gradients: list[Tensor], common_options: dict[str, Any]) -> None:
        raise NotImplementedError


class _Sgd(_FunctionalOptimizer):
    def _update_weights(self, weights: list[Tensor], gradients: list[Tensor], common_options: dict[str, Any]) -> None:
        momentum = self._settings.momentum or 0
        buffers = [self.state[weight].get("momentum_buffer") for weight in weights] if momentum else []
        sgd(
            weights, gradients, buffers, foreach=False, momentum=momentum, dampening=0, nesterov=False, **common_options
        )
        for weight, buffer in zip(weights, buffers, strict=False):
            self.state[weight]["momentum_buffer"] = buffer


class _Adam(_FunctionalOptimizer):
    def _update_weights(self, weights: list[Tensor], gradients: list[Tensor], common_options: dict[str, Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, gradient, state in zip(weights, gradients, states, strict=True):
            if gradient.is_sparse:
                raise CellfedError('Adam takes no sparse gradients; training.optimizer = "SparseAdam" does')
            if not state:
                state.update(
                    step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                )
        first_moments, second_moments, steps = (
            [state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        # The fused kernel makes one pass over memory in place of ten, and reads its operands in memory order.
        tensors = (*weights, *gradients, *first_moments, *second_moments)
        fused = all(tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in tensors)
        default_options: dict[str, Any] = {"amsgrad": False, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
        options = default_options | common_options
        adam(weights, gradients, first_moments, second_moments, [], steps, foreach=False, fused=fused, **options)
