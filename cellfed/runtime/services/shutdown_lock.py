"""Delays a central node's exit until the operator commands on the same host have exited.

Its container stops with it, which would otherwise kill the `docker exec ... cellfed stop` that ended the run.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cellfed_core.security.keys import get_state_directory
from cellfed_core.storage.locks import acquire_lock

SHUTDOWN_TIMEOUT_S = 30.0


def _get_lock_path() -> Path:
    return get_state_directory() / "commands.lock"


def acquire_shutdown_lock() -> None:
    """Acquire the shared lock until this process exits; the file descriptor is never closed."""
    with suppress(OSError):  # the lock file is missing if no central node has run on this host
        acquire_lock(os.open(_get_lock_path(), os.O_RDONLY), shared=True)


@contextmanager
def wait_for_commands_on_exit() -> Iterator[None]:
    """Create the lock file, and on exit wait up to `SHUTDOWN_TIMEOUT_S` for commands to release it."""
    with suppress(OSError):  # the state directory is otherwise optional for a node
        get_state_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        _get_lock_path().touch()
    yield
    with suppress(OSError), _get_lock_path().open("rb") as lock:
        acquire_lock(lock, SHUTDOWN_TIMEOUT_S)
