"""Subnodes with few validation rows pool their test results with those of similar subnodes."""

import numpy as np
import pytest
from pytest import approx

import cellfed
from cellfed_core.coordination.member import Member
from cellfed_core.protocol import pb
from central_node.evaluation.pooling import ISOLATION_COST, pool_result
from tests.cluster import LINEAR, make_linear_data


def make_member(validation_rows, training_rows, gains=()):
    return Member("", "", False, training_rows=training_rows, validation_rows=validation_rows, candidate_gains=gains)


def test_gains_are_pooled_by_rows():
    """The subnode's 10 rows have weight 1/4. With half the neighbour's training rows, it expects half the gain."""
    result = pb.TestResult(candidate_gains=[-0.8, 0.2], gain=0.2, gain_error=0.1)
    evidence = pool_result(
        result, make_member(10, 50), [(make_member(20, 100, [0.4, 0.8]), 1.0)], [0, 1], prior_rows=30
    )
    assert list(evidence.candidate_gains) == approx([-0.2 + 0.3, 0.05 + 0.3 - ISOLATION_COST])
    assert (evidence.gain, evidence.gain_error) == approx((0.35, 0.1 * (1 / 16 + 9 / 16 / 2) ** 0.5))


@pytest.mark.parametrize(("row_count", "expected"), [(10, [-1 / 4, 0.2 / 4]), (2, [-1 / 16, 0])])
def test_neighbours_are_ignored_if_their_model_doubles_the_loss(row_count, expected):
    result = pb.TestResult(candidate_gains=[-4, 0.2], gain=0.2)
    evidence = pool_result(
        result, make_member(row_count, 50), [(make_member(20, 100, [0.4, 0.8]), 1.0)], [0, 0.5], prior_rows=30
    )
    assert list(evidence.candidate_gains) == approx(expected)


@pytest.mark.parametrize(
    ("row_count", "global_loss", "expected"), [(1, 0.1, 0), (1, 0.5, 0.2), (1, 4, 0.8), (5, 0.1, 0.8)]
)
def test_a_tiny_subnode_expects_no_lower_loss_than_its_neighbours_have(row_count, global_loss, expected):
    """The neighbours' personalized models reduced their loss by 80%, to 0.4."""
    neighbour = make_member(20, 100, [0.8])
    neighbour.validation_loss = 0.4
    result = pb.TestResult(candidate_gains=[0.8], gain=0.8, global_loss=global_loss)
    assert pool_result(result, make_member(row_count, 5), [(neighbour, 1.0)], [0], prior_rows=30).gain == approx(
        expected
    )


def test_single_validation_row_does_not_cause_individualization():
    data = make_linear_data(dict.fromkeys("abcd", 1), row_count=200)
    rng = np.random.default_rng(1)
    data |= {
        f"tiny{index}": (x := rng.normal(size=(7, 2)), x[:, :1] + 0.3 * rng.normal(size=(7, 1))) for index in range(8)
    }

    def count_individualized(prior_rows):
        result = cellfed.simulate(
            LINEAR, data=data, set={"rounds": 6, "tests.every": 2, "tests.prior_rows": prior_rows}
        )
        return sum(row["type"] == "individualized" for row in result.subnodes if row["id"].startswith("tiny"))

    assert count_individualized(30) == 0 < count_individualized(0)


def test_small_subnode_adopts_the_type_of_similar_subnodes():
    data = make_linear_data({"a": 1, "b": 1, "c": 1, "d": 1, "x": -1, "y": -1}, row_count=200) | make_linear_data(
        {"tiny": -1}, row_count=8
    )
    tiny = cellfed.simulate(LINEAR, data=data, set={"rounds": 10, "tests.every": 2}).summary["subnodes"]["tiny"]
    assert (tiny["type"], tiny["metric"] < 0.2) == ("individualized", True)


def test_a_periodic_test_waits_until_the_subnode_has_trained_enough():
    settings = {"rounds": 17, "tests.every": 4, "radio.resource_blocks": 1}
    result = cellfed.simulate(LINEAR, data=make_linear_data({"a": 1, "b": 1}), set=settings)
    tested_rounds = [
        record["round"] for record in result.trace("TypeDecision", node="a") if record["fields"]["trigger"] != "final"
    ]
    assert tested_rounds == [5, 13]


@pytest.mark.parametrize("seed", range(2))
def test_no_subnode_with_under_ten_rows_ends_clearly_worse_than_with_the_global_model(seed):
    """Two large subnodes have a tilted curve, and a small subnode's update can be similar to theirs by chance."""
    rng = np.random.default_rng(seed)

    def sample_curve(row_count, tilt=0.0):
        x = rng.uniform(-2, 2, (row_count, 2))
        return x, np.sin(2 * x[:, :1]) + tilt * x[:, 1:] + 0.2 * rng.normal(size=(row_count, 1))

    data = {f"large{index}": sample_curve(200, tilt=index % 3 == 0) for index in range(6)} | {
        f"tiny{index}": sample_curve(index) for index in range(3, 10)
    }
    test_data = {name: sample_curve(200) for name in data if name.startswith("tiny")}
    settings = {"seed": seed, "rounds": 20, "model.hidden": [32], "federation.measure_every": 0}
    subnodes = cellfed.simulate(data=data, test_data=test_data, set=settings).summary["subnodes"]
    assert subnodes["large0"]["type"] == "individualized"
    assert max(subnodes[name]["metric"] / subnodes[name]["global_metric"] for name in test_data) < 1.1


def test_subnode_with_many_rows_pays_no_isolation_cost():
    result = pb.TestResult(candidate_gains=[0.2, 0.5])
    evidence = pool_result(result, make_member(60, 300), [], [0, 1], prior_rows=30)
    assert list(evidence.candidate_gains) == approx([0.2, 0.5])
