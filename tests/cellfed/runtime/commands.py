"""Helpers that run `cellfed` commands as subprocesses and kill them when the test ends."""

import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil

from cellfed.api.results import Result
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.storage.snapshots import SnapshotStore
from tests.system.hosts.waiting import wait_until

TIMEOUT_S = 200
LONG_RUN_SETTINGS = {
    "rounds": 10**6,
    "federation.min_round_s": 0.05,
    "federation.subnodes": 3,
    "model.megabytes": 0.001,
}


def format_set_options(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


class CommandProcess:
    def __init__(self, *arguments, prefix=(), env=None):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [*prefix, sys.executable, "-m", "cellfed", *arguments]
        self.process = psutil.Popen(list(map(str, command)), stdout=self._log, stderr=subprocess.STDOUT, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait(TIMEOUT_S)
        self._log.close()

    @property
    def output(self):
        self._log.seek(0)
        return self._log.read()

    def wait_for_exit(self, expected_status=0, timeout_s=TIMEOUT_S):
        assert self.process.wait(timeout_s) == expected_status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def wait_until(self, condition, description, poll_interval_s=0.02):
        def check_condition():
            has_exited, result = self.process.poll() is not None, condition()
            assert result or not has_exited, f"process exited while waiting for {description}:\n{self.output}"
            return result

        return wait_until(check_condition, description, poll_interval_s)


class RunProcess(CommandProcess):
    """A `cellfed run` subprocess, with access to its run directory and child processes."""

    def __init__(self, path, settings, *arguments, scenario="echo", **process_options):
        super().__init__("run", scenario, *format_set_options(settings), "--out", path, *arguments, **process_options)
        self.directory, self.trace = RunDirectory(path), Result(path).trace

    @property
    def finished_rounds(self):
        return max(SnapshotStore(self.directory.checkpoint / "central").list_rounds(), default=0)

    @property
    def address(self):
        self.wait_until(self.directory.address.exists, "the central node's address file")
        return self.directory.address.read_text()

    def wait_for_round(self, round_number):
        self.wait_until(lambda: self.finished_rounds >= round_number, f"round {round_number}", poll_interval_s=0.005)

    def wait_for_child(self, name):
        """Wait for and return the child process `name`: central-node, ai-mgmt-node, subnode or redis-server."""

        def find_child():
            for child in self.process.children():
                with suppress(psutil.NoSuchProcess):
                    if child.status() != psutil.STATUS_ZOMBIE and name in (child.name(), *child.cmdline()):
                        return child

        return self.wait_until(find_child, f"the {name} process")


def run_to_completion(path, settings, *arguments, **process_options):
    with RunProcess(path, settings, *arguments, **process_options) as run:
        return run.wait_for_exit()


def run_failing_command(*arguments):
    """Run `cellfed` with `arguments`, assert exit status 1, and return its single error line."""
    with CommandProcess(*arguments) as command:
        (line,) = command.wait_for_exit(expected_status=1).splitlines()
    assert line.startswith("cellfed: ")
    return line


def have_exited(processes):
    def has_exited(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_exited, processes))
