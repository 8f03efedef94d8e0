"""Converts a `torch.optim.lr_scheduler` or custom schedule to the optimizer's settings at each step."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch.optim import Optimizer, lr_scheduler

from cellfed_core.config.schema.learning import BUILT_IN_SCHEDULES, Training
from cellfed_core.errors import CellfedError
from cellfed_core.models import schedules
from cellfed_core.protocol.layout import Vector
from subnode.execution.optimizers import resolve_factory
from subnode.learners.learner import TrainingTask

GroupSettings: TypeAlias = list[dict[str, Any]]
"""The settings of each parameter group."""
LOSS_HISTORY_KEY = "schedule_losses"


class SchedulePlan(NamedTuple):
    """The optimizer settings for the steps of one task, and the scheduler state to persist."""

    steps: list[GroupSettings]
    """The last entry applies to all later steps. If empty, the optimizer's settings are unchanged."""
    scheduler_state: dict[str, Vector]


class Schedule:
    """Steps a scheduler on a dummy optimizer, so that subnodes that miss rounds get the same settings as the others."""

    def __init__(self, settings: Training, create_optimizer: Callable[[], Optimizer]) -> None:
        self._settings, self._create_optimizer = settings, create_optimizer
        self._scheduler = None if settings.schedule in BUILT_IN_SCHEDULES else self._create_scheduler()
        self._history = [_read_group_settings(self._scheduler)] if self._scheduler else []

    def build_plan(self, task: TrainingTask) -> SchedulePlan:
        """Return the optimizer settings for each step of `task`."""
        if self._scheduler is None:  # the central node has already scheduled the task's learning rate
            return SchedulePlan([], {})
        if isinstance(self._scheduler, lr_scheduler.ReduceLROnPlateau):
            return self._build_plateau_plan(task)
        is_cycle = isinstance(self._scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
        step_unit = self._settings.schedule_every or ("step" if is_cycle else "round")
        steps_per_round = task.parameters.iterations if step_unit == "step" else 1
        end = min(task.round * steps_per_round, getattr(self._scheduler, "total_steps", task.round * steps_per_round))
        while len(self._history) < end:
            with warnings.catch_warnings(action="ignore"):  # torch warns that the optimizer has taken no step
                self._scheduler.step()
            self._history.append(_read_group_settings(self._scheduler))
        return SchedulePlan(self._history[min((task.round - 1) * steps_per_round, end - 1) : end], {})

    def _build_plateau_plan(self, task: TrainingTask) -> SchedulePlan:
        """Plan `task` from the history of validation (else training) losses of the subnode's received models."""
        validation_losses = task.learner.compute_validation_losses(task.weights, task.parameters.loss)
        if len(validation_losses):
            loss = validation_losses.mean()
        else:
            loss = task.learner.compute_training_loss(task.weights, task.parameters.loss)
        losses, scheduler = np.append(task.optimizer_state.get(LOSS_HISTORY_KEY, []), loss), self._create_scheduler()
        for previous_loss in losses[1:]:  # `losses[0]` belongs to the untrained initial model
            scheduler.step(previous_loss)
        return SchedulePlan([_read_group_settings(scheduler)], {LOSS_HISTORY_KEY: losses})

    def _create_scheduler(self) -> Any:
        name = self._settings.schedule
        factory = resolve_factory(name, schedules, lr_scheduler, lr_scheduler.LRScheduler)
        scheduler = factory(self._create_optimizer(), **self._settings.schedule_options)
        if not isinstance(scheduler, lr_scheduler.LRScheduler):
            raise CellfedError(f"schedule {name!r} returned {type(scheduler).__name__}, not a scheduler")
        return scheduler


def _read_group_settings(scheduler: Any) -> GroupSettings:
    scheduled_keys = ("lr", "momentum", "betas", "weight_decay")
    return [{key: group[key] for key in scheduled_keys if key in group} for group in scheduler.optimizer.param_groups]
