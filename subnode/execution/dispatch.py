"""Distributes a process's pending training jobs among stacks and threads. The distribution affects no result."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import NamedTuple

from cellfed_core.models.randomness import get_generator_states, seed_generators
from subnode.data.batch_loaders import TableBatchLoader
from subnode.execution.accelerator import get_stack_limits, is_accelerator
from subnode.execution.optimizers import is_elementwise
from subnode.execution.stacking.batch import round_up_to_padding
from subnode.execution.stacking.eligibility import get_stack_plan
from subnode.execution.stacking.optimizer_rows import compute_signature
from subnode.execution.stacking.stack import build_stacked_batch, train_stack
from subnode.execution.stacking.trace import NotStackableError
from subnode.execution.training_job import TrainingJob
from subnode.learners.learner import TrainingResult
from subnode.learners.shared_network import is_loss_stateless

# Below MIN_STACK_SIZE, arithmetic dominates the call overhead, and padding would only add to it.
MIN_STACK_SIZE = 5


class _JobGroup(NamedTuple):
    jobs: list[TrainingJob]
    padded_rows: int = 0
    """The padded row count of each batch in a stack; 0 for the plain loop."""

    @property
    def is_thread_safe(self) -> bool:
        """False if the group may use global generators, or a user's dataset, hook or loss that is not thread-safe."""
        first_job = self.jobs[0]
        if self.padded_rows:
            return True
        network = first_job.network
        is_table = isinstance(first_job.batch_loader, TableBatchLoader)
        return is_table and network.runs_in_threads and is_loss_stateless(first_job.task.parameters.loss)


def run_training_jobs(jobs: Sequence[TrainingJob], thread_count: int) -> list[TrainingResult]:
    """Train `jobs` on up to `thread_count` threads, and return their results in the same order."""
    if jobs and is_accelerator(jobs[0].network.device):
        thread_count = 1  # smaller stacks would only add kernel launches
    groups = list(_group_jobs(jobs, thread_count))
    results = None
    if min(thread_count, len(groups)) > 1 and all(group.is_thread_safe for group in groups):
        with suppress(NotStackableError):  # `results` stays None, so `_train_sequentially` runs on this thread
            results = _train_in_threads(groups, thread_count)
    trained = {
        id(job): result
        for group, outcome in zip(groups, results or map(_train_sequentially, groups), strict=True)
        for job, result in zip(group.jobs, outcome, strict=True)
    }
    return [trained[id(job)] for job in jobs]


def _train_sequentially(group: _JobGroup) -> list[TrainingResult]:
    if group.padded_rows:
        with suppress(NotStackableError):
            return _train_on_replica(group)
        if len(group.jobs) > 1:  # retry each job alone, so that its result does not depend on the group
            return [_train_sequentially(_JobGroup([job], group.padded_rows))[0] for job in group.jobs]
    (job,) = group.jobs
    seed_generators(job.task.seed)
    return [job.train_sequentially(job.network)]


def _train_on_replica(group: _JobGroup) -> list[TrainingResult]:
    first_job = group.jobs[0]
    if group.padded_rows and (plan := get_stack_plan(first_job)):
        with first_job.network.stacked_modules.acquire_instance() as module:
            return train_stack(group.jobs, module, build_stacked_batch(group.jobs, group.padded_rows), plan.program)
    with first_job.network.replicas.acquire_instance() as replica:
        return [first_job.train_sequentially(replica)]


def _train_in_threads(groups: list[_JobGroup], thread_count: int) -> list[list[TrainingResult]] | None:
    """Train `groups` in a thread pool. Return None if a module used the global random generators."""
    states = get_generator_states()
    for network in {group.jobs[0].network for group in groups}:
        network.train()  # set once here, since the threads copy the network concurrently
    pool = groups[0].jobs[0].network.get_thread_pool(thread_count)
    futures = [pool.submit(_train_on_replica, group) for group in groups]
    wait(futures)  # wait for all `futures` even after an error, since the caller reuses the network
    results = [future.result() for future in futures]
    if states == get_generator_states():
        return results
    for group in groups:
        group.jobs[0].network.runs_in_threads = False
    return None


def _group_jobs(jobs: Sequence[TrainingJob], thread_count: int) -> Iterator[_JobGroup]:
    """Split `jobs` into groups, sorted by descending step count so that the unfinished jobs are a prefix of a stack."""
    jobs_by_key: dict[tuple[object, ...], list[TrainingJob]] = {}
    for job in sorted(jobs, key=lambda job: -job.task.parameters.iterations):
        jobs_by_key.setdefault((_compute_stack_key(job), _can_stack(job)), []).append(job)
    for compatible_jobs in jobs_by_key.values():
        if (stack_size := _compute_stack_size(compatible_jobs[0])) < MIN_STACK_SIZE:
            # A stack of size 1 needs no padding, and still has the faster layers and a separate generator.
            yield from (_JobGroup([job], job.batch_size if stack_size else 0) for job in compatible_jobs)
            continue
        stack_count = math.ceil(len(compatible_jobs) / stack_size)
        if stack_count > 1:  # balance the stacks across the threads
            stack_count = min(math.ceil(stack_count / thread_count) * thread_count, len(compatible_jobs))
        padded_batch_size = round_up_to_padding(compatible_jobs[0].batch_size)
        yield from (_JobGroup(compatible_jobs[start::stack_count], padded_batch_size) for start in range(stack_count))


def _can_stack(job: TrainingJob) -> bool:
    if not isinstance(job.batch_loader, TableBatchLoader) or not is_elementwise(job.settings) or job.settings.autocast:
        return False
    if not len(job.batch_loader):
        return False  # the proof would fail on an empty table, and its result is shared by all subnodes
    if job.network.dry_run.draws_random and not job.has_peers:
        return False  # a single subnode must match a plain loop, including its dropout masks
    return get_stack_plan(job) is not None


def _compute_stack_size(job: TrainingJob) -> int:
    """Return the maximum stack size for jobs like `job`; 0 if it needs the plain loop."""
    if not _can_stack(job) or (plan := get_stack_plan(job)) is None:
        return 0
    weight_count = sum(part.size for part in job.network.list_federated_layouts())
    activation_count = round_up_to_padding(job.batch_size) * max(plan.max_row_width, 1)
    limits = get_stack_limits(job.network.device)
    return max(min(limits.size, limits.weights // weight_count, limits.activations // activation_count), 1)


def _compute_stack_key(job: TrainingJob) -> tuple[object, ...]:
    """Return the attributes of `job` that must be equal for all jobs of one stack."""
    task = job.task
    terms = task.mu, tuple(task.weights), tuple(task.anchor), tuple(task.correction), task.trainable_names
    counters = compute_signature(job.optimizer_state)
    rates = task.parameters.learning_rate, repr(job.plan.steps)
    padded_batch_size = round_up_to_padding(job.batch_size)
    return id(job.network), type(job.batch_loader), padded_batch_size, task.parameters.loss, counters, *rates, *terms
