"""Child processes that can be restarted, and that never outlive the launcher."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from cellfed.runtime.launcher.child import ERROR_PREFIX
from cellfed.runtime.process import LOG_FORMAT_VARIABLE
from cellfed_core.common.portability import NEW_PROCESS_GROUP_FLAGS

LogCallback = Callable[..., None]
"""Receives a line of child output and, if it is a log record, its level."""

LOG_FORMAT = "<%(levelno)d>%(message)s"
LOG_LINE_PATTERN = re.compile(r"<(\d+)>(.*)")
# The subshell kills its process group when the launcher's end of stdin closes, even if the launcher crashed.
_EXIT_ON_STDIN_CLOSE_SCRIPT = 'exec 3<&0; (read _ <&3; kill 0) >/dev/null 2>&1 & exec "$@" >&2'


def build_child_environment() -> dict[str, str]:
    """Return the environment with PYTHONPATH set to `sys.path`, so that a child can import the user's modules."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}  # noqa: PTH100


class ChildProcess:
    """A restartable subprocess whose stderr lines are passed to `log_line`."""

    def __init__(self, name: str, command: Sequence[str], log_line: LogCallback) -> None:
        self.name, self._command, self._log_line = name, command, log_line
        self._job = b""
        self.error = ""
        self._spawn_process()

    @classmethod
    def spawn_python(cls, role: str, preload: Sequence[str], log_line: LogCallback) -> "ChildProcess":
        """Start a node process for `role`, which imports the `preload` modules and waits for its job."""
        return cls(role, [sys.executable, "-P", "-m", "cellfed.runtime.launcher.child", role, *preload], log_line)

    @classmethod
    def spawn_program(cls, command: Sequence[str], log_line: LogCallback) -> "ChildProcess":
        """Start the external `command`, wrapped so that it exits with the launcher."""
        return cls(command[0], ["sh", "-c", _EXIT_ON_STDIN_CLOSE_SCRIPT, "sh", *command], log_line)

    def send_job(self, job: bytes) -> None:
        """Write `job` to the child's stdin in a background thread, and retain it for restarts."""
        self._job = job
        threading.Thread(target=self._write_job, args=(self._process,), daemon=True).start()

    def get_exit_status(self) -> int | None:
        """Return the exit status after draining stderr, or None while the process runs."""
        if (status := self._process.poll()) is not None:
            self._stderr_reader.join(1)
        return status

    def restart_process(self) -> None:
        """Kill the process, start a new one and resend the job."""
        self.kill()
        self._spawn_process()
        self.send_job(self._job)

    def stop(self, timeout_s: float) -> None:
        """Send SIGTERM and wait up to `timeout_s` for the process to exit."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)

    def kill(self) -> None:
        """Kill the process group and wait for the process to exit."""
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._process.kill()
            elif self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if self._process.stdin:
            with suppress(OSError):
                self._process.stdin.close()

    def _spawn_process(self) -> None:
        environment = build_child_environment()
        environment[LOG_FORMAT_VARIABLE] = LOG_FORMAT
        environment["PYTHONIOENCODING"] = "utf-8"
        environment.setdefault("GRPC_VERBOSITY", "NONE")
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
            creationflags=NEW_PROCESS_GROUP_FLAGS,
        )
        self._stderr_reader = threading.Thread(target=self._read_stderr, args=(self._process,), daemon=True)
        self._stderr_reader.start()

    def _write_job(self, process: subprocess.Popen[bytes]) -> None:
        if process.stdin:
            with suppress(OSError, ValueError):
                process.stdin.write(self._job)
                process.stdin.flush()

    def _read_stderr(self, process: subprocess.Popen[bytes]) -> None:
        if process.stderr:
            with process.stderr:
                for line in (raw_line.decode(errors="replace").rstrip() for raw_line in process.stderr):
                    if line.startswith(ERROR_PREFIX):
                        self.error = line.removeprefix(ERROR_PREFIX)
                    elif match := LOG_LINE_PATTERN.fullmatch(line):
                        self._log_line(match[2], int(match[1]))
                    else:
                        self._log_line(line)
