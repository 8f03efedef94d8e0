"""A private Redis or Valkey server for one run. Without it, broadcasts fall back to gRPC."""

import shutil
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable

from cellfed.runtime.launcher.processes import ChildProcess
from cellfed_core.security.keys import get_keys_directory

START_TIMEOUT_S = 5.0
FALLBACK_MESSAGE = "so broadcasts go to each subnode over gRPC."


class RedisServer:
    """A Redis process on loopback `port`. `url` is None if it could not be started."""

    def __init__(self, port: int, tls: bool, log_line: Callable[[str], None]) -> None:
        self._log_line, self._log = log_line, deque[str](maxlen=1)
        self._child: ChildProcess | None = None
        if sys.platform == "win32":
            log_line(f"Redis is not started on Windows, {FALLBACK_MESSAGE}")
        elif program := shutil.which("redis-server") or shutil.which("valkey-server"):
            # From 7.4 on, Redis exits if the user's locale is not installed.
            command = ["env", "LC_ALL=C", program, *_build_server_arguments(port, tls)]
            self._child = ChildProcess.spawn_program(command, self._log.append)
            deadline = time.monotonic() + START_TIMEOUT_S
            while self._child.get_exit_status() is None and time.monotonic() < deadline and not _is_listening(port):
                time.sleep(0.005)
            if (status := self._child.get_exit_status()) is not None:
                self._handle_failure(status)
        else:
            log_line(f"redis-server is not installed, {FALLBACK_MESSAGE}")
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{port}" if self._child else None

    def restart_if_killed(self) -> None:
        """Restart the server if it was killed. After any other exit it would fail again, so it is not restarted."""
        if sys.platform != "win32" and self._child and (status := self._child.get_exit_status()) is not None:
            if status in (0, -signal.SIGKILL, -signal.SIGTERM):
                self._log_line("The redis-server process exited, and is restarted.")
                self._child.restart_process()
            else:
                self._handle_failure(status)

    def kill(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None

    def _handle_failure(self, status: int) -> None:
        self.kill()
        reason = self._log[-1] if self._log else f"status {status}"
        self._log_line(f"redis-server failed ({reason}), {FALLBACK_MESSAGE}")


def _build_server_arguments(port: int, tls: bool) -> list[str]:
    keys_directory = get_keys_directory().resolve() / "redis"
    options = {
        "bind": "127.0.0.1",
        "port": 0 if tls else port,
        "save": "",
        "loglevel": "warning",
        "dir": keys_directory,
    }
    if tls:
        options |= {
            "tls-port": port,
            "tls-cert-file": keys_directory / "certificate.pem",
            "tls-key-file": keys_directory / "private_key.pem",
            "tls-auth-clients": "no",
        }
    arguments = (str(argument) for name, value in options.items() for argument in (f"--{name}", value))
    return [str(keys_directory / "redis.conf"), *arguments]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
