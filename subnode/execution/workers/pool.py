"""Splits each batch of calls between this process and persistent workers.

The parent retains every call's inputs, so it repeats the share of a worker that dies.
"""

import logging
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from cellfed_core.common.portability import count_cores
from cellfed_core.models.randomness import use_seeded_generators
from cellfed_core.protocol.layout import Vector
from subnode.execution.cohort import TRAIN, Call, ForkableLearner, InlineBackend, Outcome
from subnode.execution.workers.arena import Arena
from subnode.execution.workers.messages import MessageEncoder
from subnode.execution.workers.process import Worker, is_transferable
from subnode.execution.workers.user_variables import fingerprint_user_variables

log = logging.getLogger("cellfed")

# A smaller share of a batch gains less than its messages cost.
MIN_SHARE_S = 0.001
# The cost of a fork and of the page copies after it. Forks are made once they could have saved that much.
FORK_COST_S = 0.05
# The weight of the latest batch in the estimate of each process's speed.
SPEED_SMOOTHING = 0.3
# Workers that keep dying, for example for lack of memory, are not replaced.
MAX_FAILURE_COUNT = 5


def can_fork() -> bool:
    """Return whether a fork can train. With a GPU, autograd starts threads, and then refuses to run in a fork."""
    return sys.platform == "linux" and not torch.cuda.device_count()


class WorkerPool:
    """A back end of `worker_count` processes, this one included. With None it uses as many cores as save time.

    Calls that cannot run in a fork use that many threads in this process.
    """

    def __init__(self, worker_count: int | None) -> None:
        self._max_count, self._is_automatic = worker_count or count_cores(), worker_count is None
        self._can_fork = self._max_count > 1 and can_fork()
        self._workers: list[Worker] = []
        self._arena: Arena | None = None
        self._failure_count = 0
        self._fork_revision = 0
        """The workers have current copies of the learners whose revision is below this."""
        self._unshared_s = 0.0
        """The CPU time since the last fork of the calls that lacked a worker with a current copy of their learner."""
        self._unit_cost_s: dict[str, float] = {}
        self._speeds: dict[str, Vector] = {}
        self._user_variables: list[object] = []

    def run_calls(self, calls: Sequence[Call]) -> list[Outcome]:
        """Return the outcomes of `calls`. The global generators' state does not depend on which calls ran here."""
        if len(calls) == 1:
            return InlineBackend(1).run_calls(calls)
        outcomes: dict[int, Outcome | None] = {}
        with use_seeded_generators(0):
            calls_by_name: dict[str, dict[int, Call]] = {}
            for index, call in enumerate(calls if self._can_fork else ()):
                if call.learner.can_run_in_worker() and is_transferable(call.learner.module_state):
                    calls_by_name.setdefault(call.name, {})[index] = call
            for name, named_calls in calls_by_name.items():
                outcomes |= self._distribute_calls(name, named_calls)
            remaining = {index: call for index, call in enumerate(calls) if not outcomes.get(index)}
            outcomes |= _run_here(remaining, 1 if outcomes else self._max_count)
        return [outcome for index in range(len(calls)) if (outcome := outcomes[index])]

    def close(self) -> None:
        """Kill the workers, and fork no more."""
        self._can_fork = False
        self._stop_workers()

    def _distribute_calls(self, name: str, calls: dict[int, Call]) -> dict[int, Outcome | None]:
        costs, outcomes = {index: _estimate_cost(call) for index, call in calls.items()}, dict[int, Outcome | None]()
        if name not in self._unit_cost_s:
            # The first call fills the caches that the workers inherit, and the next ones give a first estimate.
            for count in (1, 1 if self._is_automatic else 0):
                sample = {index: calls.pop(index) for index in list(calls)[:count]}
                outcomes |= self._run_timed(name, sample, costs)
        batch_s = self._unit_cost_s[name] * sum(costs[index] for index in calls)
        useful_count = max(1, int(batch_s / MIN_SHARE_S)) if self._is_automatic else self._max_count
        process_count = min(self._max_count, len(calls), useful_count)
        if process_count > 1 and self._workers and fingerprint_user_variables() != self._user_variables:
            log.info("the model's code uses a global variable that has changed, so the simulation uses one process")
            self.close()
        if process_count > 1 and self._can_fork:
            self._update_workers(calls, process_count, batch_s)
        shared = [index for index, call in calls.items() if call.learner.revision < self._fork_revision]
        workers = self._workers[: max(process_count - 1, 0)]
        if not workers or not self._arena:
            return outcomes | self._run_timed(name, calls, costs)
        speeds = self._speeds.setdefault(name, np.ones(self._max_count))[: len(workers) + 1]
        shares = _split_by_cost(shared, costs, speeds)[1:]
        encoder, start_time = MessageEncoder(self._arena), time.monotonic()
        for worker, share in zip(workers, shares, strict=True):
            with suppress(OSError):  # the death of `worker` is handled when it does not respond
                worker.send_calls([calls.pop(index) for index in share], encoder)
        outcomes |= self._run_timed(name, calls, costs)
        end_times = [time.monotonic()]
        for worker, share in zip(workers, shares, strict=True):
            with suppress(OSError, EOFError):
                share_outcomes, end_time = worker.receive_outcomes()
                outcomes.update(zip(share, share_outcomes, strict=True))
                end_times.append(end_time)
        encoder.free_copies()
        if len(end_times) == len(speeds):
            durations = np.array(end_times) - start_time
            speeds *= (durations.mean() / durations).clip(0.5, 2) ** SPEED_SMOOTHING
            speeds[:] = (speeds / speeds.mean()).clip(0.1)
        else:
            log.warning("a worker process has died, so its subnodes' work is repeated")
            self._stop_workers()
            self._failure_count += 1
            self._can_fork = self._failure_count < MAX_FAILURE_COUNT
        return outcomes

    def _run_timed(self, name: str, calls: dict[int, Call], costs: dict[int, float]) -> dict[int, Outcome | None]:
        start_time, outcomes = time.thread_time(), _run_here(calls, 1)
        if calls:
            self._unit_cost_s[name] = (time.thread_time() - start_time) / sum(costs[index] for index in calls)
        return outcomes

    def _update_workers(self, calls: dict[int, Call], process_count: int, batch_s: float) -> None:
        """Fork new workers if too few exist, or if their copies of the learners of `calls` are stale."""
        stale_fraction = sum(call.learner.revision >= self._fork_revision for call in calls.values()) / len(calls)
        self._unshared_s += batch_s * max(stale_fraction, 1 - (len(self._workers) + 1) / process_count)
        process_count = max(process_count, len(self._workers) + 1)
        if self._unshared_s <= (FORK_COST_S * process_count if self._is_automatic else 0):
            return
        self._stop_workers()
        try:
            self._arena, self._fork_revision = Arena(process_count), next(ForkableLearner.revisions)
            self._user_variables = fingerprint_user_variables()
            for region in range(1, process_count):
                self._workers.append(Worker(self._arena, region))
        except OSError as error:
            log.warning("cannot start a worker process, so the simulation continues without any: %s", error)
            self.close()

    def _stop_workers(self) -> None:
        while self._workers:
            self._workers.pop().kill()
        if self._arena:
            self._arena.close()
        self._arena, self._fork_revision, self._unshared_s = None, 0, 0


def _run_here(calls: dict[int, Call], thread_count: int) -> dict[int, Outcome | None]:
    return dict(zip(calls, InlineBackend(thread_count).run_calls(list(calls.values())), strict=True))


def _estimate_cost(call: Call) -> float:
    """Return the cost of `call` relative to others of its name. Loading and reading weights cost about one step."""
    return call.arguments[0].parameters.iterations + 1 if call.name == TRAIN else 1


def _split_by_cost(indices: list[int], costs: dict[int, float], speeds: Vector) -> list[list[int]]:
    """Split `indices` into shares whose costs are proportional to `speeds`. Equal costs stay together, for stacks."""
    ordered = np.array(sorted(indices, key=costs.__getitem__), int)
    ordered_costs = np.array([costs[index] for index in ordered.tolist()], float)
    midpoints = ordered_costs.cumsum() - ordered_costs / 2
    boundaries = midpoints.searchsorted(speeds.cumsum()[:-1] / speeds.sum() * ordered_costs.sum())
    return [share.tolist() for share in np.split(ordered, boundaries)]
