"""Measures the error under differential privacy on 1,000 IID subnodes. Run with `python bench/privacy.py [RUNS]`."""

import logging
import statistics
import sys
import tempfile

import cellfed

HOMOGENEOUS_SETTINGS = {
    "training.iterations": 20,
    "data.generated.heterogeneity": 0,
    "federation.measure_every": 0,
    "federation.subnodes": 1000,
}
SAMPLING_SETTINGS = {"selection.policy": "random", "selection.fraction": 0.1, "radio.resource_blocks": 100}
# Local training does not depend on the subnode count, so 50 subnodes suffice.
LOCAL_SETTINGS = {"federation.method": "local", "federation.subnodes": 50}
EPSILONS = (8, 4, 2, 1)


def measure_errors_m(settings: dict[str, object], run_count: int) -> tuple[float | None, float]:
    """Return the mean errors in metres of the global model and of the subnodes' final models."""
    results = []
    for seed in range(run_count):
        with tempfile.TemporaryDirectory() as directory:
            result = cellfed.simulate(
                "positioning", set=HOMOGENEOUS_SETTINGS | settings | {"seed": seed}, out=f"{directory}/run"
            )
            results.append((result.global_mean, result.mean))
    global_error, personalized_error = zip(*results, strict=True)
    return None if None in global_error else statistics.fmean(global_error), statistics.fmean(personalized_error)


def main(run_count: int = 1) -> None:
    logging.getLogger("cellfed").setLevel(logging.ERROR)
    cases = {
        "no privacy": SAMPLING_SETTINGS,
        **{f"epsilon {epsilon}": SAMPLING_SETTINGS | {"privacy.epsilon": epsilon} for epsilon in EPSILONS},
        "training alone": LOCAL_SETTINGS,
    }
    print("| | global model | personal models |\n|---|---|---|")
    for name, settings in cases.items():
        global_error, personalized_error = measure_errors_m(settings, run_count)
        print(
            f"| {name} | {f'{global_error:.3f} m' if global_error else ''} | {personalized_error:.3f} m |", flush=True
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
