"""Compares the final models of subnodes that have three to nine rows with the global model.

Usage: python bench/tiny.py [TASK]...
CELLFED_TEST_DATA names a directory that contains ujiindoorloc/.
"""

import sys
from functools import partial

import numpy as np
from newcomers import FINAL_MEASUREMENT_ONLY, read_csv_rows

import cellfed
from cellfed.scenarios import load_scenario
from cellfed_core.data.datasets.generators import GeneratorSpec, SiteParameters, clusters, los, positioning

SEED_COUNT, REGULAR_SUBNODE_COUNT, TINY_ROW_COUNTS, TEST_ROW_COUNT = 3, 12, range(3, 10), 200
DataBySubnode = dict[str, tuple[np.ndarray, np.ndarray]]


def generate_task_data(name: str, generator_spec: GeneratorSpec, seed: int) -> tuple[DataBySubnode, DataBySubnode]:
    """Return training and test data, with tiny and regular subnodes distributed over the same environments."""
    rng, settings = np.random.default_rng(seed), load_scenario(name).data

    def sample_rows(index: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
        environment = generator_spec.environments[index % len(generator_spec.environments)]
        samples = generator_spec.generate_rows(
            SiteParameters(environment, rows, generator_spec.snr_db, settings, seed), rng
        )
        return samples.features, samples.targets

    data = {f"ordinary{index}": sample_rows(index, generator_spec.row_count) for index in range(REGULAR_SUBNODE_COUNT)}
    data |= {f"tiny{rows}": sample_rows(rows, rows) for rows in TINY_ROW_COUNTS}
    return data, {f"tiny{rows}": sample_rows(rows, TEST_ROW_COUNT) for rows in TINY_ROW_COUNTS}


def load_phone_data(seed: int) -> tuple[DataBySubnode, DataBySubnode]:
    """Return UJIIndoorLoc data: seven phones train on 3 to 9 scans and test on others; the rest have at most 400."""
    rng, rows, data, test_data = np.random.default_rng(seed), read_csv_rows("trainingData.csv.gz"), {}, {}
    levels_dbm = np.array([[row[key] for key in row if key.startswith("WAP")] for row in rows], np.float32)
    levels_dbm[levels_dbm == 100] = -105
    positions_m = np.array([[row["LONGITUDE"], row["LATITUDE"]] for row in rows], float)
    phone_ids = np.array([row["PHONEID"] for row in rows])
    for index, phone in enumerate(rng.permutation(np.unique(phone_ids))):
        row_indices = rng.permutation(np.flatnonzero(phone_ids == phone))
        name, retained_count = f"ordinary{index}", 400
        if index in TINY_ROW_COUNTS:
            name, retained_count = f"tiny{index}", index
            test_indices = row_indices[retained_count:][:TEST_ROW_COUNT]
            test_data[name] = levels_dbm[test_indices], positions_m[test_indices]
        data[name] = levels_dbm[row_indices[:retained_count]], positions_m[row_indices[:retained_count]]
    return data, test_data


TASKS = {
    "clusters": ("regression", partial(generate_task_data, "clusters", clusters.GENERATOR_SPEC)),
    "los": ("classification", partial(generate_task_data, "los", los.GENERATOR_SPEC)),
    "positioning": ("position", partial(generate_task_data, "positioning", positioning.GENERATOR_SPEC)),
    "uji": ("position", load_phone_data),
}


def measure_errors(name: str, seed: int) -> list[tuple[float, float, bool]]:
    """Return, for each tiny subnode, its model's error, the global model's error and whether it is individualized."""
    task, build_data = TASKS[name]
    data, test_data = build_data(seed)
    summary = cellfed.simulate(
        data=data, test_data=test_data, set=FINAL_MEASUREMENT_ONLY | {"seed": seed, "data.task": task}
    ).summary
    ideal_score = float(summary["metric"]["higher_is_better"])
    return [
        (
            abs(subnode_summary["metric"] - ideal_score),
            abs(subnode_summary["global_metric"] - ideal_score),
            subnode_summary["type"] == "individualized",
        )
        for subnode_summary in map(summary["subnodes"].get, test_data)
    ]


if __name__ == "__main__":
    print("| task | individualized | error | the global model's | worst ratio |")
    for name in sys.argv[1:] or TASKS:
        personalized_errors, global_errors, individualized = np.concatenate(
            [measure_errors(name, seed) for seed in range(SEED_COUNT)]
        ).T
        error_columns = (
            f"{personalized_errors.mean():.3g} | {global_errors.mean():.3g} "
            f"| {(personalized_errors / global_errors).max():.2f}"
        )
        print(f"| {name} | {individualized.sum():.0f} of {len(personalized_errors)} | {error_columns} |", flush=True)
