"""Runs the FedAvg workloads through cellfed's Python API, with the trace on.

cellfed_rounds.py ROUNDS CASE... prints each case's round times.
"""

import sys
import tempfile

from workloads import build_workload

import cellfed


def measure_round_end_times(case: str, rounds: int) -> list[float]:
    module, shards, optimizer, learning_rate, batch_size = build_workload(case)
    training = {"epochs": 1, "batch_size": batch_size, "optimizer": optimizer, "learning_rate": learning_rate}
    settings = {f"training.{key}": value for key, value in training.items()}
    settings |= {"federation.method": "fedavg", "federation.measure_every": 0}
    settings |= {"rounds": rounds, "data.validation_share": 0, "data.test_share": 0}
    with tempfile.TemporaryDirectory() as directory:
        result = cellfed.simulate(model=module, data=dict(enumerate(shards)), set=settings, out=f"{directory}/run")
        return [float(row["wall_s"]) for row in result.rounds]


if __name__ == "__main__":
    for case in sys.argv[2:]:
        print("case", case, *measure_round_end_times(case, int(sys.argv[1])), flush=True)
