"""Modules, rows and logged figures in a custom method, and pFedMe's steps."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import cellfed
from tests.cluster import read_model_bytes

DATA = {
    name: (np.ones((4, 1), np.float32), np.full((4, 1), target, np.float32)) for name, target in (("a", 1), ("b", 3))
}
SETTINGS = {"rounds": 2, "data.task": "regression", "data.test_share": 0, "data.validation_share": 0}
SETTINGS |= {"training.iterations": 2, "training.schedule": "constant", "training.clip_norm": 0}


def build_zero_module():
    nn.init.zeros_((module := nn.Linear(1, 1, bias=False)).weight)
    return module


def simulate_hooks(settings=(), out=None, **hooks):
    cellfed.method.named("custom")(type("Custom", (cellfed.Method,), hooks))
    settings = SETTINGS | {"federation.method": "custom"} | dict(settings)
    return cellfed.simulate(model=build_zero_module, data=DATA, set=settings, out=out)


def get_weight(result, subnode=None):
    return result.model(subnode).module.weight.item()


@pytest.mark.parametrize("copies", [False, True])
def test_weights_of_reads_any_module_in_train_and_in_model(copies):
    def add_one(local, weights):
        module, _ = local.module(weights), local.module(weights * 0)
        module = copy.deepcopy(module) if copies else module
        module.weight.data += 1
        return local.weights_of(module)

    result = simulate_hooks(
        train=lambda self, local, received: {"model": add_one(local, received["model"])},
        model=lambda self, local, received: add_one(local, received["model"]),
    )
    assert (get_weight(result), get_weight(result, "a")) == (2, 3)


def test_a_separate_module_trains_reproducibly_without_local_module():
    def train(self, local, received):
        module = nn.Linear(1, 1, bias=False)
        optimizer = local.create_optimizer(module)
        for features, targets in local.batches():
            optimizer.zero_grad()
            local.loss(module(features), targets).backward()
            optimizer.step()
        assert [tuple(features.shape) for features, _ in local.rows()] == [(1, 1)] * local.samples
        assert [len(targets) for _, targets in local.rows(batch_size=2)] == [2, 2]
        return {"model": local.weights_of(module)}

    first = simulate_hooks(train=train)
    torch.rand(3)
    assert read_model_bytes(first.path) == read_model_bytes(simulate_hooks(train=train).path)
    assert get_weight(first) != 0


def test_a_hook_that_records_activations_may_stay_on_the_module():
    def train(self, local, received):
        module, activations = local.module(received["model"]), []
        module.register_forward_hook(lambda layer, inputs, outputs: activations.append(outputs))
        for features, _ in local.batches():
            module(features)
        local.log_metric("calls", len(activations))
        local.log_metric("hooks", len(module._forward_hooks))
        return {"model": local.weights_of(module)}

    first, second = simulate_hooks(train=train).rounds
    assert (first["calls"], first["hooks"]) == (second["calls"], second["hooks"]) and first["calls"] == 2


def log_on_subnode(self, local, received):
    for value in (0, torch.tensor(2.0 if local.id == "a" else 6.0)):
        local.log_metric("drift", value)
    return {"model": received["model"]}


def test_logged_figures_become_columns_of_the_rounds():
    def aggregate(self, server, uploads):
        if server.round == 2:
            server.log_metric("upload_count", len(uploads))

    result = simulate_hooks({"rounds": 3}, train=log_on_subnode, aggregate=aggregate)
    assert [(row["drift"], row["upload_count"]) for row in result.rounds] == [(2, None), (2, 2), (2, None)]
    assert [row["logged_metrics"] for row in result.subnodes] == [{"drift": 1}, {"drift": 3}]


def test_a_subnode_logs_nothing_under_privacy():
    cellfed.method.named("custom")(type("Custom", (cellfed.Method,), {"train": log_on_subnode}))
    settings = {
        "rounds": 1,
        "federation.method": "custom",
        "privacy.secure_aggregation": True,
        "federation.subnodes": 4,
    }
    result = cellfed.simulate("echo", set=settings)
    assert "drift" not in result.rounds[0] and "drift" not in str(list(result.trace()))


@pytest.mark.parametrize(
    ("name", "value", "message"), [("mean", 1, "built-in column"), ("a,b", 1, "letters"), ("x", [1, 2], "one number")]
)
def test_a_bad_logged_figure_is_named(name, value, message):
    with pytest.raises(cellfed.CellfedError, match=message):
        simulate_hooks(aggregate=lambda self, server, uploads: server.log_metric(name, value))


def test_pfedme_follows_its_recurrence():
    options = {"methods.pfedme": {"mu": 1.0, "inner_steps": 2, "outer_rate": 0.5, "beta": 2.0}}
    settings = SETTINGS | options | {"federation.method": "pfedme", "rounds": 1, "training.iterations": 4}
    result = cellfed.simulate(model=build_zero_module, data=DATA, set=settings)
    personalized = local_copy = 0.0  # for the target 1; both are proportional to the target
    for _ in range(2):
        for _ in range(2):
            personalized -= 0.1 * (2 * (personalized - 1) + 2 * (personalized - local_copy))
        local_copy += 0.5 * (personalized - local_copy)
    assert (get_weight(result, "b"), get_weight(result)) == pytest.approx((3 * personalized, 2 * 2 * local_copy))
