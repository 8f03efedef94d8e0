"""Selection policies and compression on the emulated radio: the last tables of docs/results.md.

python bench/radio.py selection [TASK]    a task of accuracy.py
python bench/radio.py airtime [METHOD]
python bench/radio.py cost [SUBNODES]     the CPU time of a round under each link model

The first two reuse finished runs.
"""

import sys
import time

from accuracy import FINAL_MEASUREMENT_ONLY, TASKS

import cellfed
from cellfed_core.storage.run_directory import get_runs_directory

SEED_COUNT = 3
# One resource block per subnode, so that `all` waits for every subnode. The 500 m macro cell varies the link rates.
HETEROGENEOUS_SETTINGS = {"radio.resource_blocks": 16, "radio.speed_spread": 100}
INT8 = {"uplink.compression": "int8", "downlink.compression": "int8"}
DELIVERIES = {
    "float32 unicast": {"downlink.multicast": False},
    "float32 multicast": {},
    "float32 multicast, same wait limit": {"selection.max_wait_rounds": 6},
    "int8 with uplink.bits = 8": INT8 | {"uplink.bits": 8},
    "int8": INT8,
}


def benchmark_selection(task: str = "positioning") -> None:
    """Compare selection policies. Each policy's learning rate decays to zero within its time budget."""
    print("| task | policy | share of all's time | mean | worst | rounds | Jain |")
    scenario, settings = TASKS[task]
    common_arguments = {
        "seeds": SEED_COUNT,
        "set": settings | HETEROGENEOUS_SETTINGS | FINAL_MEASUREMENT_ONLY,
        "out": get_runs_directory() / "radio" / task,
    }
    for time_fraction in (1 / 3, 1 / 2):
        table = cellfed.compare(scenario, policies=["all", "paoi"], time_share=time_fraction, **common_arguments).table
        for row in table[time_fraction > 1 / 3 :]:
            metric_columns = " | ".join(f"{row[name]:.4g}" for name in ("mean", "worst", "rounds", "jain_index"))
            print(f"| {task} | {row['policy']} | {row['emulated_s'] / table[0]['emulated_s']:.2f} | {metric_columns} |")
    (row,) = cellfed.sweep(scenario, {"rounds": [20], "selection.policy": ["all"]}, **common_arguments).table
    time_fraction = row["emulated_s"] / table[0]["emulated_s"]
    print(f"| {task} | all | {time_fraction:.2f} | {row['mean']:.4g} | {row['worst']:.4g} | 20 | 1 |")


def benchmark_airtime(method: str = "adaptive") -> None:
    print("| delivery | airtime s | saving | error | change |")
    settings = {
        "federation.subnodes": 32,
        "selection.policy": "paoi",
        "radio.resource_blocks": 8,
    } | FINAL_MEASUREMENT_ONLY
    grid, unicast, output_directory = {"federation.method": [method]}, None, get_runs_directory() / "radio" / "airtime"
    for name, delivery in DELIVERIES.items():
        (row,) = cellfed.sweep(
            "positioning", grid, seeds=SEED_COUNT, set=settings | delivery, out=output_directory
        ).table
        unicast = unicast or row
        saving, change = unicast["airtime_s"] / row["airtime_s"], row["mean"] / unicast["mean"] - 1
        print(f"| {name} | {row['airtime_s']:.0f} | {saving:.1f}x | {row['mean']:.4g} | {change:+.1%} |")


def benchmark_cost(subnode_count: str = "10000") -> None:
    """Print the CPU time per round of `echo`, in which every subnode uploads, from runs of 1 and 6 rounds."""

    def measure_cpu_s(link_model: str, round_count: int) -> float:
        settings = {"rounds": round_count, "federation.subnodes": int(subnode_count), "model.megabytes": 0.001}
        start_s = time.process_time()
        cellfed.simulate("echo", set=settings | {"radio.link_model": link_model})
        return time.process_time() - start_s

    measure_cpu_s("nr", 1)  # Excludes the imports from the measurements.
    for link_model in ("shannon", "nr"):
        print(f"{link_model}: {(measure_cpu_s(link_model, 6) - measure_cpu_s(link_model, 1)) / 5:.3f} s")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    table, *arguments = sys.argv[1:] or sys.exit(__doc__)
    {"selection": benchmark_selection, "airtime": benchmark_airtime, "cost": benchmark_cost}[table](*arguments)
