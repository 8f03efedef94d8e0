"""The table of `make bench` that times simulated FedAvg rounds against pfl-research."""

import os
import sys
from itertools import product
from pathlib import Path

from measurement import PEERS_DIRECTORY, compute_median_round_s, open_benchmark_case

from cellfed_core.common.portability import count_cores

PFL_PYTHON = Path(os.environ.get("PFL_PYTHON", ".venv-pfl/bin/python")).absolute()
SMALL_MODELS = ("tiny", "mlp", "norm", "cnn", "gru", "transformer", "cnn2d")
# The number of rounds for each number of subnodes. The first is not timed.
ROUND_COUNTS = {4: 4, 10: 5, 16: 20, 100: 8, 1000: 4}
MODELS_BY_SUBNODE_COUNT = {16: SMALL_MODELS, 100: SMALL_MODELS, 1000: SMALL_MODELS, 10: ("cifar",), 4: ("resnet18",)}
FULL_SETUPS = {
    f"{subnode_count}:{optimizer}:{sizes}": models
    for (subnode_count, models), optimizer, sizes in product(
        MODELS_BY_SUBNODE_COUNT.items(), ("sgd", "adam"), ("equal", "unequal")
    )
}
QUICK_SETUPS = {
    **{setup: FULL_SETUPS[setup] for setup in ("16:adam:equal", "100:sgd:equal", "100:adam:unequal")},
    "1000:sgd:unequal": SMALL_MODELS[:5],
    **{setup: FULL_SETUPS[setup] for setup in ("10:sgd:equal", "4:sgd:equal")},
}


def measure_rounds(command: list[object], rounds: int, cases: list[str], **environment: str) -> dict[str, float]:
    """Run `command` on the CPU, and return the median seconds per round of each of `cases`."""
    with open_benchmark_case() as benchmark_case:
        process = benchmark_case.start_process(*command, rounds, *cases, CUDA_VISIBLE_DEVICES="", **environment)
        benchmark_case.wait_for_exit(process)
        lines = (line.split() for line in benchmark_case.output.splitlines() if line.startswith("case "))
        return {name: compute_median_round_s(list(map(float, times))) for _, name, *times in lines}


def benchmark_simulation(setups: dict[str, tuple[str, ...]] = FULL_SETUPS) -> None:
    """Print a row of seconds and ratios for each of `setups`. pfl-research is fastest with one process per core."""
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", count_cores(), "--master_addr", "127.0.0.1"]
    pfl_command = [PFL_PYTHON, *launcher, PEERS_DIRECTORY / "pfl_rounds.py"]
    print("| subnodes, optimizer, sizes | model | pfl-research | cellfed | ratio |\n|---|---|---|---|---|")
    for setup, models in setups.items():
        rounds, cases = ROUND_COUNTS[int(setup.partition(":")[0])], [f"{model}:{setup}" for model in models]
        pfl_s = measure_rounds(pfl_command, rounds, cases, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        cellfed_s = measure_rounds([sys.executable, PEERS_DIRECTORY / "cellfed_rounds.py"], rounds, cases)
        for model, case in zip(models, cases, strict=True):
            times = f"{pfl_s[case]:.3g} | {cellfed_s[case]:.3g} | {pfl_s[case] / cellfed_s[case]:.1f}x"
            print(f"| {setup.replace(':', ', ')} | {model} | {times} |")
