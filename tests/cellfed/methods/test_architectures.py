"""A module for each subnode, and the methods that exchange prototypes or slices."""

import numpy as np
import pytest
import torch
from torch import nn

import cellfed
from cellfed.runtime.preflight.scenario_checks import check_scenario
from cellfed.scenarios import load_scenario
from tests.cluster import read_model_bytes

PROTOTYPES = {"rounds": 3, "federation.method": "fedproto", "training.iterations": 5, "training.schedule": "constant"}
SLICES = {"rounds": 2, "federation.method": "heterofl", "federation.subnodes": 9, "model.hidden": [16, 8]}


def make_blobs(seed):
    labels = np.arange(60) % 3
    return (np.random.default_rng(seed).normal(size=(60, 4)) + 5 * np.eye(4)[labels]).astype(np.float32), labels


def build_mlp(*widths):
    sizes = [4, *widths]
    hidden = [layer for pair in zip(sizes, widths, strict=False) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], 3))


def build_for_subnode(subnode_id, capability):
    return build_mlp(*{"a": [8], "b": [16, 8], "c": [8, 8, 12]}[subnode_id])


DATA = {subnode_id: make_blobs(seed) for seed, subnode_id in enumerate("abc")}


def build_modules():
    torch.manual_seed(0)
    return {subnode_id: build_for_subnode(subnode_id, 0) for subnode_id in DATA}


@pytest.mark.parametrize(
    "model", [build_modules(), pytest.param(build_for_subnode, marks=pytest.mark.thorough)], ids=["dict", "function"]
)
def test_fedproto_saves_predicts_and_resumes_each_architecture(model, tmp_path):
    result = cellfed.simulate(model=model, data=DATA, set=PROTOTYPES)
    reopened = cellfed.Result(result.path, model)
    assert [len(reopened.model(subnode_id).module) for subnode_id in DATA] == [3, 5, 7]
    assert (result.model("a").predict(DATA["b"][0]) == DATA["b"][1]).mean() > 0.8
    assert [row["prototype_loss"] is None for row in result.rounds] == [True, False, False]
    cellfed.simulate(model=model, data=DATA, set=PROTOTYPES | {"rounds": 1}, out=tmp_path)
    resumed = cellfed.simulate(model=model, data=DATA, set=PROTOTYPES, out=tmp_path, resume=True)
    assert read_model_bytes(tmp_path) == read_model_bytes(result.path)
    assert [row["prototype_loss"] for row in resumed.rounds] == [row["prototype_loss"] for row in result.rounds]


@pytest.mark.thorough
def test_real_processes_train_the_same_architectures():
    simulated = cellfed.simulate(model=build_for_subnode, data=DATA, set=PROTOTYPES)
    live = cellfed.run(model=build_for_subnode, data=DATA, set=PROTOTYPES)
    assert read_model_bytes(live.path) == read_model_bytes(simulated.path)


@pytest.mark.thorough
def test_late_and_departed_subnodes_in_several_cells_keep_their_architectures():
    events = [{"round": 2, "subnode": "c", "action": "attach"}, {"round": 3, "subnode": "b", "action": "leave"}]
    settings = PROTOTYPES | {"events": events, "federation.central_nodes": 2, "radio.time_scale": 0}
    result = cellfed.simulate(model=build_modules(), data=DATA, set=settings)
    assert [len(result.model(subnode_id).module) for subnode_id in DATA] == [3, 5, 7]
    assert all(row["metric"] is not None for row in result.subnodes) and result.rounds[-1]["prototype_loss"] > 0


@pytest.mark.parametrize(
    ("ids", "settings", "message"),
    [
        ("abc", {"federation.method": "fedavg"}, "the model of b cannot be used.*such as fedproto"),
        ("ab", {}, "no module for subnode 'c'"),
        ("abc", {"federation.method": "fedavg", "privacy.secure_aggregation": True}, "a module for each subnode needs"),
    ],
)
def test_modules_that_cannot_federate_are_refused(ids, settings, message):
    modules = {subnode_id: module for subnode_id, module in build_modules().items() if subnode_id in ids}
    with pytest.raises(cellfed.CellfedError, match=message):
        cellfed.simulate(model=modules, data=DATA, set=PROTOTYPES | settings)


def test_heterofl_trains_nested_slices_at_proportional_cost():
    result = cellfed.simulate("clusters", set=SLICES | {"radio.time_scale": 0})
    full = result.model().module.state_dict()
    uploads = {record["source"]: record for record in result.trace("LocalModelUpload", round=1)}
    widths = set()
    for row in result.subnodes:
        tensors = result.model(row["id"]).module.state_dict()
        for name, tensor in tensors.items():
            assert torch.equal(tensor, full[name][tuple(map(slice, tensor.shape))])
        (part,) = uploads[row["id"]]["fields"]["parts"]
        assert int(part["size"]) == 4 * sum(tensor.numel() for tensor in tensors.values())
        widths.add(len(tensors["0.bias"]))
    assert widths == {4, 8, 16}


def test_heterofl_is_refused_under_a_sum():
    with pytest.raises(cellfed.CellfedError, match="'heterofl' needs uploads of different sizes"):
        check_scenario(load_scenario("clusters", SLICES | {"privacy.secure_aggregation": True}), live=False)
