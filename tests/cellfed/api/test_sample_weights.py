import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import cellfed
from cellfed_core.config.schema.data import Data, IsolatedData
from cellfed_core.data.sources import build_array_source, open_source
from cellfed_core.errors import CellfedError
from subnode.execution.batches import sample_batch_indices

SETTINGS = {"rounds": 4, "federation.method": "fedavg", "training.iterations": 10, "training.optimizer": "sgd"}
SETTINGS |= {"training.learning_rate": 0.1, "training.momentum": 0.0, "training.batch_size": 200}
ONES = np.ones((200, 1), "float32")
IS_ODD = np.arange(200) % 2
TARGETS, WEIGHTS = IS_ODD.astype("float32"), 1 + 3 * IS_ODD


def build_constant():
    return nn.Linear(1, 1, bias=False)


def fit_constant(data, settings=(), **arguments):
    """The features are all 1, so the optimum of a squared error is the weighted mean of the targets."""
    settings = SETTINGS | {"data.split": "random", "data.validation_share": 0, "data.test_share": 0} | dict(settings)
    result = cellfed.simulate(model=build_constant, data=data, set=settings, **arguments)
    return result, result.model().module.weight.item()


def test_batches_draw_rows_in_proportion_to_their_weights():
    weights = np.array([1.0, 2, 3, 14])
    indices = sample_batch_indices(4, 3, 2000, 0, weights)
    assert np.bincount(indices.ravel()) / indices.size == pytest.approx(weights / 20, abs=0.01)
    assert np.array_equal(sample_batch_indices(4, 3, 5, 0, np.full(4, 7.0)), sample_batch_indices(4, 3, 5, 0))


@pytest.mark.parametrize(
    ("arguments", "subnode_count"),
    [({}, 5), ({"loss": lambda outputs, targets: nn.functional.mse_loss(outputs, targets)}, 1)],
    ids=["stacked", "batch loss"],
)
def test_training_and_metrics_are_weighted(arguments, subnode_count):
    data = {f"s{index}": (ONES, TARGETS, {"sample_weight": WEIGHTS}) for index in range(subnode_count)}
    result, constant = fit_constant(data, test_data=data, **arguments)
    assert constant == pytest.approx(0.8, abs=0.02)
    assert result.mean == pytest.approx(np.average((constant - TARGETS) ** 2, weights=WEIGHTS) ** 0.5, rel=1e-4)
    assert result.trivial == pytest.approx(0.4)


@pytest.mark.parametrize("loss", [None, lambda outputs, targets: (outputs - targets).square().mean()])
def test_custom_loop_and_reported_loss_are_weighted(loss):
    reported_losses = []

    @cellfed.method
    class WeightedLoop(cellfed.Method):
        def train(self, local, received):
            module = local.module(received["model"])
            optimizer = torch.optim.SGD(module.parameters(), lr=0.2)
            for features, targets in local.batches():
                optimizer.zero_grad()
                local.loss(module(features), targets).backward()
                optimizer.step()
            reported_losses.append(local.training_loss({"weight": np.zeros((1, 1), "float32")}))
            return {"model": local.weights_of(module)}

    data = {"a": (ONES, TARGETS, {"sample_weight": WEIGHTS})}
    _, constant = fit_constant(data, {"federation.method": "weightedloop", "rounds": 2}, loss=loss)
    assert constant == pytest.approx(0.8, abs=0.03)
    assert reported_losses[-1] == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(
    "settings",
    [{}, {"privacy.secure_aggregation": True}, {"federation.method": "pooled"}],
    ids=["plain", "masked", "pooled"],
)
def test_subnodes_are_aggregated_by_total_weight(settings):
    data = dict.fromkeys("ab", (ONES, 0 * TARGETS)) | {"c": (ONES, ONES[:, 0], {"sample_weight": 8 * ONES[:, 0]})}
    assert fit_constant(data, settings)[1] == pytest.approx(0.8, abs=0.02)


def test_weights_do_not_cross_subnodes_under_differential_privacy():
    data = {"a": (ONES, TARGETS), "b": (ONES, TARGETS, {"sample_weight": 4 * ONES[:, 0]})}
    assert build_array_source(data, Data(split="random"), 0).load("a").relative_weight == 0.25
    assert build_array_source(data, IsolatedData(split="random"), 0).load("a").relative_weight == 1


def test_weight_column_is_not_a_feature_and_is_optional_in_test_files(tmp_path):
    table = pd.DataFrame({"site": "a", "x": np.arange(30.0), "w": np.arange(30) % 3, "y": np.arange(30.0)})
    table.to_csv(tmp_path / "train.csv", index=False)
    table.assign(x=table.x + 0.5).drop(columns="w").to_csv(tmp_path / "test.csv", index=False)
    paths = {"path": str(tmp_path / "train.csv"), "test_path": str(tmp_path / "test.csv")}
    shard = open_source(Data(**paths, targets=["y"], subnode_by="site", weight_column="w"), 0).load("a")
    assert shard.feature_names == ("x",)
    assert len(shard.training) + len(shard.validation) == 20
    assert np.array_equal(shard.training.weights, shard.training.features[:, 0] % 3)
    assert shard.test.weights.tolist() == [1] * 30


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_invalid_weights_are_rejected(weight):
    with pytest.raises(CellfedError, match="index 3, column 'sample_weight': a sample weight must be"):
        build_array_source(
            {"a": (ONES, TARGETS, {"sample_weight": np.where(np.arange(200) == 3, weight, 1)})}, Data(), 0
        )


def test_unused_columns_are_named(caplog):
    columns = {"wieght": WEIGHTS, "link": np.arange(200) // 10, "sample_weight": WEIGHTS}
    build_array_source({"a": (ONES, TARGETS, columns)}, Data(keep_together=["link"]), 0)
    assert "Unused columns beside the arrays: 'wieght'." in caplog.text


def test_weighted_run_resumes_to_the_same_model(tmp_path):
    data = {"a": (ONES, TARGETS, {"sample_weight": WEIGHTS}), "b": (ONES, TARGETS)}
    settings = {"training.schedule": "constant", "training.batch_size": 16}
    fit_constant(data, settings | {"rounds": 2}, out=tmp_path / "run")
    assert fit_constant(data, settings, out=tmp_path / "run", resume=True)[1] == fit_constant(data, settings)[1]
