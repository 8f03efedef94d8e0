"""Platform differences of Windows and macOS."""

import errno
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import BinaryIO, TypeVar

ResultType = TypeVar("ResultType")

IS_WINDOWS = sys.platform == "win32"
IS_CASE_INSENSITIVE = sys.platform in ("win32", "darwin")
FILE_IN_USE_TIMEOUT_S = 10.0
# Creation flags that isolate a child from the terminal's Ctrl-C on Windows. POSIX uses `start_new_session` instead.
NEW_PROCESS_GROUP_FLAGS: int = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)


def rename_with_retry(source: Path, target: Path) -> Path:
    """Rename `source` to `target`. On Windows, retry while another process (e.g. a virus scanner) has either open."""
    deadline = time.monotonic() + FILE_IN_USE_TIMEOUT_S
    while True:
        try:
            return source.replace(target)
        except PermissionError:
            if not IS_WINDOWS or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def rename_durably(source: Path, target: Path) -> None:
    """Rename `source` to `target` atomically, and sync both to disk so that the result survives a power loss."""
    _sync_to_disk(source)
    rename_with_retry(source, target)
    _sync_to_disk(target.parent)


def _sync_to_disk(path: Path) -> None:
    """Flush `path` to disk. Windows can sync only a file that is open for writing, and no directory."""
    if IS_WINDOWS and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if IS_WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # on macOS, fsync leaves the data in the drive's volatile cache
            import fcntl

            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            except OSError as error:
                # Network file systems may not support F_FULLFSYNC.
                if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                    raise
    finally:
        os.close(descriptor)


def wait_for_first_future(*futures: Future[ResultType]) -> Future[ResultType]:
    """Return the first of `futures` to complete. Polls, because on Windows Ctrl-C does not interrupt a wait."""
    while not (done := wait(futures, 0.2, FIRST_COMPLETED).done):
        pass
    return done.pop()


def detach_stdin() -> BinaryIO:
    """Return a duplicate of stdin, and redirect descriptor 0 to the null device.

    On Windows, loading a library blocks while a thread is reading from the original descriptor.
    """
    original_stdin = os.fdopen(os.dup(0), "rb")
    with Path(os.devnull).open("rb") as null_device:
        os.dup2(null_device.fileno(), 0)
    return original_stdin


def quote_shell_path(path: Path) -> str:
    """Return `path` quoted for the platform's shell."""
    return subprocess.list2cmdline([path]) if IS_WINDOWS else shlex.quote(str(path))


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
