"""Locks on open files. The operating system releases a lock when its file is closed or its process exits."""

import time
from typing import IO, Any

RETRY_INTERVAL_S = 0.02


def acquire_lock(file: IO[Any] | int, timeout_s: float = 0.0, shared: bool = False) -> bool:
    """Lock `file`, exclusively unless `shared`. Return False if it is still unavailable after `timeout_s` seconds."""
    import portalocker  # imported lazily: it loads redis-py, which most commands do not need

    lock_mode = portalocker.LOCK_SH if shared else portalocker.LOCK_EX
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            portalocker.lock(file, lock_mode | portalocker.LOCK_NB)
        except portalocker.AlreadyLocked:
            if time.monotonic() >= deadline:
                return False
            time.sleep(RETRY_INTERVAL_S)
        except portalocker.LockException as error:
            raise OSError(f"cannot lock {getattr(file, 'name', 'a file')}: {error.strerror}") from None
        else:
            return True
