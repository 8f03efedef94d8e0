import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cellfed_core.config.schema.radio import Selection
from cellfed_core.errors import CellfedError
from central_node.selection import Candidates, policies
from central_node.selection import select_subnodes as select_choice

BUILT_IN_POLICIES = ["all", "random", "deadline", "paoi", "efficiency"]
deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def select_indices(case):
    return select_choice(case).subnodes


def make_candidates(policy, time_s, *, age_s=1, weight=1, samples=1, blocks=None, seed=0, **options):
    subnode_count = len(time_s)
    arrays = [np.ones(subnode_count) * values for values in (age_s, time_s, weight, samples)]
    ids, last_rounds = [f"ue{index:05}" for index in range(subnode_count)], np.zeros(subnode_count, dtype=np.int64)
    return Candidates(
        ids, *arrays, last_rounds, blocks, 1, Selection(policy=policy, **options), np.random.default_rng(seed)
    )


@st.composite
def draw_candidates(draw, policy, max_count):
    """Draw small integers, which make ties frequent and keep every sum exact."""
    subnode_count = draw(st.integers(1, max_count))
    time_s, age_s, weight, samples = (
        draw(st.lists(st.integers(1, max_value), min_size=subnode_count, max_size=subnode_count))
        for max_value in (8, 40, 3, 50)
    )
    blocks = draw(st.none() | st.integers(1, subnode_count + 1))
    return make_candidates(policy, time_s, age_s=age_s, weight=weight, samples=samples, blocks=blocks)


def make_random_candidates(policy, seed, max_count):
    rng = np.random.default_rng(seed)
    subnode_count = int(rng.integers(2, max_count + 1))
    time_s, age_s, samples = rng.lognormal(0, rng.uniform(0.1, 1.5, (3, 1)), (3, subnode_count))
    return make_candidates(
        policy, time_s, age_s=age_s, samples=samples, blocks=int(rng.integers(1, subnode_count + 1)), seed=seed
    )


def simulate_selections(case, rounds):
    """Return a boolean selection matrix of shape (rounds, subnodes), advancing the ages after each round."""
    selections = np.zeros((rounds, len(case.ids)), dtype=bool)
    for round, selected in enumerate(selections, start=1):
        selected[select_indices(case)] = True
        age_s = np.where(selected, 0, case.age_s) + case.time_s[selected].max()
        case = replace(case, age_s=age_s, last_round=np.where(selected, round, case.last_round), round=round + 1)
    return selections


def compute_max_wait(selections):
    return max(np.diff(np.flatnonzero([True, *column, True])).max() - 1 for column in selections.T)


def apply_reference_paoi_rule(case):
    """Return the selection under the PAoI rule as specified in docs/radio.md."""
    weights, age, times_s, all_indices = case.weight, case.age_s, case.time_s, range(len(case.ids))
    blocks = min(case.blocks or len(all_indices), len(all_indices))
    ranking = sorted(all_indices, key=lambda index: -weights[index] * age[index] / times_s[index])
    outcomes = []
    for length in range(1, blocks + 1):
        prefix = ranking[:length]
        max_time_s = max(times_s[index] for index in prefix)
        if length < blocks and times_s[ranking[length]] <= max_time_s:
            continue
        filler_indices = sorted(
            (index for index in all_indices if index not in prefix and times_s[index] <= max_time_s),
            key=lambda index: -weights[index] * age[index],
        )
        selected = sorted(prefix + filler_indices[: blocks - length])
        outcomes.append(
            (
                max_time_s * sum(weights)
                + sum(weights[index] * age[index] for index in all_indices if index not in selected),
                selected,
            )
        )
    return min(outcomes, key=lambda outcome: outcome[0])[1]


def compute_learning_efficiency(case, selected_indices):
    utility = case.samples * case.weight * case.age_s if case.settings.age_weighted else case.samples
    return math.sqrt(sum(utility[index] for index in selected_indices)) / max(
        case.time_s[index] for index in selected_indices
    )


@deterministic_settings
@given(draw_candidates("paoi", max_count=14))
def test_paoi_equals_the_candidate_rule_with_ties(case):
    assert select_indices(case) == apply_reference_paoi_rule(case)


def test_paoi_equals_the_candidate_rule_among_many():
    for seed in range(300):
        case = make_random_candidates("paoi", seed, max_count=60)
        assert select_indices(case) == apply_reference_paoi_rule(case), seed


def test_paoi_waits_for_a_straggler_once_its_age_outweighs_the_delay():
    # Without the straggler the objective is 3 * 1 + its age; with it, 3 * 10.
    assert select_indices(make_candidates("paoi", [1, 1, 10], age_s=[5, 5, 26])) == [0, 1]
    assert select_indices(make_candidates("paoi", [1, 1, 10], age_s=[5, 5, 28])) == [0, 1, 2]


@pytest.mark.parametrize("blocks", [1, 2, 5, None])
@pytest.mark.parametrize("spread", [1, 10, 100])
def test_paoi_never_starves_a_subnode(blocks, spread):
    subnode_count = 8
    case = make_candidates(
        "paoi", np.random.default_rng(spread).permutation(np.geomspace(1, spread, subnode_count)), blocks=blocks
    )
    # With one block, a subnode is selected after about `subnode_count` times its duration, and every round lasts at
    # least 1 s.
    assert compute_max_wait(simulate_selections(case, rounds=3 * subnode_count * spread)) <= subnode_count * spread


@pytest.mark.parametrize("policy", BUILT_IN_POLICIES)
@pytest.mark.parametrize("blocks", [1, 3, None])
def test_max_wait_rounds_bounds_every_wait_under_any_policy(policy, blocks):
    selections = simulate_selections(
        make_candidates(policy, np.geomspace(1, 1e6, 9), blocks=blocks, max_wait_rounds=5), rounds=60
    )
    assert compute_max_wait(selections) <= 5 + math.ceil(9 / (blocks or 9)) - 1
    assert selections.sum(axis=1).max() <= (blocks or 9)


@deterministic_settings
@given(draw_candidates("efficiency", max_count=8), st.booleans())
def test_the_exact_solver_equals_brute_force(case, age_weighted):
    case = replace(case, settings=Selection(policy="efficiency", age_weighted=age_weighted))
    subsets = (
        subset for size in range(case.limit) for subset in itertools.combinations(range(len(case.ids)), size + 1)
    )
    best = max(compute_learning_efficiency(case, subset) for subset in subsets)
    assert compute_learning_efficiency(case, select_indices(case)) == pytest.approx(best, rel=1e-12)


@pytest.mark.thorough
def test_the_genetic_solver_comes_within_one_percent_for_up_to_30_subnodes():
    for seed in range(100):
        case = make_random_candidates("efficiency", seed, max_count=30)
        evolved = select_indices(replace(case, settings=Selection(policy="efficiency", solver="genetic")))
        assert compute_learning_efficiency(case, evolved) >= 0.99 * compute_learning_efficiency(
            case, select_indices(case)
        ), seed


def test_genetic_solver_rejects_more_than_1000_subnodes():
    with pytest.raises(CellfedError, match=r"selection\.solver.*at most 1000"):
        select_indices(make_candidates("efficiency", np.ones(1001), solver="genetic"))


def test_only_age_weighted_efficiency_selects_slow_subnodes():
    for age_weighted, ever_selected in ((True, 4), (False, 2)):
        selections = simulate_selections(
            make_candidates("efficiency", [1, 1, 3, 3], blocks=2, age_weighted=age_weighted), rounds=30
        )
        assert selections.any(axis=0).sum() == ever_selected


@pytest.mark.parametrize("solver", ["exact", "genetic"])
def test_efficiency_counts_subnodes_when_none_has_rows(solver):
    assert select_indices(make_candidates("efficiency", [1, 1.1, 9], samples=0, solver=solver)) == [0, 1]


@pytest.mark.parametrize("policy", BUILT_IN_POLICIES)
def test_every_policy_selects_in_id_order_within_the_blocks(policy):
    for seed in range(50):
        case = make_random_candidates(policy, seed, max_count=20)
        selected_indices = select_indices(case)
        assert selected_indices == sorted(set(selected_indices)) and 1 <= len(selected_indices) <= case.blocks
        assert all(type(index) is int for index in selected_indices)


@pytest.mark.parametrize(("subnode_count", "blocks"), [(10, 4), (16, 8), (7, 6), (5, 1), (3, 9), (3, None)])
def test_all_policy_selects_round_robin(subnode_count, blocks):
    selections = simulate_selections(make_candidates("all", np.arange(1, subnode_count + 1), blocks=blocks), rounds=40)
    assert (selections.sum(axis=1) == min(subnode_count, blocks or subnode_count)).all()
    assert np.ptp(selections.cumsum(axis=0), axis=1).max() <= 1


@pytest.mark.parametrize(
    ("blocks", "fraction", "subnode_count"), [(None, None, 5), (7, None, 7), (7, 0.3, 3), (2, 0.9, 2), (None, 0.01, 1)]
)
def test_random_policy_selects_its_fraction_uniformly(blocks, fraction, subnode_count):
    selections = simulate_selections(
        make_candidates("random", np.arange(1, 11), blocks=blocks, fraction=fraction), rounds=600
    )
    assert (selections.sum(axis=1) == subnode_count).all()
    assert selections.mean(axis=0) == pytest.approx(subnode_count / 10, abs=0.07)


@pytest.mark.parametrize(("deadline_s", "expected"), [(None, [1, 3, 4]), (2, [1, 3]), (0.1, [1]), (9, [0, 1, 2, 3, 4])])
def test_deadline_drops_stragglers_but_never_everyone(deadline_s, expected):
    assert select_indices(make_candidates("deadline", [9, 1, 5, 2, 3], deadline_s=deadline_s)) == expected


@pytest.mark.parametrize("policy", ["deadline", "efficiency"])
@pytest.mark.parametrize(("blocks", "max_wait"), [(None, 4), (8, 8 + 1), (2, 32 + 7)])
def test_by_default_no_straggler_starves(policy, blocks, max_wait):
    case = make_candidates(policy, np.geomspace(1, 1e4, 16), blocks=blocks)
    assert compute_max_wait(simulate_selections(case, rounds=100)) <= max_wait
    unbounded = replace(case, settings=Selection(policy=policy, max_wait_rounds=0))
    assert not simulate_selections(unbounded, rounds=100)[:, -1].any()


def test_subnodes_within_the_deadline_are_selected_round_robin():
    selections = simulate_selections(make_candidates("deadline", [1, 9, 1, 1], blocks=1, deadline_s=2), rounds=9)
    assert list(selections.sum(axis=0)) == [3, 0, 3, 3]


@pytest.fixture
def isolated_registry(monkeypatch):
    monkeypatch.setattr(policies, "_entries", dict(policies.entries))


def test_custom_policy_is_registered_by_decorator(isolated_registry):
    @policies
    def select_fastest(candidates):
        return np.argsort(candidates.time_s)[: candidates.limit]

    assert select_indices(make_candidates("select_fastest", [2, 9, 1], blocks=2)) == [0, 2]


@pytest.mark.parametrize(
    ("policy_result", "expected_error"),
    [
        ([], "selected no subnode"),
        (None, "integer indices, but returned None"),
        (["ue00000"], "integer indices"),
        ([True, False, True], "integer indices"),
        ([0.0], "integer indices"),
        ([0, 3], "index 3, outside 0 to 2"),
        ([-1, 0], "index -1"),
        ([1, 1], "'ue00001' twice"),
        ([0, 1, 2], r"3 subnodes, but radio\.resource_blocks is 2"),
    ],
)
def test_invalid_selection_error_names_the_policy(isolated_registry, policy_result, expected_error):
    policies.named("mine")(lambda _: policy_result)
    with pytest.raises(CellfedError, match=f"policy 'mine' .*{expected_error}"):
        select_indices(make_candidates("mine", [1, 2, 3], blocks=2))


def test_an_unknown_policy_gets_a_suggestion():
    with pytest.raises(CellfedError, match="did you mean 'paoi'"):
        select_indices(make_candidates("aoi", [1]))
