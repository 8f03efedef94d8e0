"""Subnodes with very few rows, a unique class, a constant column or mismatched columns."""

import numpy as np
import pytest

import cellfed
from tests.cellfed.api.federations import make_classification_data, make_regression_data

SHORT_RUN_SETTINGS = {"rounds": 3, "model.hidden": [4], "training.iterations": 5, "tests.every": 1}


def index_subnodes_by_id(result):
    return {row["id"]: row for row in result.subnodes}


@pytest.mark.parametrize("method", ["adaptive", "individualized", "ditto"])
def test_subnodes_with_one_row_or_no_validation_rows_participate(method):
    result = cellfed.simulate(
        data=make_regression_data(rows=(1, 2, 40)), set=SHORT_RUN_SETTINGS | {"federation.method": method}
    )
    assert [record["destinations"] for record in result.trace("Aggregation")] == [["a", "b", "c"]] * 3
    one_row, two_rows, regular_subnode = result.subnodes
    assert (one_row["metric"], result.summary["metric"]["left_out"]) == (None, ["a"])
    assert str(result).endswith("were offline or failed at the end: a")
    assert result.mean == pytest.approx((two_rows["metric"] + regular_subnode["metric"]) / 2)
    assert np.isfinite(result.model("a").predict(np.eye(3))).all()


def test_a_class_that_only_one_subnode_has_is_learnt():
    data = make_classification_data() | {"c": (np.random.default_rng(0).normal(-8, 1, (60, 4)), ["jammed"] * 60)}
    result = cellfed.simulate(data=data, set={"rounds": 3, "model.hidden": [], "federation.method": "fedavg"})
    assert result.model().classes == ["jammed", "los", "nlos"]
    assert index_subnodes_by_id(result)["c"]["metric"] == 1


@pytest.mark.parametrize("constant", [0.0, 4.9e6])
def test_training_converges_with_a_constant_column(constant):
    data = {name: (np.c_[x, np.full(len(x), constant)], y) for name, (x, y) in make_regression_data().items()}
    result = cellfed.simulate(data=data, set={"rounds": 5, "model.hidden": [], "federation.method": "fedavg"})
    assert result.worst < np.std(data["c"][1]) / 2


@pytest.mark.parametrize("events", [[], [{"round": 2, "subnode": "odd", "action": "attach"}]])
def test_a_subnode_with_different_columns_is_rejected_and_the_run_continues(events):
    data = make_regression_data() | {"odd": (np.ones((20, 5)), np.ones(20))}
    result = cellfed.simulate({"events": events}, data=data, set=SHORT_RUN_SETTINGS)
    (rejection,) = result.trace("Refusal", node="odd")
    assert "inputs of shape (5,) and 1 outputs, and the federation (3,)" in rejection["fields"]["reason"]
    assert {subnode: row["rounds_selected"] for subnode, row in index_subnodes_by_id(result).items()} == {
        "a": 3,
        "b": 3,
        "c": 3,
    }
