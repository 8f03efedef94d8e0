"""Converts a user-provided loss, optimizer and schedule to settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cellfed_core.errors import CellfedError
from cellfed_core.models import losses, optimizers, schedules


def build_training_settings(loss: Any, optimizer: Any, schedule: Any) -> dict[str, Any]:
    """Return the overrides for `loss`, `optimizer` and `schedule`, registering any custom callable. None is skipped."""
    settings: dict[str, Any] = {}
    for registry, provided, example in (
        (losses, loss, "nn.L1Loss()"),
        (optimizers, optimizer, "partial(torch.optim.AdamW, lr=1e-3)"),
        (schedules, schedule, "partial(StepLR, step_size=10)"),
    ):
        if provided is None:
            continue
        if not callable(provided):  # for example an optimizer instance, which is bound to one module's weights
            type_name = type(provided).__name__
            raise CellfedError(
                f"{registry.kind} must be a function or a class, such as {example}, not an instance of {type_name}"
            )
        if not (overrides := _convert_torch_class(provided, registry.kind)):
            is_loss_class = registry is losses and isinstance(provided, type)
            registry.entries[name := f"own-{registry.kind}"] = provided() if is_loss_class else provided
            overrides = {f"training.{registry.kind}": name}
        settings |= overrides
    return settings


def _convert_torch_class(provided: Callable[..., Any], kind: str) -> dict[str, Any]:
    """Return settings for a torch class with literal arguments, so that the run directory records it; else {}."""
    torch_class, options = (
        (provided.func, provided.keywords) if isinstance(provided, partial) and not provided.args else (provided, {})
    )
    library = torch.optim if kind == "optimizer" else torch.optim.lr_scheduler
    name = getattr(torch_class, "__name__", "")
    if getattr(library, name, None) is not torch_class or not _is_literal(list(options.values())):
        return {}
    options = {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()}
    setting_by_option = (
        {"lr": "learning_rate", "momentum": "momentum", "weight_decay": "weight_decay"} if kind == "optimizer" else {}
    )
    settings = {f"training.{setting}": options.pop(key) for key, setting in setting_by_option.items() if key in options}
    return settings | {f"training.{kind}": name, f"training.{kind}_options": options}


def _is_literal(value: object) -> bool:
    return all(map(_is_literal, value)) if isinstance(value, list | tuple) else type(value) in (bool, int, float, str)
