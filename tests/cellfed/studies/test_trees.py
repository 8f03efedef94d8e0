import numpy as np
import pytest

import cellfed
from cellfed.studies import references
from cellfed.studies.trees import BOOSTING, FOREST, evaluate_trees
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.models.tasks import tasks


def make_shard(values, targets, test_values, test_targets):
    training, test = (
        Rows(np.c_[features, np.full(len(features), np.nan)], np.array(labels))
        for features, labels in ((values, targets), (test_values, test_targets))
    )
    return Shard(training, training, test)


@pytest.mark.parametrize("kind", [FOREST, BOOSTING])
def test_only_the_pooled_ensemble_knows_the_class_of_another_subnode(kind):
    first, second = make_shard([0.0] * 30, ["b"] * 30, [1.0], ["a"]), make_shard([1.0] * 30, ["a"] * 30, [1.0], ["a"])
    arguments = kind, tasks["classification"], [first, second], [first.training, second.training]
    assert evaluate_trees(*arguments, is_local=True, seed=0) == [0, 1]
    assert evaluate_trees(*arguments, is_local=False, seed=0) == [1, 1]


@pytest.mark.thorough
def test_comparison_shows_six_references_for_a_regression(monkeypatch, tmp_path):
    monkeypatch.setattr(references, "MAX_TREE_VALUES", 1e8)
    features = np.random.default_rng(0).random((2, 200, 1))
    data = {name: (rows, np.where(rows > 0.5, 10.0, 0.5)) for name, rows in zip("ab", features, strict=True)}
    settings = {"rounds": 1, "training.iterations": 1, "data.task": "regression"}
    options = {"seeds": 1, "learning_rates": [0.01], "set": settings, "out": tmp_path}
    study = cellfed.compare(data=data, methods=["fedavg", "local"], **options)
    errors = {row["reference"]: row["mean"] for row in study.references}
    assert list(errors) == [
        f"{kind} {scope}" for kind in ("kNN", FOREST, BOOSTING) for scope in ("per subnode", "pooled")
    ]
    assert max(errors.values()) < 2 < min(row["mean"] for row in study.table)
    assert study.table[0]["reference_versus"] == min(errors, key=errors.get)
    assert study.table[0]["knn_versus"].startswith("kNN")
