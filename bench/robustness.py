"""Prints the tables of docs/robustness.md (`attacks`) and of docs/methods.md (`fedproto`, `heterofl`).

Usage: python bench/robustness.py DIRECTORY [attacks | mixing | fedproto | fedproto-4 | heterofl]...
DIRECTORY contains Fashion-MNIST's gzipped idx files. Finished runs of `attacks` and `mixing` are reused.
"""

import gzip
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from torch import nn

import cellfed
from cellfed_core.storage.run_directory import get_runs_directory

ATTACKS = ["none", "label_flip", "sign_flip", "gaussian", "alie", "ipm"]
AGGREGATORS = ["mean", "median", "trimmed_mean", "krum", "multi_krum", "geometric_median", "centered_clipping"]
SETTINGS = {"rounds": 30, "training.iterations": 10, "data.task": "classification", "federation.measure_every": 0}
ATTACK_SETTINGS = SETTINGS | {"model.hidden": [32], "federation.reject_outliers": False}
TEST_ROW_COUNT = 300


def draw_subnodes(directory: Path, class_weights: np.ndarray, row_count: int, seed: int) -> dict:
    """Return `data` and `test_data` of disjoint 14 x 14 images, with one subnode per row of `class_weights`."""
    images = np.frombuffer(
        gzip.decompress((directory / "train-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    labels = np.frombuffer(gzip.decompress((directory / "train-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    rng, splits = np.random.default_rng(seed), {"data": {}, "test_data": {}}
    pools = [list(rng.permutation(np.flatnonzero(labels == label))) for label in range(10)]
    for index, weights in enumerate(class_weights):
        for split, count in (("data", row_count), ("test_data", TEST_ROW_COUNT)):
            rows = [pools[label].pop() for label in rng.choice(10, count, p=weights / weights.sum())]
            pixels = images.reshape(-1, 14, 2, 14, 2)[rows].mean(axis=(2, 4), dtype=np.float32).reshape(count, -1)
            splits[split][f"ue-{index:02}"] = pixels / 128 - 0.5, labels[rows].astype(np.int64)
    return splits


def sweep_attacks(directory: Path, grid: dict) -> None:
    """Print the accuracy at each point of `grid` under each attack, for 16 subnodes with skewed classes."""
    rows = draw_subnodes(directory, np.random.default_rng(0).dirichlet(np.ones(10), 16), 150, 0)
    # Without an attack all subnodes are measured, so the comparison uses those that are honest in the other runs.
    findings = cellfed.sweep(
        None,
        grid | {"attack.kind": ATTACKS},
        **rows,
        set=ATTACK_SETTINGS,
        jobs=1,
        out=get_runs_directory() / "robustness",
    )
    results = [outcome.result for outcome in findings.outcomes]
    attackers = results[1].scenario.attack.subnodes
    print(ATTACKS)
    for start in range(0, len(results), len(ATTACKS)):
        means = [
            np.mean([row["metric"] for row in result.subnodes if row["id"] not in attackers]) if result else np.nan
            for result in results[start : start + len(ATTACKS)]
        ]
        print(*(findings.table[start][key] for key in grid), *(f"{mean:.3f}" for mean in means), flush=True)


def build_architecture(subnode_id: str) -> nn.Module:
    """Return a shallow MLP, a deep MLP or a CNN, in turn."""
    bodies = (
        [nn.Linear(196, 64)],
        [nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 64)],
        [nn.Unflatten(1, (1, 14, 14)), nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(288, 64)],
    )
    return nn.Sequential(*bodies[int(subnode_id[3:]) % 3], nn.ReLU(), nn.Linear(64, 10))


def measure_fedproto(directory: Path, class_count: int, row_count: int) -> None:
    """Print each architecture's accuracy, for 9 subnodes with `row_count` training rows of `class_count` classes."""
    for method in ("local", "fedproto"):
        metrics = []
        for seed in range(3):
            class_weights = np.random.default_rng(seed).permuted(np.tile(np.arange(10) < class_count, (9, 1)), axis=1)
            settings = SETTINGS | {"rounds": 20, "data.validation_share": 0, "federation.method": method, "seed": seed}
            result = cellfed.simulate(
                model=build_architecture, **draw_subnodes(directory, class_weights, row_count, seed), set=settings
            )
            metrics.append([row["metric"] for row in result.subnodes])
        print(
            method,
            np.reshape(metrics, (-1, 3)).mean(axis=0).round(3),
            "by seed",
            np.mean(metrics, axis=1).round(3),
            flush=True,
        )


def measure_heterofl(directory: Path) -> None:
    """Print each width's costs as fractions of those of the same subnodes under `fedavg`."""
    rows, totals = draw_subnodes(directory, np.ones((12, 10)), 150, 0), defaultdict(float)
    settings = SETTINGS | {"model.hidden": [128, 64], "radio.time_scale": 0, "selection.policy": "all"}
    settings |= {"rounds": 60, "training.iterations": 20}
    results = {
        name: cellfed.simulate(**rows, set=settings | {"federation.method": name}) for name in ("heterofl", "fedavg")
    }
    widths = {name: results["heterofl"].model(name).module[0].out_features for name in rows["data"]}
    for method, result in results.items():
        print(method, f"accuracy {result.mean:.3f}, emulated {result.summary['emulated_s']:.1f} s")
        for name, width in widths.items():
            totals[width, "weights", method] += sum(weight.numel() for weight in result.model(name).module.parameters())
        for record in result.trace("LocalTraining"):
            for field in ("training_s", "uplink_s"):
                totals[widths[record["source"]], field, method] += record["fields"][field]
    for width in sorted(set(widths.values())):
        fields = ("weights", "training_s", "uplink_s")
        print(
            width,
            {field: round(totals[width, field, "heterofl"] / totals[width, field, "fedavg"], 3) for field in fields},
        )


BENCHMARKS = {
    "attacks": lambda path: sweep_attacks(
        path, {"federation.method": ["fedavg"], "federation.aggregator": AGGREGATORS}
    ),
    "mixing": lambda path: sweep_attacks(
        path, {"federation.method": ["adaptive", "local"], "federation.aggregator": ["mean", "centered_clipping"]}
    ),
    "fedproto": lambda path: measure_fedproto(path, 10, 30),
    "fedproto-4": lambda path: measure_fedproto(path, 4, 20),
    "heterofl": measure_heterofl,
}

if __name__ == "__main__":
    for benchmark in sys.argv[2:] or BENCHMARKS:
        BENCHMARKS[benchmark](Path(sys.argv[1]))
