"""The trivial baseline, balanced accuracy, `cellfed evaluate`, and test rows of subnodes that never trained."""

import json

import numpy as np
import pytest

import cellfed
from cellfed_core.errors import CellfedError
from tests.cellfed.traces.commands import run_cli
from tests.cellfed_core.data.tables import FAST_SETTINGS, train_on_file, write_csv


def test_majority_class_model_is_reported_as_not_beating_the_baseline(rng):
    data = {"a": (rng.normal(size=(400, 1)), np.where(np.arange(400) % 20, "fine", "fault"))}
    result = cellfed.simulate(
        data=data, test_data={"a": (rng.normal(size=(50, 1)), ["fault"] + ["fine"] * 49)}, set=FAST_SETTINGS
    )
    assert (result.mean, result.trivial, result.summary["metric"]["others"]["balanced_accuracy"]) == (0.98, 0.98, 0.5)
    assert "does not beat the trivial baseline: always predicting the most frequent class gives 0.98" in str(result)


def test_trivial_baseline_uses_the_training_mean():
    data, test_data = {"a": ([[0.0], [1.0]], [2.0, 4.0])}, {"a": ([[0.5], [0.6]], [6.0, 7.0])}
    result = cellfed.simulate(data=data, test_data=test_data, set={"rounds": 1, "data.validation_share": 0})
    assert result.trivial == pytest.approx(np.sqrt((3**2 + 4**2) / 2))


def test_class_absent_from_training_counts_as_misclassified(rng):
    data = {"a": (np.repeat([[-1.0], [1.0]], 20, axis=0), np.repeat(["low", "high"], 20))}
    result = cellfed.simulate(data=data, test_data={"a": ([[-1.1], [9.0]], ["low", "odd"])}, set=FAST_SETTINGS)
    assert (result.model().classes, result.mean) == (["high", "low"], 0.5)


@pytest.fixture
def offset_test_features(rng):
    """Write train.csv and test.csv and return the test features per subnode. The targets of subnodes a and b differ by
    an offset, and c occurs only in test.csv.
    """

    def write_rows(name, ids, count):
        x, ue = rng.normal(size=count * len(ids)), np.repeat(ids, count)
        write_csv(name, ue=ue, x=x, y=x + 4 * (ue == "b"))
        return x.reshape(len(ids), count, 1)

    write_rows("train.csv", ["a", "b"], 100)
    return write_rows("test.csv", ["a", "b", "c"], 20)


def test_evaluate_uses_personalized_models_for_known_subnodes_and_global_otherwise(offset_test_features):
    result = train_on_file("train.csv", subnode_by="ue")
    scores = json.loads(run_cli("evaluate", result.path, "test.csv", "--json").stdout)
    errors = [
        result.model(subnode_id).predict(x) - x - shift
        for subnode_id, x, shift in zip(("a", "b", None), offset_test_features, (0, 4, 0), strict=True)
    ]
    assert [subnode_scores["metric"] for subnode_scores in scores["subnodes"].values()] == pytest.approx(
        np.sqrt(np.mean(np.square(errors), axis=(1, 2))), rel=1e-4
    )
    assert scores["all_rows"]["rmse"] == pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=1e-4)
    assert [line.split()[:3] for line in run_cli("evaluate", result.path, "test.csv").stdout.splitlines()[2:4]] == [
        ["b", result.summary["subnodes"]["b"]["type"], "20"],
        ["c", "global", "20"],
    ]
    assert result.evaluate("test.csv", subnode="b")["subnodes"]["a"]["metric"] == pytest.approx(4, abs=0.5)
    write_csv("typo.csv", ue="A", x=[0], y=[0])
    with pytest.raises(CellfedError, match="'a' and 'A' differ only"):
        result.evaluate("typo.csv")


def test_evaluate_reports_the_global_model_type_for_fedavg(offset_test_features):
    data = {"path": "train.csv", "subnode_by": "ue", "targets": ["y"]}
    result = cellfed.simulate({"data": data}, set={"federation.method": "fedavg", "rounds": 1})
    lines = run_cli("evaluate", result.path, "test.csv").stdout.splitlines()
    assert [line.split()[1] for line in lines[1:4]] == ["global"] * 3


def test_result_includes_the_test_rows_of_untrained_subnodes(offset_test_features):
    result = train_on_file("train.csv", subnode_by="ue", test_path="test.csv")
    assert [(row["id"], row["test_rows"]) for row in result.subnodes] == [("a", 20), ("b", 20), ("c", 20)]
    assert result.mean == pytest.approx(result.evaluate("test.csv")["metric"]["mean"], rel=1e-4)
    assert "scored with the global model: c" in str(result) and "away" not in str(result)


@pytest.mark.parametrize("method", ["local", "fedper"])
def test_test_only_subnodes_are_excluded_without_a_trained_global_model(offset_test_features, method):
    result = train_on_file("train.csv", {"federation.method": method}, subnode_by="ue", test_path="test.csv")
    assert result.summary["metric"]["left_out"] == ["c"]


def test_evaluating_an_array_run_on_a_file_requires_targets(rng):
    x = rng.normal(size=(100, 2))
    result = cellfed.simulate(data={"a": (x, (x[:, 0] > 0) * 1)}, set=FAST_SETTINGS)
    write_csv("new.csv", p=[-2, 2, 2], q=0, label=[0, 1, 0])
    with pytest.raises(CellfedError, match="with --target"):
        result.evaluate("new.csv")
    assert result.evaluate("new.csv", targets=["label"])["all_rows"]["accuracy"] == pytest.approx(2 / 3)
