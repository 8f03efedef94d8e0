"""The trends of three papers on a small synthetic task. It rewrites the tables of docs/papers.md.

python bench/papers.py [errors] [access] [age]. The exit code is 1 if a trend does not hold.
"""

import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

import cellfed

RESULTS_PAGE = Path(__file__).parents[1] / "docs" / "papers.md"
SEEDS = range(3)
CLASS_COUNT, FEATURE_COUNT, CLASS_SEPARATION, TEST_ROW_COUNT = 10, 64, 0.4, 100
BANDWIDTH_HZ = 1e7
COMMON_SETTINGS = {
    "data.task": "classification",
    "data.scaling": "none",
    "data.validation_share": 0,
    "federation.method": "fedavg",
    "federation.measure_every": 0,
    "model.structure": "mlp",
    "model.hidden": [50],
    "training.optimizer": "sgd",
    "training.learning_rate": 0.2,
    "training.schedule": "constant",
    "training.iterations": 4,
    "radio.speed_spread": 1,
}


class Reproduction(NamedTuple):
    """A table, whose first row is its header, and whether it shows the paper's trend."""

    rows: list[list[object]]
    has_trend: bool


def generate_data(seed: int, row_counts: Sequence[int], classes_each: int = CLASS_COUNT) -> dict[str, Any]:
    """Return `data`, with `row_counts` rows of `classes_each` classes, and `test_data`, with all classes."""
    rng = np.random.default_rng(seed)
    centres = CLASS_SEPARATION * rng.standard_normal((CLASS_COUNT, FEATURE_COUNT))

    def generate_rows(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (centres[labels] + rng.standard_normal((len(labels), FEATURE_COUNT))).astype(np.float32), labels

    data, test_data = {}, {}
    for index, row_count in enumerate(row_counts):
        data[f"ue-{index:03}"] = generate_rows((index + np.arange(row_count) % classes_each) % CLASS_COUNT)
        test_data[f"ue-{index:03}"] = generate_rows(np.arange(TEST_ROW_COUNT) % CLASS_COUNT)
    return {"data": data, "test_data": test_data}


def simulate_seeds(
    directory: Path, settings: dict[str, Any], row_counts: Sequence[int], classes_each: int = CLASS_COUNT
) -> list[cellfed.Result]:
    return [
        cellfed.simulate(
            **generate_data(seed, row_counts, classes_each),
            set=COMMON_SETTINGS | settings | {"seed": seed},
            out=tempfile.mkdtemp(dir=directory),
        )
        for seed in SEEDS
    ]


def format_accuracy(accuracies: Sequence[float]) -> str:
    return f"{100 * fmean(accuracies):.1f} ± {100 * stdev(accuracies) / len(accuracies) ** 0.5:.1f}"


@cellfed.policy
def random_once(candidates: cellfed.Candidates) -> cellfed.Allocation:
    """Keep one selection for the whole run. It is random with respect to the channels, which the seed places."""
    subnodes = np.linspace(0, len(candidates.ids), candidates.limit, endpoint=False).astype(int)
    return cellfed.Allocation(subnodes, np.arange(candidates.limit))


def reproduce_packet_errors(directory: Path) -> Reproduction:
    """Chen et al.: accuracy by resource blocks, for joint selection and allocation against a random one."""
    settings = {"rounds": 15, "radio.packet_errors": True, "radio.retransmissions": 0, "radio.fading": False}
    settings |= {"radio.subnode_power_dbm": 20}
    policies = [{"selection.policy": "joint", "selection.age_weighted": False}, {"selection.policy": "random_once"}]
    rows: list[list[object]] = [["resource blocks", "`joint`, accuracy %", "random, accuracy %"]]
    means = []
    for block_count in (3, 6, 9):
        runs = [
            simulate_seeds(
                directory, settings | policy | {"radio.resource_blocks": block_count}, [10, 20, 30, 40, 50] * 3
            )
            for policy in policies
        ]
        accuracies = [[result.mean for result in results] for results in runs]
        rows.append([block_count, *map(format_accuracy, accuracies)])
        means.append(list(map(fmean, accuracies)))
    is_increasing = (np.diff(means, axis=0) > 0).all()
    return Reproduction(rows, bool(is_increasing) and all(joint > random for joint, random in means))


def reproduce_access(directory: Path) -> Reproduction:
    """Zhu, Wang and Huang: the latency of OFDMA over that of an analog sum in the same band, by subnode count."""
    rows: list[list[object]] = [
        ["subnodes", "OFDMA, ms", "analog, ms", "ratio", "OFDMA, accuracy %", "analog, accuracy %"]
    ]
    settings = {"rounds": 5, "radio.radius_m": 100, "radio.line_of_sight": False, "radio.shadowing": False}
    ratios, accuracy_gaps = [], []
    for count in (5, 10, 20, 40):
        digital_settings = {"radio.bandwidth_hz": BANDWIDTH_HZ / count, "uplink.compression": "float16"}
        analog_settings = {"radio.bandwidth_hz": BANDWIDTH_HZ, "uplink.access": "analog", "uplink.repetitions": 1}
        digital, analog = (
            simulate_seeds(directory, settings | access, [30] * count) for access in (digital_settings, analog_settings)
        )
        digital_s = fmean(
            max(record["fields"]["uplink_s"] for record in result.trace("LocalTraining", round=row["round"]))
            for result in digital
            for row in result.rounds
        )
        analog_s = fmean(record["airtime_s"] for result in analog for record in result.trace("AnalogSum"))
        accuracies = [[result.mean for result in results] for results in (digital, analog)]
        ratios.append(digital_s / analog_s)
        accuracy_gaps.append(abs(fmean(accuracies[0]) - fmean(accuracies[1])))
        rows.append(
            [
                count,
                f"{1e3 * digital_s:.1f}",
                f"{1e3 * analog_s:.2f}",
                f"{ratios[-1]:.0f}",
                *map(format_accuracy, accuracies),
            ]
        )
    growth = np.array(ratios[1:]) / ratios[:-1]
    return Reproduction(rows, bool(((growth > 1.5) & (growth < 2.5)).all()) and max(accuracy_gaps) < 0.02)


@cellfed.policy
def age_and_channel(candidates: cellfed.Candidates) -> np.ndarray:
    """Select by the logarithm of the rounds since a subnode's last update, times its rate."""
    utility = np.log1p(candidates.round - candidates.last_round) * candidates.channel.rate_bps[:, 0]
    return np.argsort(-utility, kind="stable")[: candidates.limit]


def reproduce_age(directory: Path) -> Reproduction:
    """Yang et al.: accuracy by round, for selection by age and channel against selection by the channel alone."""
    rows: list[list[object]] = [["rounds", "age and channel, accuracy %", "`best_channel`, accuracy %"]]
    gaps = []
    for round_count in (10, 20, 30):
        settings = {"rounds": round_count, "radio.resource_blocks": 4}
        runs = [
            simulate_seeds(directory, settings | {"selection.policy": policy}, [30] * 20, classes_each=3)
            for policy in ("age_and_channel", "best_channel")
        ]
        accuracies = [[result.mean for result in results] for results in runs]
        rows.append([round_count, *map(format_accuracy, accuracies)])
        gaps.append(fmean(accuracies[0]) - fmean(accuracies[1]))
    return Reproduction(rows, min(gaps) > 0)


REPRODUCTIONS: dict[str, Callable[[Path], Reproduction]] = {
    "errors": reproduce_packet_errors,
    "access": reproduce_access,
    "age": reproduce_age,
}


def main(names: Sequence[str]) -> int:
    exit_code = 0
    for name in names or REPRODUCTIONS:
        with tempfile.TemporaryDirectory() as directory:
            (header, *rows), has_trend = REPRODUCTIONS[name](Path(directory))
        lines = [f"| {' | '.join(map(str, row))} |\n" for row in (header, *rows)]
        table = "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])
        print(f"{name}: the trend {'holds' if has_trend else 'DOES NOT HOLD'}\n{table}", flush=True)
        RESULTS_PAGE.write_text(re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", rf"\g<1>{table}", RESULTS_PAGE.read_text()))
        exit_code |= not has_trend
    return exit_code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
