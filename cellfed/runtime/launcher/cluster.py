"""Starts the node processes, restarts any that is killed, and monitors the run until it ends."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cellfed.runtime.launcher.processes import ChildProcess
from cellfed.runtime.launcher.redis_server import RedisServer
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import RunDirectory, read_document

if TYPE_CHECKING:
    from cellfed.cli.display import Display
    from cellfed.runtime.preflight.scenario_checks import CheckedScenario
    from cellfed_core.config import Scenario

POLL_INTERVAL_S = 0.02
MAX_RESTARTS_IN_ONE_ROUND = 10
MAX_HOSTS = 8
LOOPBACK = "127.0.0.1"
SUBNODE_MODULES = ("cellfed.runtime.services.subnodes",)
TORCH_MODULES = ("subnode.learners.supervised",)


@dataclass(frozen=True)
class LaunchOptions:
    """Options of `cellfed run` that are not part of the scenario."""

    port: int = 0
    hosts: int | None = None
    """Number of subnode host processes; None selects it from the core and subnode counts."""
    tls: bool = False


class Cluster:
    """The local processes of one run: central nodes, management node, subnode hosts and Redis."""

    def __init__(self, scenario: "Scenario", options: LaunchOptions, display: "Display") -> None:
        """Spawn the processes immediately, so that their imports overlap with the scenario checks."""
        self._options, self._display = options, display
        self._subnode_modules = SUBNODE_MODULES + TORCH_MODULES * (scenario.data.task != "echo")
        self._host_processes = [self._spawn_python("subnode", *self._subnode_modules)]
        self._redis: RedisServer | None = None
        self._cell_count = scenario.federation.central_nodes
        if self._cell_count > 1:
            self._leading_process = self._spawn_python("ai-mgmt-node", "cellfed.runtime.services.leader")
            self._other_processes = [
                self._spawn_python("central-node", "cellfed.runtime.services.cell") for _ in range(self._cell_count)
            ]
        else:
            self._leading_process = self._spawn_python("central-node", "cellfed.runtime.services.central")
            is_relay = scenario.federation.topology == "relay"
            self._other_processes = (
                [self._spawn_python("ai-mgmt-node", "cellfed.runtime.services.manager")] if is_relay else []
            )

    @classmethod
    @contextmanager
    def start(cls, scenario: "Scenario", options: LaunchOptions, display: "Display") -> Iterator["Cluster"]:
        """Yield a cluster for `scenario`, and kill its processes on exit."""
        cluster = cls(scenario, options, display)
        try:
            yield cluster
        finally:
            cluster._stop()

    def run(
        self, checked_scenario: "CheckedScenario", create_directory: Callable[[], RunDirectory], ship_source: bool
    ) -> RunDirectory:
        """Send each process its job, supervise the run, and return the directory from `create_directory`.

        With `ship_source`, the data source is pickled into the subnode jobs.
        """
        from cellfed.runtime.launcher.jobs import JobBuilder
        from cellfed.runtime.services.central import Addresses
        from cellfed_core.security.keys import Keys
        from cellfed_core.transport.addresses import TLS_PREFIX, require_free_port

        options = self._options
        host = TLS_PREFIX * options.tls + LOOPBACK
        used_ports = [require_free_port(LOOPBACK, options.port)]

        def find_free_port() -> int:
            """Return an unused port. No port is bound yet, so the operating system may return one twice."""
            while (port := require_free_port(LOOPBACK, 0)) in used_ports:
                pass
            used_ports.append(port)
            return port

        central, manager = f"{host}:{used_ports[0]}", f"{host}:{find_free_port()}"
        Keys("central")  # create the keys here, so that the processes do not race to create them
        directory = create_directory()
        jobs = JobBuilder(checked_scenario, RunDirectory(directory.path.resolve()))
        self._redis = RedisServer(find_free_port(), options.tls, self._display.log_line)
        if self._cell_count > 1:
            self._leading_process.send_job(jobs.build_leader_job(manager))
            for cell, child in enumerate(self._other_processes):
                listen = f"{host}:{find_free_port()}" if cell else central
                child.send_job(jobs.build_cell_job(cell, Addresses(listen, manager, self._redis.url)))
        else:
            for child in self._other_processes:
                child.send_job(jobs.build_manager_job(manager))
            self._leading_process.send_job(jobs.build_central_job(Addresses(central, manager, self._redis.url)))
        spare_core_count = (os.cpu_count() or 1) - 1
        requested_host_count = options.hosts or min(MAX_HOSTS, spare_core_count, len(checked_scenario.started_ids) // 2)
        host_count = min(max(requested_host_count, 1), len(checked_scenario.started_ids))
        self._host_processes += [self._spawn_python("subnode", *self._subnode_modules) for _ in range(host_count - 1)]
        for child in self._host_processes[host_count:]:
            child.kill()
        del self._host_processes[host_count:]
        for index, child in enumerate(self._host_processes):
            subnode_ids = checked_scenario.started_ids[index::host_count]
            child.send_job(jobs.build_subnodes_job(central, subnode_ids, ship_source))
        self._display.log_line(f"Running in {directory.path}. Attach more with: cellfed subnode --central {central}")
        self._supervise_processes(directory)
        return directory

    def _spawn_python(self, role: str, *modules: str) -> ChildProcess:
        return ChildProcess.spawn_python(role, modules, self._display.log_line)

    def _supervise_processes(self, directory: RunDirectory) -> None:
        status: dict[str, Any] = {}
        last_mtime_ns, restart_count, max_round = time.time_ns(), 0, 0
        while True:
            is_finished = self._leading_process.get_exit_status() is not None and directory.summary.exists()
            if directory.status.exists() and (mtime_ns := directory.status.stat().st_mtime_ns) > last_mtime_ns:
                last_mtime_ns, status = mtime_ns, read_document(directory.status)
                if status["round"] > max_round:  # replaying a previous round does not reset the restart count
                    restart_count, max_round = 0, status["round"]
                self._display.show_status(status)
            if is_finished:
                return
            for child in (
                ()
                if directory.summary.exists()
                else (self._leading_process, *self._other_processes, *self._host_processes)
            ):
                if exit_code := child.get_exit_status():
                    self._restart_child(child, exit_code, restart_count := restart_count + 1)
            if self._redis:
                self._redis.restart_if_killed()
            if self._host_processes and all(child.get_exit_status() == 0 for child in self._host_processes):
                self._require_members(directory, status)
            time.sleep(POLL_INTERVAL_S)

    def _restart_child(self, child: ChildProcess, exit_code: int, restart_count: int) -> None:
        if child.error or 0 < exit_code < 128 or exit_code > 255:  # a code above 255 is a crash on Windows
            raise CellfedError(child.error or f"the {child.name} process failed with status {exit_code}")
        cause = signal.strsignal(-exit_code if exit_code < 0 else exit_code - 128)
        if restart_count > MAX_RESTARTS_IN_ONE_ROUND:
            raise CellfedError(f"the {child.name} process exits repeatedly ({cause}); is the machine out of memory?")
        self._display.log_line(f"The {child.name} process exited ({cause}), and is restarted.")
        child.restart_process()

    def _require_members(self, directory: RunDirectory, status: dict[str, Any]) -> None:
        if status.get("state") == "waiting" and status["subnodes"] and not directory.summary.exists():
            raise CellfedError(f"no subnode is left; {directory.trace} records why each one left")

    def _stop(self) -> None:
        self._leading_process.stop(timeout_s=3)
        for child in (self._leading_process, *self._host_processes, *self._other_processes):
            child.kill()
        if self._redis:
            self._redis.kill()
