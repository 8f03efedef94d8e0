"""The update step, for one subnode's weights or a stack of several subnodes'."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cellfed_core.config.schema.learning import Training
from subnode.execution.accelerator import is_accelerator
from subnode.execution.optimizer_state import OptimizerState
from subnode.execution.optimizers import Parameters, create_optimizer
from subnode.execution.schedules import SchedulePlan
from subnode.learners.learner import TrainingTask

# As in `torch.nn.utils.clip_grad_norm_`.
CLIP_EPSILON = 1e-6


class StepOperands(NamedTuple):
    """The tensors of an update step, keyed by name. In a stack, each is a matrix with a row for each subnode."""

    weights: Mapping[str, Tensor]
    anchors: Mapping[str, Tensor]
    corrections: Mapping[str, Tensor]


class Stepper:
    """Applies optimizer steps with the schedule, proximal term, gradient correction and clipping of one task."""

    def __init__(
        self,
        operands: StepOperands,
        module: nn.Module,
        state: OptimizerState,
        task: TrainingTask,
        plan: SchedulePlan,
        settings: Training,
    ) -> None:
        self._operands, self._task, self._plan, self._clip_norm = operands, task, plan, settings.clip_norm
        self._optimizer: Any = create_optimizer(settings, Parameters(operands.weights.values(), module))
        self._groups = self._optimizer.param_groups
        self._rate_factor = task.parameters.learning_rate / settings.learning_rate
        self._set_groups([{"lr": group["lr"]} for group in self._groups if "lr" in group])
        weight_states = {weight: state[name] for name, weight in operands.weights.items() if name in state}
        self._optimizer.state.update(weight_states)
        # Some optimizers store counters in their parameter groups.
        self._initial_groups = [dict(group) for group in self._groups]
        for index, group in enumerate(self._groups):
            group.update(state.get(f"group {index}", {}))
        self._step_count = 0

    def step(self, compute_loss: Callable[[], Tensor], stacked: bool = False) -> None:
        """Take one optimizer step on `compute_loss()`. With `stacked`, clip each subnode's gradient separately."""

        def compute_gradients() -> Tensor:
            for weight in self._operands.weights.values():
                weight.grad = None
            (loss := compute_loss()).backward()
            with torch.no_grad():
                self._add_method_terms()
                if self._clip_norm:
                    self._clip_gradients(stacked)
            return loss

        if self._step_count < len(self._plan.steps):
            self._set_groups(self._plan.steps[self._step_count])
        self._step_count += 1
        if _needs_closure(type(self._optimizer).step):
            self._optimizer.step(compute_gradients)
        else:
            compute_gradients()
            self._optimizer.step()

    def get_state(self) -> OptimizerState:
        """Return the optimizer state of each weight, and the group values that the optimizer has changed."""
        optimizer_state = self._optimizer.state
        weights = self._operands.weights
        state = {name: optimizer_state[weight] for name, weight in weights.items() if optimizer_state.get(weight)}
        scheduled_settings = self._plan.steps[0][0] if self._plan.steps else {}
        for index, (group, initial_group) in enumerate(zip(self._groups, self._initial_groups, strict=True)):
            changed = {key: value for key, value in group.items() if value is not initial_group.get(key)}
            state[f"group {index}"] = {key: value for key, value in changed.items() if key not in scheduled_settings}
        return state

    def truncate_stack(self, stack_size: int) -> None:
        """Truncate the weights and optimizer state to the first `stack_size` subnodes; the others have finished."""
        for name, weight in self._operands.weights.items():
            weight.grad, weight.data = None, weight.data[:stack_size]
            state = self._optimizer.state.get(weight, {})
            for key, tensor in state.items():
                if isinstance(tensor, Tensor) and tensor.dim():
                    state[key] = tensor[:stack_size]
            for terms in (self._operands.anchors, self._operands.corrections):
                if name in terms:
                    terms[name].data = terms[name][:stack_size]

    def _set_groups(self, settings: list[dict[str, Any]]) -> None:
        for group, values in zip(self._groups, settings, strict=False):
            group.update(values, lr=values["lr"] and values["lr"] * self._rate_factor)

    def _add_method_terms(self) -> None:
        weights, anchors, corrections = self._operands
        for name in anchors.keys() | corrections.keys():
            if name in weights and (weight := weights[name]).requires_grad:
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
                if name in anchors:
                    gradient.add_(weight - anchors[name], alpha=2 * self._task.mu)
                weight.grad = gradient.add_(corrections[name]) if name in corrections else gradient

    def _clip_gradients(self, stacked: bool) -> None:
        gradients = [weight.grad for weight in self._operands.weights.values() if weight.grad is not None]
        norms: Sequence[Tensor]
        if stacked:
            norms = [torch.linalg.vector_norm(gradient, dim=1) for gradient in gradients]
        else:
            dense_gradients = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in gradients]
            norms = torch._foreach_norm(dense_gradients)
        total_norm = torch.linalg.vector_norm(torch.stack(norms, dim=-1), dim=-1, keepdim=stacked)
        factors = self._clip_norm / (total_norm + CLIP_EPSILON)
        # Skip the multiplication if no gradient needs clipping, unless that test would wait for a GPU.
        if is_accelerator(factors.device) or (factors < 1).any():
            factors.clamp_(max=1)
            for gradient in gradients:
                gradient.mul_(factors)


@cache
def _needs_closure(step: Callable[..., Any]) -> bool:
    """Return whether `step` requires a closure, as L-BFGS does to evaluate the loss several times."""
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
