import numpy as np
import pytest
import torch
from torch import nn

import cellfed

SETTINGS = {"rounds": 3, "federation.method": "fedavg", "training.schedule": "constant"}


def make_rows(seed):
    features = np.random.default_rng(seed).normal(size=(40, 2)).astype("float32")
    return features, features[:, 0] - features[:, 1]


def make_dataset(seed):
    return list(zip(*map(torch.from_numpy, make_rows(seed)), strict=True))


def build_model():
    return nn.Linear(2, 1)


def compute_rmse(model, seed):
    features, targets = make_rows(seed)
    return pytest.approx(np.sqrt(np.mean((np.ravel(model.predict(features)) - targets) ** 2)), rel=1e-4)


def train_model(make_entry=make_rows, overrides=None, start=cellfed.simulate, **options):
    data, test_data = {"a": make_entry(0), "b": make_entry(1)}, {"server": make_entry(2)}
    return start(model=build_model, data=data, test_data=test_data, set=SETTINGS | (overrides or {}), **options)


def get_curve(result):
    return [row["mean"] for row in result.rounds]


@pytest.mark.parametrize(
    ("make_entry", "overrides"),
    [
        (make_rows, {}),
        (make_dataset, {}),
        (make_rows, {"data.scaling": "subnode"}),
        (make_rows, {"federation.central_nodes": 2, "radio.cells": 2}),
    ],
)
def test_each_row_has_the_score_of_that_rounds_global_model(make_entry, overrides):
    reported = []
    result = train_model(make_entry, overrides, on_round=reported.append)
    assert get_curve(result)[0] == compute_rmse(train_model(make_entry, overrides | {"rounds": 1}).model(), 2)
    assert get_curve(result)[-1] == compute_rmse(result.model(), 2)
    assert result.mean == result.global_mean == pytest.approx(get_curve(result)[-1])
    assert [row["global_mean"] for row in reported] == get_curve(result)


def test_curve_continues_across_a_resume(tmp_path):
    train_model(overrides={"rounds": 2}, out=tmp_path / "run")
    assert get_curve(train_model(out=tmp_path / "run", resume=True)) == get_curve(train_model())


def test_only_measured_rounds_are_scored():
    curve = get_curve(train_model(overrides={"federation.measure_every": 2}))
    assert curve == [None, *get_curve(train_model())[1:]]


@pytest.mark.thorough
def test_run_gives_the_curve_of_simulate():
    assert get_curve(train_model(start=cellfed.run)) == get_curve(train_model())


def test_evaluate_accepts_arrays_and_datasets():
    result = train_model()
    for make_entry in (make_rows, make_dataset):
        scores = result.evaluate({"a": make_entry(3), "new": make_entry(4)})["subnodes"]
        assert (scores["a"]["model"], scores["a"]["metric"]) == ("a", compute_rmse(result.model("a"), 3))
        assert (scores["new"]["model"], scores["new"]["metric"]) == (None, compute_rmse(result.model(), 4))
        assert result.evaluate(make_entry(4))["all_rows"]["rmse"] == compute_rmse(result.model(), 4)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def forward(self, left, right):
        return self.linear(torch.cat([left, right], dim=1))


@pytest.mark.parametrize("encode", [lambda labels: np.array(["no", "yes"])[labels], lambda labels: np.eye(2)[labels]])
def test_evaluate_repeats_the_score_of_a_classifier_with_several_inputs(encode):
    def make_entry(seed):
        features, targets = make_rows(seed)
        return (features, -features), encode((targets > 0).astype(int))

    test_data = {"a": make_entry(1)}
    result = cellfed.simulate(model=TwoInputs, data={"a": make_entry(0)}, test_data=test_data, set=SETTINGS)
    assert result.evaluate(test_data)["metric"]["mean"] == result.mean


def test_evaluate_applies_sample_weights():
    result, (features, targets), weights = train_model(), make_rows(3), np.arange(40) % 3
    repeated = result.evaluate((features.repeat(weights, axis=0), targets.repeat(weights)))["metric"]["mean"]
    for collate in (None, torch.utils.data.default_collate):
        scores = result.evaluate((features, targets, {"sample_weight": weights}), collate=collate)
        assert scores["metric"]["mean"] == pytest.approx(repeated, rel=1e-4)
