"""Times the radio and the selection policies, and measures the genetic solver and each policy's fairness.

Run with `python bench/selection.py`.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from cellfed_core.common.seeds import create_generator
from cellfed_core.config.schema.radio import Radio, Selection
from cellfed_core.radio.network import RadioNetwork
from central_node.selection import Candidates, select_subnodes

MODEL_BITS = 200_000 * 8
SAMPLE_COUNT = 640.0


def measure_median_ms(call: Callable[[], object]) -> float:
    durations_s = []
    for _ in range(15):
        start = time.process_time()
        call()
        durations_s.append(time.process_time() - start)
    return float(np.median(durations_s)) * 1e3


def build_subnode_ids(subnode_count: int) -> list[str]:
    return [f"subnode-{index:05}" for index in range(subnode_count)]


def simulate_selection_rounds(settings: Selection, subnode_count: int, blocks: int | None, rounds: int, seed: int = 0):
    """Yield each round's candidates and selected indices in the default cell, without training."""
    ids, network = build_subnode_ids(subnode_count), RadioNetwork(Radio(), seed)
    age_s, last_round = np.ones(subnode_count), np.zeros(subnode_count, dtype=np.int64)
    for round_number in range(1, rounds + 1):
        channels = network.compute_channels(ids, round_number, 0)
        time_s = MODEL_BITS / channels.downlink_bps + SAMPLE_COUNT / channels.speed + MODEL_BITS / channels.uplink_bps
        weight, samples, rng = (
            np.ones(subnode_count),
            np.full(subnode_count, SAMPLE_COUNT),
            create_generator(seed, round_number),
        )
        candidates = Candidates(ids, age_s, time_s, weight, samples, last_round, blocks, round_number, settings, rng)
        selected_indices = select_subnodes(candidates).subnodes
        yield candidates, selected_indices
        selected_mask = np.isin(np.arange(subnode_count), selected_indices)
        age_s = np.where(selected_mask, 0, age_s) + time_s[selected_indices].max()
        last_round = np.where(selected_mask, round_number, last_round)


def benchmark_speed() -> None:
    print("CPU milliseconds for 10,000 subnodes")
    ids = build_subnode_ids(10_000)
    for label, radio in {"one cell": Radio(), "7 cells, moving": Radio(cells=7, mobility_m_per_s=1)}.items():
        print(
            f"  channels, {label}: "
            f"{measure_median_ms(partial(RadioNetwork(radio, 0).compute_channels, ids, 1, 10.0)):.1f}"
        )
    for policy in ("paoi", "efficiency"):
        for blocks in (8, 1000, 5000, None):
            rounds = simulate_selection_rounds(Selection(policy=policy), len(ids), blocks, rounds=20)
            slowest_ms = max(measure_median_ms(partial(select_subnodes, candidates)) for candidates, _ in rounds)
            print(f"  {policy}, blocks {blocks}, the slowest of 20 rounds: {slowest_ms:.1f}")


def benchmark_fairness() -> None:
    print("16 subnodes, 60 rounds, 5 seeds: mean emulated seconds, fewest turns, longest wait in rounds")
    for blocks in (8, 2):
        for policy in ("all", "random", "deadline", "paoi", "efficiency"):
            runs = [
                list(simulate_selection_rounds(Selection(policy=policy), 16, blocks, 60, seed)) for seed in range(5)
            ]
            total_s = np.mean(
                [sum(candidates.time_s[selected_indices].max() for candidates, selected_indices in run) for run in runs]
            )
            min_selection_count = min(
                np.bincount(np.concatenate([selected_indices for _, selected_indices in run]), minlength=16).min()
                for run in runs
            )
            max_wait_rounds = max(
                candidates.round - candidates.last_round.min() for run in runs for candidates, _ in run
            )
            print(f"  {policy}, {blocks} blocks: {total_s:.0f}, {min_selection_count}, {max_wait_rounds}")


def benchmark_genetic_gap() -> None:
    gaps, start = [], time.process_time()
    for seed in range(300):
        rng = create_generator(seed, "genetic")
        subnode_count = int(rng.integers(10, 31))
        time_s, samples = rng.lognormal(0, rng.uniform(0.1, 1.5), (2, subnode_count))
        ones, blocks = np.ones(subnode_count), int(rng.integers(1, subnode_count + 1))
        scores = []
        for settings in (Selection(policy="efficiency", solver="genetic"), Selection(policy="efficiency")):
            last_rounds = np.zeros(subnode_count, dtype=np.int64)
            candidates = Candidates(
                build_subnode_ids(subnode_count), ones, time_s, ones, samples, last_rounds, blocks, 1, settings, rng
            )
            selected_indices = select_subnodes(candidates).subnodes
            scores.append(np.sqrt(samples[selected_indices].sum()) / time_s[selected_indices].max())
        gaps.append(1 - scores[0] / scores[1])
    mean_case_ms = (time.process_time() - start) / len(gaps) * 1e3
    print(f"Genetic solver, {len(gaps)} cases of 10 to 30 subnodes, {mean_case_ms:.0f} ms each")
    print(f"  short of the optimum in {np.count_nonzero(gaps)}, by at most {max(gaps):.2%}")


if __name__ == "__main__":
    benchmark_speed()
    benchmark_fairness()
    benchmark_genetic_gap()
