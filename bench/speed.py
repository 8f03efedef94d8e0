"""Times cellfed against pfl-research, Flower and the bare transport. Run with `make bench`."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from layers import benchmark_layers
from measurement import enter_network_namespace, measure_median_of_three, open_benchmark_case
from simulation import benchmark_methods, benchmark_scale
from training_rounds import QUICK_SETUPS, benchmark_simulation

from cellfed import Result

FLOWER_PYTHON = str(Path(os.environ.get("FLOWER_PYTHON", ".venv-flower/bin/python")).absolute())
ECHO_CASES = [(8, 0.1, 400), (100, 0.1, 60), (8, 10, 16), (4, 100, 6)]


def measure_flower_echo(subnodes: int, megabytes: float, rounds: int, processes: int) -> tuple[float, float]:
    with open_benchmark_case() as peer:
        server = peer.start_peer(FLOWER_PYTHON, "flower_echo.py", "server", subnodes, megabytes, rounds)
        peer.await_port(8080)
        for _ in range(processes):
            peer.start_peer(FLOWER_PYTHON, "flower_echo.py", "clients", subnodes // processes)
        peer.wait_for_exit(server)
        return peer.parse_peer_round_s(), peer.sum_peak_memory_mb("flower_echo.py server")


def measure_bare_echo(subnodes: int, megabytes: float, rounds: int) -> float:
    with open_benchmark_case() as peer:
        peer.start_process("redis-server", "--save", "", "--client-output-buffer-limit", "pubsub 0 0 0")
        peer.await_port(6379)
        server = peer.start_peer(sys.executable, "bare.py", "server", subnodes, megabytes, rounds)
        peer.await_port(8080)
        peer.start_peer(sys.executable, "bare.py", "clients", subnodes, megabytes, rounds)
        peer.wait_for_exit(server)
        return peer.parse_peer_round_s()


def measure_cellfed_echo(
    subnodes: int, megabytes: float, rounds: int, topology: str, *options: str
) -> tuple[float, float]:
    settings = {"rounds": rounds, "model.megabytes": megabytes}
    settings |= {"federation.subnodes": subnodes, "federation.topology": topology}
    with open_benchmark_case() as benchmark_case:
        seconds = benchmark_case.run_cellfed("run", "echo", settings, *options)
        return seconds, benchmark_case.sum_peak_memory_mb("child central-node", "child ai-mgmt-node", "redis-server")


def benchmark_live_rounds() -> None:
    """Time real rounds. Flower uses the faster of one process in total and one per client (two for 100 clients)."""
    print("| subnodes x model | Flower | bare | direct | relay | relay with TLS | memory: Flower, relay |")
    for echo_case in ECHO_CASES:
        subnodes, megabytes, _ = echo_case
        results_by_process_count = {
            count: measure_flower_echo(*echo_case, count) for count in (1, subnodes if subnodes < 100 else 2)
        }
        best_process_count = min(results_by_process_count, key=results_by_process_count.get)
        flower_s, flower_mb = sorted(
            [
                results_by_process_count[best_process_count],
                measure_flower_echo(*echo_case, best_process_count),
                measure_flower_echo(*echo_case, best_process_count),
            ]
        )[1]
        cellfed_results = [
            measure_median_of_three(measure_cellfed_echo, *echo_case, *transport_options)
            for transport_options in (["direct"], ["relay"], ["relay", "--tls"])
        ]
        cells = [f"{seconds:.3g} ({flower_s / seconds:.1f}x)" for seconds, _ in cellfed_results]
        bare_s, memory = (
            measure_median_of_three(measure_bare_echo, *echo_case),
            f"{flower_mb:.0f} MB, {cellfed_results[1][1]:.0f} MB",
        )
        print(f"| {subnodes} x {megabytes} MB | {flower_s:.3g} | {bare_s:.3g} | {' | '.join(cells)} | {memory} |")


def benchmark_streams() -> None:
    seconds = {topology: measure_cellfed_echo(1000, 0.1, 12, topology)[0] for topology in ("direct", "relay")}
    print(f"1,000 real streams at 0.1 MB, s per round: {seconds}, bare {measure_bare_echo(1000, 0.1, 12):.3g}")
    for method in ("fedavg", "individualized"):
        round_s, _ = measure_median_of_three(
            measure_cellfed_echo, 6, 14, 12, "relay", "--set", f"federation.method={method}"
        )
        print(f"6 x 14 MB by relay, under {method}: {round_s:.3g}")
    for subnodes, megabytes, rounds in ((8, 0.1, 400), (8, 10, 16)):
        separate_hosts_s, _ = measure_median_of_three(
            measure_cellfed_echo, subnodes, megabytes, rounds, "relay", "--hosts", str(subnodes)
        )
        print(f"{subnodes} x {megabytes} MB by relay, with a process for each subnode: {separate_hosts_s:.3g}")


def measure_command_s(*arguments: str) -> float:
    with open_benchmark_case() as benchmark_case:
        start_time = time.perf_counter()
        command = [sys.executable, "-m", "cellfed", *arguments]
        subprocess.run(command, cwd=benchmark_case.directory, check=True, capture_output=True)
        return time.perf_counter() - start_time


def measure_first_round_s() -> float:
    with open_benchmark_case() as benchmark_case:
        start_time, trace = time.perf_counter(), benchmark_case.directory / "run" / "trace.jsonl"
        process = benchmark_case.start_process(sys.executable, "-m", "cellfed", "run", "positioning", "--out", "run")
        while process.poll() is None and not (trace.exists() and b'"Aggregation"' in trace.read_bytes()):
            time.sleep(0.02)
        seconds = time.perf_counter() - start_time
        benchmark_case.wait_for_exit(process)
        return seconds


def measure_attach_latency(scenario: str, rounds: int) -> str:
    """Return the rounds and seconds from a new subnode's join request to its first upload."""
    with open_benchmark_case() as benchmark_case:
        command = [sys.executable, "-m", "cellfed"]
        benchmark_case.start_process(
            *command, "run", scenario, "--out", "run", "--port", 8080, "--set", f"rounds={rounds}"
        )
        benchmark_case.await_port(8080)
        time.sleep(3)
        benchmark_case.start_process(*command, "subnode", "--central", "127.0.0.1:8080")
        benchmark_case.wait_for_exit(benchmark_case.processes[0])
        last_record_by_step = {line["step"]: line for line in Result(benchmark_case.directory / "run").trace()}
        joined, uploaded = last_record_by_step["S1101"], last_record_by_step["S1107"]
        return f"{uploaded['round'] - joined['round']} rounds, {uploaded['time'] - joined['time']:.3f} s"


def benchmark_startup() -> None:
    for scenario, rounds in (("echo", 3000), ("clusters", 200)):
        print(f"attaching to {scenario}: {[measure_attach_latency(scenario, rounds) for _ in range(3)]}")
    print(f"cellfed --help: {statistics.median(measure_command_s('--help') for _ in range(9)):.2f} s")
    print(f"cellfed run positioning, to the end of round 1: {measure_median_of_three(measure_first_round_s):.1f} s")
    for subcommand in ("run", "simulate"):
        print(
            f"cellfed {subcommand} positioning, all of it: "
            f"{measure_median_of_three(measure_command_s, subcommand, 'positioning'):.1f} s"
        )


if __name__ == "__main__":
    enter_network_namespace()
    sys.stdout.reconfigure(line_buffering=True)
    tables = {
        "simulation": benchmark_simulation,
        "layers": benchmark_layers,
        "methods": benchmark_methods,
        "scale": benchmark_scale,
        "live": benchmark_live_rounds,
        "streams": benchmark_streams,
        "start": benchmark_startup,
    }
    for name in sys.argv[1:] or tables:
        benchmark_simulation(QUICK_SETUPS) if name == "--quick" else tables[name]()
