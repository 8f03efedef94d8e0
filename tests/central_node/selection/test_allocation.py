"""Policies that assign blocks and powers, compared with brute-force search."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

import cellfed
from cellfed_core.config.schema.radio import Radio, Selection
from cellfed_core.radio.network import RadioNetwork
from central_node.selection import Allocation, Candidates, policies, select_subnodes
from central_node.selection.forecast import Forecast
from tests.paths import ROOT

LOSSY_RADIO = {"packet_errors": True, "waterfall_db": 10, "retransmissions": 1}
CHANNEL_AWARE_POLICIES = ["best_channel", "proportional_fair", "update_aware", "joint"]


def make_candidates(policy, seed, subnode_count=5, blocks=3, radio=LOSSY_RADIO, **options):
    rng, ids = np.random.default_rng(seed), [f"ue{index}" for index in range(subnode_count)]
    uplinks = RadioNetwork(Radio(resource_blocks=blocks, **radio), seed).estimate_uplinks(
        ids, 1, 0, range(blocks or subnode_count)
    )
    training_s, age_s, samples, norm, served = rng.lognormal(0, 0.7, (5, subnode_count))
    forecast = Forecast(uplinks, np.full(subnode_count, 2e6), training_s, 0.02 * training_s)
    time_s, last_rounds = np.median(forecast.default_channel.time_s, axis=1), np.zeros(subnode_count, int)
    arguments = (
        ids,
        age_s,
        time_s,
        np.ones(subnode_count),
        samples,
        last_rounds,
        blocks,
        1,
        Selection(policy=policy, **options),
        rng,
    )
    return Candidates(
        *arguments,
        update_norm=norm,
        energy_left_j=np.full(subnode_count, np.inf),
        served_bps=1e6 * served,
        forecast=forecast,
    )


def iterate_matchings(subnode_count, blocks, sizes):
    for size in sizes:
        for rows in itertools.combinations(range(subnode_count), size):
            yield from ((list(rows), list(columns)) for columns in itertools.permutations(range(blocks), size))


def get_assignment(choice):
    return choice.subnodes, [choice.blocks[index] for index in choice.subnodes]


OBJECTIVES = {
    "best_channel": lambda candidates: np.log2(1 + 10 ** (candidates.channel.sinr_db / 10)),
    "update_aware": lambda candidates: candidates.update_norm[:, None] * candidates.channel.arrival,
    "proportional_fair": lambda candidates: np.log(
        1 + candidates.channel.rate_bps * candidates.channel.arrival / (9 * candidates.served_bps[:, None])
    ),
    "joint": lambda candidates: (candidates.samples * candidates.age_s)[:, None] * candidates.channel.arrival,
}


@pytest.mark.parametrize("policy", OBJECTIVES)
@pytest.mark.parametrize(("subnode_count", "blocks", "fraction"), [(5, 3, None), (3, 4, None), (5, 4, 0.4)])
def test_the_assignment_equals_brute_force(policy, subnode_count, blocks, fraction):
    size = 2 if fraction and policy != "joint" else min(subnode_count, blocks)
    for seed in range(15):
        candidates = make_candidates(policy, seed, subnode_count, blocks, fraction=fraction)
        objective, choice = OBJECTIVES[policy](candidates), select_subnodes(candidates)
        best = max(objective[matching].sum() for matching in iterate_matchings(subnode_count, blocks, [size]))
        assert len(choice.subnodes) == size and objective[get_assignment(choice)].sum() == pytest.approx(best, rel=1e-6)


def test_joint_equals_brute_force_over_subnodes_blocks_and_powers_within_its_limits():
    reduced_power_count = partial_selection_count = 0
    for seed in range(20):
        candidates = make_candidates("joint", seed, age_weighted=False, energy_j=0.07, deadline_s=2.5)
        value = np.zeros((5, 3))
        for channel in map(candidates.channel_at, range(-60, 24)):
            is_feasible = (channel.energy_j <= 0.07) & (channel.time_s <= 2.5)
            value = np.maximum(value, is_feasible * candidates.samples[:, None] * channel.arrival)
        choice, expected_samples = select_subnodes(candidates), 0
        for row, column in zip(*get_assignment(choice), strict=True):
            channel = candidates.channel_at(choice.power_dbm[row])
            assert not value.any() or (channel.energy_j[row, column] <= 0.07 and channel.time_s[row, column] <= 2.5)
            expected_samples += candidates.samples[row] * channel.arrival[row, column]
        if value.any():
            assert expected_samples == pytest.approx(
                max(value[matching].sum() for matching in iterate_matchings(5, 3, [3])), rel=1e-6
            )
        reduced_power_count, partial_selection_count = (
            reduced_power_count + (min(choice.power_dbm.values()) < 22.5),
            partial_selection_count + (len(choice.subnodes) < 3),
        )
    assert reduced_power_count > 3 and partial_selection_count


@pytest.mark.parametrize("policy", ["paoi", "efficiency"])
@pytest.mark.parametrize("radio", [LOSSY_RADIO, {"selective_blocks": True}])
def test_paoi_and_efficiency_maximize_expected_utility_per_second(policy, radio):
    for seed in range(20):
        candidates = make_candidates(policy, seed, subnode_count=8, blocks=4, radio=radio)
        (rows, columns), channel = get_assignment(select_subnodes(candidates)), candidates.channel
        utility = (candidates.age_s * (candidates.samples if policy == "efficiency" else 1))[rows]
        rates = {
            blocks: utility @ channel.arrival[rows, blocks] / channel.time_s[rows, blocks].max()
            for blocks in itertools.permutations(range(4), len(rows))
        }
        assert rates[tuple(columns)] == pytest.approx(max(rates.values()), rel=1e-6)


@pytest.mark.parametrize("policy", ["paoi", "efficiency"])
def test_paoi_and_efficiency_skip_a_subnode_whose_upload_would_be_lost(policy):
    candidates = replace(
        make_candidates(policy, 0, subnode_count=2, blocks=1),
        time_s=np.ones(2),
        samples=np.ones(2),
        age_s=np.array([2, 1]),
    )
    for gain, expected in ((1e-9, [0]), (1e-14, [1])):
        gains = np.array([[gain], [1e-9]])
        uplinks = replace(candidates.forecast.uplinks, gain=gains, mean_gain=gains)
        assert (
            select_subnodes(replace(candidates, forecast=replace(candidates.forecast, uplinks=uplinks))).subnodes
            == expected
        )


@pytest.mark.parametrize("policy", CHANNEL_AWARE_POLICIES)
def test_identical_blocks_need_no_assignment_matrix(policy):
    choice = select_subnodes(make_candidates(policy, 0, subnode_count=20_000, blocks=None, radio={}))
    assert not choice.blocks and len(choice.subnodes) == (20_000 if policy == "joint" else 10_000)


def test_an_overdue_subnode_gets_a_block_that_is_free():
    candidates = make_candidates("best_channel", 0, max_wait_rounds=2)
    overdue_index = min(set(range(5)) - set(select_subnodes(candidates).subnodes))
    choice = select_subnodes(replace(candidates, round=9, last_round=np.where(np.arange(5) == overdue_index, 1, 8)))
    assert overdue_index in choice.subnodes and sorted(choice.blocks.values()) == [0, 1, 2]


def test_proportional_fair_selects_every_subnode_unlike_best_channel():
    settings = {"rounds": 30, "model.megabytes": 0.001, "federation.subnodes": 12, "radio.resource_blocks": 2}
    selection_counts = {
        policy: [subnode["rounds_selected"] for subnode in result.subnodes]
        for policy in ("best_channel", "proportional_fair")
        for result in [cellfed.simulate("echo", set=settings | {"selection.policy": policy})]
    }
    assert min(selection_counts["best_channel"]) == 0 and min(selection_counts["proportional_fair"]) >= 3


@pytest.mark.parametrize(
    ("policy_result", "expected_error"),
    [
        (Allocation([0, 1], [2, 2]), "gave block 2 to 2 subnodes"),
        (Allocation([0, 1], [0]), "1 blocks for 2 subnodes"),
        (Allocation([0], [3]), "block 3, outside 0 to 2"),
        (Allocation([0], [0.5]), "blocks as integers"),
        (Allocation([0], power_dbm=24), "24 dBm, outside -60 to radio.subnode_power_dbm = 23"),
        (Allocation([0], power_dbm=[np.nan]), "nan dBm"),
        (Allocation([0, 1], power_dbm=[1, 2, 3]), "one for each of its 2 subnodes"),
        (([0, 1], [1, 0]), "cellfed.Allocation"),
        (([0, 1], 20.0), "cellfed.Allocation"),
    ],
)
def test_invalid_allocation_error_names_the_policy(policy_result, expected_error, monkeypatch):
    monkeypatch.setitem(policies.entries, "mine", lambda _: policy_result)
    with pytest.raises(cellfed.CellfedError, match=f"policy 'mine' .*{expected_error}"):
        select_subnodes(make_candidates("mine", 0))


def test_documented_policy_fits_ten_lines_and_its_allocation_is_applied(tmp_path):
    manual = (ROOT / "docs" / "radio.md").read_text()
    (code,) = [snippet for snippet in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "Allocation" in snippet]
    assert len([line for line in code.splitlines() if line]) <= 10
    (tmp_path / "mine.py").write_text(code)
    settings = {"rounds": 4, "plugins": [str(tmp_path / "mine.py")], "selection.policy": "reliable"}
    settings |= {"federation.method": "fedavg", "federation.subnodes": 5, "data.generated.rows": 40}
    result = cellfed.simulate("clusters", set=settings | {"radio": LOSSY_RADIO | {"resource_blocks": 3}})
    (selection,) = result.trace("Selection", round=4)
    fields, granted = selection["fields"], selection["fields"]["granted"]
    assert any(fields["loss"]) and any(fields["update_norm"]) and any(fields["energy_spent_j"])
    for subnode, block, power_dbm, rate_bps in zip(
        selection["destinations"], granted["block"], granted["power_dbm"], granted["rate_bps"], strict=True
    ):
        (training_record,), (upload_record, *_) = (
            result.trace(name, round=4, node=subnode) for name in ("LocalTraining", "LocalModelUpload")
        )
        assert training_record["fields"]["resource_block"] == block
        assert upload_record["airtime_s"] == pytest.approx(8 * upload_record["bytes"] / rate_bps, rel=1e-4)
        assert upload_record["energy_j"] == pytest.approx(
            upload_record["airtime_s"] * 10 ** (power_dbm / 10 - 3), rel=0.01
        )
