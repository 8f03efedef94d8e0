"""Times rounds on the Compose cluster, which has TLS and a container for each subnode. It needs a Docker engine."""

import csv
import os
import secrets
import subprocess
from pathlib import Path

from measurement import compute_median_round_s

ROOT = Path(__file__).resolve().parents[1]


def measure_compose_round_s(subnodes: int, megabytes: float, rounds: int) -> float:
    environment = os.environ | {
        "COMPOSE_PROJECT_NAME": f"cellfed-bench-{secrets.token_hex(3)}",
        "CELLFED_SCENARIO": "echo",
        "CELLFED_SUBNODES": str(subnodes),
        "CELLFED_SET": f"rounds={rounds} model.megabytes={megabytes} federation.min_round_s=0",
        "CELLFED_VIEWER_PORT": "0",
    }

    def run_compose(*arguments: str) -> str:
        command = ["docker", "compose", *arguments]
        return subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout

    try:
        run_compose("up", "--detach", "--build")
        run_compose("wait", "central-node")
        rows = csv.DictReader(run_compose("exec", "-T", "viewer", "sh", "-c", "cat /runs/*/rounds.csv").splitlines())
        return compute_median_round_s([float(row["wall_s"]) for row in rows])
    finally:
        run_compose("down", "--volumes")


if __name__ == "__main__":
    for subnodes, megabytes, rounds in ((8, 0.1, 1000), (8, 10, 40)):
        print(
            f"{subnodes} x {megabytes} MB in containers: "
            f"{measure_compose_round_s(subnodes, megabytes, rounds):.3g} s a round"
        )
