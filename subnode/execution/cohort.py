"""Learner calls as data, so that a back end can run those of a whole cohort together."""

import itertools
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, cast
from weakref import WeakValueDictionary

from greenlet import getcurrent, greenlet

from subnode.learners.learner import TrainingTask

TRAIN = "train"
Method = TypeVar("Method", bound=Callable[..., Any])


class Call(NamedTuple):
    """A call of the learner's `@batched` method `name`, or of `train` with one TrainingTask as its arguments."""

    learner: Any
    name: str
    arguments: tuple[Any, ...]


class Outcome(NamedTuple):
    """A call's return value or exception."""

    value: Any
    error: Exception | None = None

    def get_value(self) -> Any:
        """Return `value`, or raise `error`."""
        if self.error:
            raise self.error
        return self.value


class Backend(Protocol):
    """Runs a cohort's calls. A call's outcome must not depend on the back end or on the other calls."""

    def run_calls(self, calls: Sequence[Call]) -> list[Outcome]:
        """Return the outcomes of `calls`, in the same order."""


class InlineBackend:
    """Runs calls in this process, on the CPU or the GPU. Training is stacked and uses up to `thread_count` threads."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count

    def run_calls(self, calls: Sequence[Call]) -> list[Outcome]:
        trained = iter(self._train_tasks([call.arguments[0] for call in calls if call.name == TRAIN]))
        return [
            next(trained) if name == TRAIN else capture_outcome(getattr(learner, name), *arguments)
            for learner, name, arguments in calls
        ]

    def _train_tasks(self, tasks: Sequence[TrainingTask]) -> list[Outcome]:
        """Train `tasks` together. On an error, retry each half, until it fits in memory or is one faulty task."""
        if not tasks:
            return []
        outcome = capture_outcome(tasks[0].learner.train, tasks, self._thread_count)
        if not outcome.error:
            return list(map(Outcome, outcome.value))
        if len(tasks) == 1:
            return [outcome]
        del outcome  # its traceback references the stack's memory
        return self._train_tasks(tasks[: len(tasks) // 2]) + self._train_tasks(tasks[len(tasks) // 2 :])


def capture_outcome(function: Callable[..., Any], *arguments: Any) -> Outcome:
    """Return the Outcome of `function(*arguments)`."""
    try:
        return Outcome(function(*arguments))
    except Exception as error:
        return Outcome(None, error)


class Runner(greenlet):  # type: ignore[misc]
    """Runs one subnode's function, and suspends it at each learner call by switching to the parent with a Call."""

    batches_evaluations = True


def submit_call(call: Call) -> Any:
    """Suspend the current Runner until the back end has run `call`, and return the call's value."""
    return getcurrent().parent.switch(call).get_value()


def stop_batching() -> None:
    """Run the current function's later evaluations directly, so that no other subnode runs until it returns."""
    if isinstance(runner := getcurrent(), Runner):
        runner.batches_evaluations = False


def batched(method: Method) -> Method:
    """Mark a learner's method as one that a back end may run. It must not set the learner's attributes."""
    import torch

    @wraps(method)
    def submit_or_run(learner: Any, *arguments: Any) -> Any:
        # The mode of a caller's `torch.no_grad` is per thread, so it would leak into the other runners.
        if getattr(getcurrent(), "batches_evaluations", False) and torch.is_grad_enabled():
            return submit_call(Call(learner, method.__name__, arguments))
        return method(learner, *arguments)

    return cast(Method, submit_or_run)


class ForkableLearner:
    """A learner of which a forked process can use its inherited copy, until one of its attributes is assigned.

    `module_state` is exempt, since it is sent with every call.
    """

    revisions = itertools.count(1)
    instances: ClassVar["WeakValueDictionary[int, ForkableLearner]"] = WeakValueDictionary()
    """Keyed by `id`, which a fork preserves."""
    revision = 0

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        if name != "module_state":
            if not self.revision:
                self.instances[id(self)] = self
            vars(self)["revision"] = next(self.revisions)

    def can_run_in_worker(self) -> bool:
        """Return False if the calls use a resource that processes cannot share, such as a user's open file."""
        raise NotImplementedError
