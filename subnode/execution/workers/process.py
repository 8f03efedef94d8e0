"""A worker process. As a fork it has every learner's rows and all user code, so it needs no import or main guard."""

import ctypes
import gc
import os
import signal
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

from subnode.execution.cohort import Call, InlineBackend, Outcome
from subnode.execution.workers.arena import Arena
from subnode.execution.workers.messages import MessageEncoder, decode_message
from subnode.execution.workers.user_variables import fingerprint_user_variables
from subnode.learners.learner import ModuleState, TrainingResult, replace_module_state

PR_SET_PDEATHSIG = 1


class Worker:
    """The parent's handle of a worker. Its methods raise OSError or EOFError if the worker has died."""

    def __init__(self, arena: Arena, region: int) -> None:
        """Fork a worker that stores its results in `region` of `arena`. It is killed when this thread exits."""
        self._arena, self._region, parent_pid = arena, region, os.getpid()
        self._connection, child_connection = Pipe()
        prctl = ctypes.CDLL(None).prctl
        # Python warns of forking a process that has threads. The worker uses none of their locks.
        with child_connection, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._pid = os.fork()
            if not self._pid:
                try:
                    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C, the parent finishes its round
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
                    if os.getppid() == parent_pid:
                        _serve_requests(child_connection, arena, region)
                finally:
                    os._exit(1)

    def send_calls(self, calls: Sequence[Call], encoder: MessageEncoder) -> None:
        """Start `calls` on the worker."""
        module_states = [call.learner.module_state for call in calls]
        message = encoder.encode_value((list(map(tuple, calls)), module_states), {type(c.learner) for c in calls})
        released = self._arena.released_blocks[self._region]
        self._connection.send((message, [released.popleft() for _ in range(len(released))]))

    def receive_outcomes(self) -> tuple[list[Outcome | None], float]:
        """Return each call's outcome, or None if it must be repeated in this process, and the worker's end time."""
        message, end_time = self._connection.recv()
        return decode_message(message, self._arena.adopt_block), end_time

    def kill(self) -> None:
        """Kill and reap the worker."""
        with suppress(ProcessLookupError, ChildProcessError):  # a host program may reap all of its children
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def is_transferable(module_state: ModuleState) -> bool:
    """Return False if `module_state` refers to objects that have no encoding, and so exist only in this process."""
    return not any(getattr(changes, "opaque_objects", None) for changes in module_state.values())


def _serve_requests(connection: Connection, arena: Arena, region: int) -> NoReturn:
    gc.freeze()  # a collection would copy the inherited pages, and finalize the parent's objects
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # a progress display's thread may hold its proxy's lock
    arena.select_region(region)
    user_variables = fingerprint_user_variables()
    while True:
        message, released_blocks = connection.recv()
        for block in released_blocks:
            arena.free_block(block)
        call_fields, module_states = decode_message(message, arena.get_view)
        calls = list(map(Call._make, call_fields))
        for call, module_state in zip(calls, module_states, strict=True):
            replace_module_state(call.learner, module_state)
        outcomes = [outcome if _can_return(outcome) else None for outcome in InlineBackend(1).run_calls(calls)]
        if fingerprint_user_variables() != user_variables:  # the parent must make this change too
            outcomes = [None] * len(calls)
        connection.send((MessageEncoder(arena, copies_all=True).encode_value(outcomes), time.monotonic()))
        del calls, call_fields, outcomes


def _can_return(outcome: Outcome) -> bool:
    """Return False for an error, which may not be picklable and would lose its traceback."""
    is_training = isinstance(outcome.value, TrainingResult)
    return not outcome.error and (not is_training or is_transferable(outcome.value.module_state))
