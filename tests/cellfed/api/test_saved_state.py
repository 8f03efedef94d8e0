"""A saved model reproduces its metric, loads into the unwrapped module, and never has untrained initial weights."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import cellfed
from cellfed_core.methods.registry import methods
from cellfed_core.models.scalar_state import read_scalars, write_scalars

THOROUGH = pytest.mark.thorough


def make_rows(row_count, seed):
    features = np.random.default_rng(seed).normal(size=(row_count, 3)).astype("float32")
    return features, features.sum(axis=1, keepdims=True)


DATA = {name: make_rows(30 * (index + 1), index) for index, name in enumerate("abc")}
TEST_DATA = {name: make_rows(10, 10 + index) for index, name in enumerate("abc")}
SETTINGS = {"rounds": 2, "federation.method": "fedavg", "training.epochs": 1, "training.batch_size": 8}


class WarmUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.step_count, self.schedule = nn.Linear(3, 1), 0, {"gain": 2.0}
        self.register_buffer("offset", torch.zeros(()), persistent=False)
        self.last_row, self.last_value = None, 0.0

    def forward(self, features):
        self.step_count += 1
        if self.training:
            self.schedule["gain"] *= 0.97
            self.offset += 0.01
            self.last_row, self.last_value = features[0].tolist(), features[0, 0].item()
        return self.linear(features) * self.step_count / 30 * self.schedule["gain"] + self.offset


class Centering(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.last_row = nn.Linear(3, 1), torch.zeros(3)

    def forward(self, features):
        if self.training:
            self.last_row = features[0].clone()
        return self.linear(features - self.last_row)


def train_model(model, settings=None, launch=cellfed.simulate):
    return launch(model=model, data=DATA, test_data=TEST_DATA, set=SETTINGS | (settings or {}))


def compute_rmse(model, subnode):
    features, targets = TEST_DATA[subnode]
    return pytest.approx(np.sqrt(np.mean((model.predict(features) - targets) ** 2)), rel=1e-4)


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize(
    ("method", "launch"),
    [("fedavg", cellfed.simulate), ("finetune", cellfed.simulate), pytest.param("fedavg", cellfed.run, marks=THOROUGH)],
)
def test_saved_models_reproduce_their_metrics(method, launch):
    result = train_model(WarmUp, {"federation.method": method}, launch)
    global_model = result.model()
    for entry in result.subnodes:
        assert entry["metric"] == compute_rmse(result.model(entry["id"]), entry["id"])
        assert entry["global_metric"] == compute_rmse(global_model, entry["id"])
        scalars = json.loads(read_metadata(result.directory.get_model_path(entry["id"]))["module_state"])
        assert scalars.keys() == {"step_count", "schedule.gain", "offset"}
    assert global_model.module.step_count == result.model("c").module.step_count > result.model("a").module.step_count


@THOROUGH
def test_state_reaches_the_models_of_several_cells_and_the_export():
    result = train_model(WarmUp, {"federation.central_nodes": 2})
    for entry in result.subnodes:
        assert entry["metric"] == compute_rmse(result.model(entry["id"]), entry["id"])
    model, features = result.model("a"), TEST_DATA["a"][0]
    expected = model.predict(features)
    assert model.export().module()(torch.tensor(features)).detach().numpy() == pytest.approx(expected, rel=1e-4)
    assert model.predict(features) == pytest.approx(expected)


def test_private_run_keeps_the_scalars_on_the_subnodes():
    result = train_model(WarmUp, {"privacy.secure_aggregation": True})
    assert result.summary["subnodes"]["a"]["metric"] == compute_rmse(result.model("a"), "a")
    assert not [key for key in read_metadata(result.directory.get_model_path()) if key.startswith("module_state")]
    states = [record["fields"].get("saved_state") for record in result.trace("Ready")]
    assert [state for state in states if state] == [{"is_incomplete": True}] * 3
    with pytest.raises(cellfed.CellfedError, match="state outside the state_dict"):
        result.model()


def test_predict_raises_if_the_model_depends_on_a_stored_row():
    result = train_model(Centering)
    assert "module_state" not in read_metadata(result.directory.get_model_path("a"))
    model = result.model("a")
    for action in (lambda: model.predict(TEST_DATA["a"][0]), model.export, result.model().export):
        with pytest.raises(cellfed.CellfedError, match="state outside"):
            action()


def test_scalar_names_omit_wrappers():
    write_scalars(module := nn.DataParallel(WarmUp()), {"step_count": 7, "offset": 0.5})
    assert read_scalars(module) == read_scalars(module.module)
    assert (module.module.step_count, module.module.offset.item()) == (7, 0.5)


def build_network(wrap=lambda module: module):
    return wrap(nn.Sequential(wrap(nn.Linear(3, 2)), nn.Linear(2, 1)))


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, pytest.param(lambda module: torch.compile(module, backend="eager"), marks=THOROUGH)]
)
def test_saved_keys_are_those_of_the_plain_module(wrap):
    result = train_model(lambda: build_network(wrap))
    path, expected = result.directory.get_model_path(), result.summary["subnodes"]["a"]["metric"]
    assert load_file(path).keys() == build_network().state_dict().keys()
    assert expected == compute_rmse(cellfed.Result(result.path, build_network).model(), "a")
    for _ in ("plain keys", "keys of an older file"):
        model = result.model()
        assert expected == compute_rmse(model, "a")
        assert train_model(lambda: build_network(wrap), {"model.start_from": str(path)}).mean < result.mean
        save_file(model.module.state_dict(), path, read_metadata(path))


class NoAggregation(cellfed.Method):
    def aggregate(self, server, uploads):
        server.step(server.model)


@pytest.mark.parametrize("settings", [{}, {"downlink.compression": "int8"}, {"federation.central_nodes": 2}])
def test_initial_weights_are_neither_served_nor_scored(monkeypatch, settings):
    monkeypatch.setitem(methods.entries, "noaggregation", NoAggregation)
    result = train_model(build_network, {"federation.method": "noaggregation"} | settings)
    assert {result.global_mean, *(row["global_mean"] for row in result.rounds)} == {None}
    assert {entry["global_metric"] for entry in result.subnodes} == {None}
    with pytest.raises(cellfed.CellfedError, match="no round updated its initial weights"):
        result.model()


@pytest.mark.parametrize("method", ["fedavg", "noaggregation"])
def test_unchanged_model_from_start_from_is_served_only_if_it_was_trained(monkeypatch, method):
    monkeypatch.setitem(methods.entries, "noaggregation", NoAggregation)
    previous = train_model(build_network, {"federation.method": method})
    result = train_model(build_network, {"federation.method": "noaggregation", "model.start_from": str(previous.path)})
    assert result.global_untrained_reason == previous.global_untrained_reason
    assert result.global_mean == pytest.approx(previous.global_mean)


def build_pretrained_network():
    network = build_network()
    network[0].weight.data = torch.arange(6.0).view(2, 3) / 10
    return network


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (build_network(), {}),
        (build_pretrained_network, {}),
        (build_pretrained_network, {"federation.central_nodes": 2}),
    ],
)
def test_pretrained_weights_are_served_without_an_update(model, settings):
    result = train_model(model, {"federation.method": "fedavg", "training.learning_rate": 1e-12} | settings)
    assert result.summary["subnodes"]["a"]["global_metric"] == compute_rmse(result.model(), "a")


def test_pretrained_weights_are_served_after_a_resume(tmp_path):
    arguments = {"model": build_pretrained_network, "data": DATA, "out": tmp_path / "run"}
    settings = SETTINGS | {"federation.method": "fedavg", "training.learning_rate": 1e-12}
    cellfed.simulate(**arguments, set=settings | {"rounds": 1})
    result = cellfed.simulate(**arguments, set=settings | {"rounds": 2}, resume=True)
    assert torch.allclose(result.model().module[0].weight, build_pretrained_network()[0].weight)


def test_constant_layers_do_not_count_as_pretrained():
    settings = {"federation.method": "fedavg", "training.learning_rate": 1e-12}
    result = train_model(lambda: nn.Sequential(nn.LayerNorm(3, bias=False), nn.Linear(3, 1)), settings)
    assert result.global_untrained_reason == "no round updated its initial weights"


def test_echo_updates_its_global_model():
    assert not cellfed.simulate("echo", set={"rounds": 1}).global_untrained_reason
