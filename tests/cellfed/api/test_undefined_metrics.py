import math

import numpy as np
import pytest
import torch
from torch import nn

import cellfed
from cellfed_core.data.shard import Rows
from cellfed_core.models.defined_metrics import compute_metrics


def raise_value_error():
    raise ValueError("only one class is present")


def make_task(get_undefined_value):
    def compute_hit_rate(scores, rows, classes):
        if len(set(rows.targets)) == 1 or not np.isfinite(scores).all():
            return {"hits": get_undefined_value()}
        return {"hits": float(np.mean(classes[scores.argmax(axis=1)] == rows.targets))}

    return cellfed.Task("hits", "cross_entropy", compute_hit_rate, higher_is_better=True, labels=True)


TASKS = [make_task(lambda: math.nan), make_task(lambda: None), make_task(raise_value_error)]


def make_rows(seed):
    features = np.random.default_rng(seed).normal(size=(100, 2)).astype("float32")
    return features, (features[:, 0] > 0).astype("int64")


@pytest.mark.parametrize("task", TASKS)
def test_means_and_target_cover_the_subnodes_with_a_defined_metric(task, monkeypatch):
    monkeypatch.setitem(cellfed.task.entries, "hits", task)
    data = {"a": make_rows(0), "b": make_rows(1), "c": (np.abs(make_rows(2)[0]), np.ones(100, "int64"))}
    settings = {"data.task": "hits", "rounds": 10, "stopping.target": 0.6, "federation.method": "fedavg"}
    result = cellfed.simulate(data=data, set=settings)
    values = [result.summary["subnodes"][name]["metric"] for name in "ab"]
    assert (result.mean, result.worst) == (pytest.approx(np.mean(values)), min(values))
    assert result.summary["metric"]["left_out"] == ["c"]
    assert result.summary["stopped_by"] == "target"
    assert result.summary["subnodes"]["c"]["last_counted_round"] == result.summary["rounds"]
    assert all(0 < row["mean"] == row["global_mean"] for row in result.rounds)


@pytest.mark.parametrize("task", TASKS)
def test_diverged_model_has_nan_metric(task):
    rows, classes = Rows(np.empty((2, 0)), np.array(["0", "1"])), np.array(["0", "1"])
    assert math.isnan(compute_metrics(task, np.full((2, 2), np.nan), rows, classes)["hits"])


def test_class_weights_trigger_no_divergence_warning(caplog):
    rng = np.random.default_rng(0)
    labels = (rng.random(1000) < 0.1).astype("int64")
    data = {"a": ((rng.normal(size=(1000, 2)) + labels[:, None]).astype("float32"), labels)}
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 9.0]))
    result = cellfed.simulate(model=lambda: nn.Linear(2, 2), data=data, loss=loss, set={"rounds": 5})
    assert result.mean < result.trivial
    assert "diverges" not in caplog.text


def test_divergence_under_a_custom_loss_triggers_the_warning(caplog):
    features = np.random.default_rng(0).normal(-80, 5, (100, 2)).astype("float32")
    data, settings = {"a": (100 * features, features[:, 0])}, {"rounds": 2, "training.schedule": "constant"}
    cellfed.simulate(model=lambda: nn.Linear(2, 1), data=data, loss=nn.HuberLoss(), set=settings)
    assert "diverges" in caplog.text
