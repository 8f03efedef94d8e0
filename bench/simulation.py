"""The simulator tables of `make bench`: by method, and at scale."""

import time

import numpy as np
from measurement import measure_median_of_three, open_benchmark_case

CUSTOM_METHOD_SOURCE = """
import cellfed

@cellfed.method
class Own(cellfed.Method):
    def train(self, local, received):
        return {"model": local.fit(received["model"])}
"""
SMALL_MODEL = {"model.hidden": [16], "data.generated.rows": 50}


def measure_mean_round_s(scenario: str, method: str) -> float:
    """Return the mean round time; a median would omit the rounds that include tests."""
    with open_benchmark_case() as benchmark_case:
        (benchmark_case.directory / "own.py").write_text(CUSTOM_METHOD_SOURCE)
        benchmark_case.run_cellfed(
            "simulate", scenario, {"federation.method": method, "plugins": f'["{benchmark_case.directory}/own.py"]'}
        )
        times = benchmark_case.read_round_end_times()
        return (times[-1] - times[0]) / (len(times) - 1)


def benchmark_methods() -> None:
    print("| scenario | `fedavg` | FedAvg as a user's method | `adaptive` |")
    for scenario in ("positioning", "beam", "clusters"):
        fedavg_s, *other_times_s = (
            measure_median_of_three(measure_mean_round_s, scenario, method) for method in ("fedavg", "own", "adaptive")
        )
        print(
            f"| `{scenario}` | {fedavg_s:.3g} | "
            f"{' | '.join(f'{time_s:.3g} ({time_s / fedavg_s:.2f}x)' for time_s in other_times_s)} |"
        )


def benchmark_subnode_count(subnodes: int, rounds: int, settings: dict[str, object]) -> None:
    size_settings = {"rounds": rounds, "federation.subnodes": subnodes, "limits.subnodes": subnodes}
    with open_benchmark_case() as benchmark_case:
        start_time = time.perf_counter()
        seconds = benchmark_case.run_cellfed("simulate", "clusters", SMALL_MODEL | size_settings | settings)
        total_s, memory_mb = time.perf_counter() - start_time, benchmark_case.sum_peak_memory_mb("simulate")
    print(f"{subnodes} subnodes, {settings}: {seconds:.3g} s a round, {total_s:.0f} s in all, {memory_mb:.0f} MB")


def benchmark_scale() -> None:
    benchmark_subnode_count(10_000, 4, {})
    benchmark_subnode_count(10_000, 8, {"selection.policy": "random", "selection.fraction": 0.1})
    benchmark_subnode_count(
        100_000, 5, {"selection.policy": "random", "selection.fraction": 0.01, "federation.method": "fedavg"}
    )
    for subnodes in (250, 1000, 4000):
        print(f"mixing for {subnodes} subnodes of 75,000 weights: {measure_mixing_s(subnodes):.3g} s")


def measure_mixing_s(subnodes: int) -> float:
    """Time the aggregation, the similarities and the mixing of every subnode's individualized model."""
    from ai_mgmt_node.federation.method_runner import Federation
    from cellfed import Subnode, Upload, Weights
    from cellfed.methods.individualized import Individualized
    from cellfed.runtime.process import tune_process
    from cellfed.scenarios import load_scenario
    from cellfed_core.protocol import pb

    models = np.random.default_rng(0).standard_normal((subnodes, 75_000), np.float32)
    tensors = pb.TensorList(tensors=[pb.TensorSpec(name="weight", dtype="float32", shape=[75_000])])
    federation, method = Federation(load_scenario("clusters")), Individualized()
    initial = pb.InitialModel(parts=[pb.PartHeader(part=pb.PART_WHOLE, layout=tensors)])
    federation.add_variant("", initial, {pb.PART_WHOLE: models[0]})
    server, uploads = federation.server, []
    for index, model in enumerate(models):
        record = server.subnodes[str(index)] = Subnode(str(index), "", 100, True, 0.5)
        trained = Weights(server.model.layout, {pb.PART_WHOLE: model})
        uploads.append(Upload(record, 100, 1, 0, {"model": trained}, {"model": server.model}))
    start_time = time.perf_counter()
    with tune_process():
        method.aggregate(server, uploads)
        for record in server.subnodes.values():
            method.send(server, record)
    return time.perf_counter() - start_time
