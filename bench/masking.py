"""Compares a masked round's time with Flower's SecAgg+ at the same share count. Run with `make bench-masking`."""

from measurement import enter_network_namespace, measure_median_of_three, open_benchmark_case
from speed import FLOWER_PYTHON

from cellfed_core.privacy.ring import compute_share_count

MEGABYTES = 0.1


def measure_flower_round_s(subnodes: int, rounds: int) -> float:
    with open_benchmark_case() as peer:
        peer.wait_for_exit(
            peer.start_peer(
                FLOWER_PYTHON, "flower_masked.py", subnodes, MEGABYTES, rounds, compute_share_count(subnodes)
            )
        )
        return peer.parse_peer_round_s()


def measure_cellfed_round_s(command: str, subnodes: int, rounds: int, masked: bool = True) -> float:
    settings = {"rounds": rounds, "model.megabytes": MEGABYTES, "federation.subnodes": subnodes}
    with open_benchmark_case() as benchmark_case:
        return benchmark_case.run_cellfed(
            command, "echo", settings | {"privacy.secure_aggregation": str(masked).lower()}
        )


if __name__ == "__main__":
    enter_network_namespace()
    peer_s = measure_flower_round_s(32, 6)
    print(f"Flower, simulated, 32 x {MEGABYTES} MB with {compute_share_count(32)} shares: {peer_s:.3g} s a round")
    print("| subnodes | shares | `simulate` | `run` | `run`, unmasked |")
    small_times_s = [
        measure_median_of_three(measure_cellfed_round_s, "simulate", 32, 20),
        measure_median_of_three(measure_cellfed_round_s, "run", 32, 20),
        measure_median_of_three(measure_cellfed_round_s, "run", 32, 20, False),
    ]
    print(
        f"| 32 | {compute_share_count(32)} | "
        + " | ".join(f"{time_s:.3g} ({peer_s / time_s:.1f}x)" for time_s in small_times_s)
        + " |"
    )
    large_times_s = [
        measure_cellfed_round_s("simulate", 1000, 4),
        measure_cellfed_round_s("run", 1000, 4),
        measure_cellfed_round_s("run", 1000, 4, False),
    ]
    cells = (
        f"{time_s:.3g} ({time_s / 1000 / (small_time_s / 32):.1f}x a subnode)"
        for time_s, small_time_s in zip(large_times_s, small_times_s, strict=True)
    )
    print(f"| 1000 | {compute_share_count(1000)} | {' | '.join(cells)} |")
