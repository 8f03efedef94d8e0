"""Determines which training jobs can be stacked. Results are cached per network, loss and row count."""

from contextlib import suppress
from dataclasses import dataclass, field

from torch import nn

from cellfed_core.models import BUILT_IN_LOSSES
from subnode.execution.stacking.module import is_stack_candidate
from subnode.execution.stacking.numeric_check import run_numeric_check
from subnode.execution.stacking.proof import RowProgram, prove_row_program, trace_step
from subnode.execution.training_job import TrainingJob


@dataclass
class StackPlan:
    """The cached proof and size estimate with which a network and a loss can be stacked."""

    program: RowProgram | None
    """The calls that every step must match. None without user code, since the calls never vary."""
    max_row_width: int
    matches_by_row_count: dict[int, bool] = field(default_factory=dict)


def get_stack_plan(job: TrainingJob) -> StackPlan | None:
    """Return the cached or newly computed plan for `job`, or None if it needs the plain loop."""
    if job.task.module_state:
        return None
    plans, loss_name, row_count = job.network.stack_plans, job.task.parameters.loss, job.batch_size
    if loss_name not in plans:
        plans[loss_name] = _make_plan(job)
    if (plan := plans[loss_name]) is None or plan.program is None:
        return plan
    if row_count not in plan.matches_by_row_count:  # the module may branch on its batch size, which a stack changes
        plan.matches_by_row_count[row_count] = False
        with suppress(Exception):
            plan.program.check_trace(trace_step(job, row_count), row_count)
            plan.matches_by_row_count[row_count] = True
    return plan if plan.matches_by_row_count[row_count] else None


def _make_plan(job: TrainingJob) -> StackPlan | None:
    if is_stack_candidate(job.network):
        with suppress(Exception):  # the plain loop reports errors raised by the module itself
            program = prove_row_program(job)
            if (max_row_width := run_numeric_check(job)) is not None:
                is_fixed = job.network.is_built_in or _has_only_torch_code(job.network.module)
                return StackPlan(
                    None if is_fixed and job.task.parameters.loss in BUILT_IN_LOSSES else program, max_row_width
                )
    return None


def _has_only_torch_code(module: nn.Module) -> bool:
    return all(
        type(layer).__module__.startswith("torch.nn.modules.") and not any(map(callable, vars(layer).values()))
        for layer in module.modules()
    )
