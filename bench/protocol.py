"""Measures the processor time of the simulator's protocol, in milliseconds per subnode and round.

Usage: python bench/protocol.py [SUBNODES]
`echo` trains nothing and its model has 1 kB, so only messages, checks and the trace remain.
"""

import sys
import tempfile
import time

import cellfed

SHORT_ROUND_COUNT, LONG_ROUND_COUNT = 2, 32


def measure_run_s(subnode_count: int, round_count: int, settings: dict[str, object]) -> float:
    settings = settings | {"rounds": round_count, "federation.subnodes": subnode_count, "model.megabytes": 0.001}
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        cellfed.simulate("echo", set=settings, out=f"{directory}/run")
        return time.process_time() - start_time


if __name__ == "__main__":
    subnode_count = int(sys.argv[1]) if sys.argv[1:] else 300
    measure_run_s(2, 1, {})  # imports the simulator
    for name, settings in (("no radio", {}), ("umi", {"radio.environment": "umi"})):
        short_s, long_s = (
            measure_run_s(subnode_count, count, settings) for count in (SHORT_ROUND_COUNT, LONG_ROUND_COUNT)
        )
        print(f"{name}: {1e3 * (long_s - short_s) / (LONG_ROUND_COUNT - SHORT_ROUND_COUNT) / subnode_count:.2f} ms")
