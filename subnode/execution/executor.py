"""Runs the computations of one process's subnodes, and batches their concurrent training and evaluation.

A method's hooks are ordinary functions. Each runs in a greenlet that suspends at a learner call, such as `local.fit`,
until every pending subnode has reached one, so a method needs no special code to be stacked or parallelized.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from subnode.client.local import FitFunction
from subnode.execution.cohort import TRAIN, Backend, Call, Outcome, Runner, capture_outcome, submit_call
from subnode.learners.learner import TrainingResult, TrainingTask

Result = TypeVar("Result")


class _Request(NamedTuple):
    start: Callable[[], tuple[Runner, Call | Outcome]]
    """Returns the runner of a subnode's function, and its first call or its outcome."""
    future: asyncio.Future[Outcome]


@dataclass
class _Queue:
    requests: list[_Request] = field(default_factory=list)
    drain_task: asyncio.Task[None] | None = None


class CohortExecutor:
    """Executes the subnodes' blocking work, and passes their concurrent learner calls to a back end."""

    def __init__(self, backend: Backend, virtual_clock: bool) -> None:
        """With `virtual_clock`, work blocks the event loop and training takes modelled time; else it uses a thread."""
        self._backend = backend
        self._thread = None if virtual_clock else ThreadPoolExecutor(1, "executor")
        self._training_queue, self._evaluation_queue = _Queue(), _Queue()

    async def run(self, function: Callable[[], Result], run_inline: bool = False) -> Result:
        """Return the result of `function`, which runs in the executor's thread unless `run_inline` is set."""
        if run_inline or self._thread is None:
            return function()
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)

    async def evaluate(self, function: Callable[[], Result], run_inline: bool = False) -> Result:
        """Like `run`. On a virtual clock, the learner calls of `function` are batched with other subnodes' calls."""
        if run_inline or self._thread:
            return await self.run(function, run_inline)
        runner, output = _start_runner(function)
        if isinstance(output, Outcome):
            return cast(Result, output.get_value())
        self._evaluation_queue.requests.append(request := _create_request(lambda: (runner, output)))
        return cast(Result, await self._await_request(self._evaluation_queue, request))

    async def train(self, function: Callable[[FitFunction], Result], modelled_s: float, run_inline: bool) -> Result:
        """Call `function` with a fit callback that is batched with other subnodes' calls, and return its result.

        On a virtual clock this takes `modelled_s` seconds. Otherwise `run_inline` bypasses batching and the thread.
        """
        if run_inline and self._thread:
            return function(lambda task: task.learner.train([task], 1)[0])
        self._training_queue.requests.append(request := _create_request(partial(_start_runner, function, _fit)))
        if self._thread is None:
            await asyncio.sleep(modelled_s)
        return cast(Result, await self._await_request(self._training_queue, request))

    async def _await_request(self, queue: _Queue, request: _Request) -> Any:
        if not request.future.done() and not queue.drain_task:
            queue.drain_task = asyncio.create_task(self._drain_queue(queue))
        return (await request.future).get_value()

    async def _drain_queue(self, queue: _Queue) -> None:
        while queue.requests:
            for request, outcome in await self.run(partial(self._run_requests, queue)):
                if not request.future.done():
                    request.future.set_result(outcome)
        queue.drain_task = None

    def _run_requests(self, queue: _Queue) -> list[tuple[_Request, Outcome]]:
        # Dequeue only now, to include the requests that arrived while the thread was busy.
        requests = queue.requests[:]
        del queue.requests[: len(requests)]
        runners, first_outputs = zip(*(request.start() for request in requests), strict=True)
        outputs = list(first_outputs)
        while calls := {index: output for index, output in enumerate(outputs) if isinstance(output, Call)}:
            # Evaluations run first, so that the training that follows them joins the same stacks.
            calls = {index: call for index, call in calls.items() if call.name != TRAIN} or calls
            for index, outcome in zip(calls, self._backend.run_calls(list(calls.values())), strict=True):
                outputs[index] = runners[index].switch(outcome)
        return list(zip(requests, outputs, strict=True))


def _create_request(start: Callable[[], tuple[Runner, Call | Outcome]]) -> _Request:
    return _Request(start, asyncio.get_running_loop().create_future())


def _start_runner(function: Callable[..., Any], *arguments: Any) -> tuple[Runner, Call | Outcome]:
    runner = Runner(capture_outcome)
    return runner, runner.switch(function, *arguments)


def _fit(task: TrainingTask) -> TrainingResult:
    return cast(TrainingResult, submit_call(Call(task.learner, TRAIN, (task,))))
