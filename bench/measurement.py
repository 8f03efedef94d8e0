"""Starts a benchmark case's processes without network access, and measures their round times and peak memory."""

import csv
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil

PEERS_DIRECTORY = Path(__file__).resolve().parent / "peers"
PEER_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONPATH": str(PEERS_DIRECTORY),
}


def enter_network_namespace() -> None:
    """Re-execute in a loopback-only network namespace, because Flower and Ray open outbound connections."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return
    if os.environ.get("CELLFED_BENCH_ISOLATED"):
        sys.exit("a new network namespace has more than loopback here")
    namespace = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    command = [*namespace, "sh", "-c", 'ip link set lo up && exec "$0" "$@"', sys.executable, *sys.argv]
    os.execvpe("unshare", command, os.environ | {"CELLFED_BENCH_ISOLATED": "1"})


def compute_median_round_s(end_times: Sequence[float]) -> float:
    """Return the median round duration in seconds, excluding round 1."""
    return statistics.median(next_end - previous_end for previous_end, next_end in pairwise(end_times))


def measure_median_of_three(measure, *arguments):
    return sorted(measure(*arguments) for _ in range(3))[1]


class BenchmarkCase:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.peak_mb: dict[str, float] = {}
        """Peak resident memory in MB, by command line. Forks share most of their memory, and count as one."""
        self.processes: list[psutil.Process] = []

    def start_process(self, *command: object, **environment: str) -> psutil.Popen:
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()} | environment
        with (self.directory / "output").open("a") as output:
            process = psutil.Popen(
                list(map(str, command)), cwd=self.directory, env=environment, stdout=output, stderr=subprocess.STDOUT
            )
        self.processes.append(process)
        return process

    def start_peer(self, python: str, script: str, *arguments: object) -> psutil.Popen:
        # Without this file, Ray queries cloud providers' metadata addresses to detect its platform.
        (self.directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        home_variables = dict.fromkeys(("HOME", "RAY_TMPDIR", "FLWR_HOME"), str(self.directory))
        return self.start_process(python, PEERS_DIRECTORY / script, *arguments, **PEER_ENVIRONMENT, **home_variables)

    def await_port(self, port: int) -> None:
        for _ in range(1200):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return
            time.sleep(0.05)
        raise RuntimeError(self.output)

    def wait_for_exit(self, process: psutil.Popen) -> None:
        while process.poll() is None:
            with suppress(psutil.Error):
                self.processes += set(process.children(recursive=True)) - set(self.processes)
            for tracked_process in self.processes:
                with suppress(psutil.Error, OSError, IndexError):
                    peak_kb = Path(f"/proc/{tracked_process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                    command = " ".join(tracked_process.cmdline())
                    self.peak_mb[command] = max(self.peak_mb.get(command, 0), int(peak_kb) * 1024 / 1e6)
            time.sleep(0.25)
        if process.returncode:
            raise RuntimeError(self.output)

    def sum_peak_memory_mb(self, *names: str) -> float:
        return sum(peak for command, peak in self.peak_mb.items() if any(name in command for name in names))

    @property
    def output(self) -> str:
        return (self.directory / "output").read_text()

    def parse_peer_round_s(self) -> float:
        return compute_median_round_s(
            [float(line.split()[1]) for line in self.output.splitlines() if line.startswith("round ")]
        )

    def run_cellfed(self, subcommand: str, scenario: object, settings: dict[str, object], *options: str) -> float:
        """Run `cellfed SUBCOMMAND` and return the median seconds per round from its rounds.csv."""
        assignments = [argument for key, value in settings.items() for argument in ("--set", f"{key}={value}")]
        command = [sys.executable, "-m", "cellfed", subcommand, scenario, "--out", "run", *assignments, *options]
        self.wait_for_exit(self.start_process(*command))
        return compute_median_round_s(self.read_round_end_times())

    def read_round_end_times(self) -> list[float]:
        with (self.directory / "run" / "rounds.csv").open() as file:
            return [float(row["wall_s"]) for row in csv.DictReader(file)]


@contextmanager
def open_benchmark_case() -> Iterator[BenchmarkCase]:
    with tempfile.TemporaryDirectory(prefix="bench") as directory:
        benchmark_case = BenchmarkCase(Path(directory))
        try:
            yield benchmark_case
        finally:
            for process in benchmark_case.processes:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(benchmark_case.processes, 10)
