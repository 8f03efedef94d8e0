"""An `asyncio.timeout` equivalent for waits that rarely expire.

All waits share one timer, because one timer per message would cost 10% of a round's time.
"""

import asyncio
from typing import Any


class SharedTimeout:
    """A context manager that enforces per-task timeouts with a single timer."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._deadline_by_task: dict[asyncio.Task[Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = 0.0

    def limit_duration(self, timeout_s: float) -> "SharedTimeout":
        """Return a context manager that raises TimeoutError if the current task's wait exceeds `timeout_s`."""
        deadline = self._deadline_by_task[self._get_current_task()] = self._loop.time() + timeout_s
        if self._timer is None or deadline < self._timer_deadline:
            self._set_timer(deadline)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type is GeneratorExit:  # The coroutine is being garbage-collected outside any task.
            return
        task = self._get_current_task()
        has_expired = self._deadline_by_task.pop(task, None) is None
        if has_expired and task.uncancel() == 0 and exception_type is asyncio.CancelledError:
            raise TimeoutError

    def close(self) -> None:
        """Cancel the timer unless a wait is pending."""
        if self._timer and not self._deadline_by_task:
            self._timer.cancel()
            self._timer = None

    def _set_timer(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_deadline = self._loop.call_at(deadline, self._cancel_expired_tasks), deadline

    def _cancel_expired_tasks(self) -> None:
        self._timer = None
        for task in [task for task, deadline in self._deadline_by_task.items() if deadline <= self._timer_deadline]:
            del self._deadline_by_task[task]
            task.cancel()
        if self._deadline_by_task:
            self._set_timer(min(self._deadline_by_task.values()))

    def _get_current_task(self) -> asyncio.Task[Any]:
        task = asyncio.current_task(self._loop)  # Looking up the running loop would cost a system call.
        assert task
        return task
