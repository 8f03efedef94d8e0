"""Computing time follows the floating-point operations of the model and of the method."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import cellfed
from subnode.client.pass_counter import PassCounter
from subnode.learners.flops import FlopCounter

SETTINGS = {"rounds": 1, "federation.subnodes": 1, "federation.method": "fedavg", "radio.speed_spread": 1}
SETTINGS |= {"training.iterations": 2, "training.batch_size": 10}


def get_training_s(settings):
    (record,) = cellfed.simulate("clusters", set=SETTINGS | settings).trace("LocalTraining")
    return record["fields"]["training_s"]


def test_time_is_the_operation_count_over_flops_per_s():
    rng = np.random.default_rng(0)
    data = {"a": (rng.normal(size=(50, 30)), rng.normal(size=(50, 1)))}
    module = nn.Sequential(nn.Linear(30, 40), nn.Linear(40, 1))
    result = cellfed.simulate(data=data, model=module, set=SETTINGS | {"radio.flops_per_s": 1e4})
    (record,) = result.trace("LocalTraining")
    # The first layer needs no input gradient.
    assert record["fields"]["training_s"] == pytest.approx(20 * (4 * 30 * 40 + 6 * 40) / 1e4, rel=0.01)


@pytest.mark.parametrize(("step_count", "forward_count"), [(1, 0), (4, 3)])
def test_samples_per_s_charges_each_pass_of_a_module_and_of_its_copy(step_count, forward_count):
    @cellfed.method
    class ExtraPasses(cellfed.Method):
        def train(self, local, received):
            teacher = copy.deepcopy(module := local.module(received["model"]))
            for features, targets in local.batches():
                for _ in range(step_count):
                    local.loss(module(features), targets).backward()
                for _ in range(forward_count):
                    teacher(features)
            return {"model": local.weights_of(module)}

    training_s = get_training_s({"federation.method": "extrapasses", "radio.samples_per_s": 10})
    assert training_s == pytest.approx(2 * (step_count + forward_count / 3))


@pytest.mark.parametrize(
    "module", [nn.LSTM(32, 32), nn.GRU(32, 32), nn.TransformerEncoderLayer(32, 2, 64, dropout=0)], ids=type
)
def test_fused_kernels_cost_about_six_operations_per_parameter_and_position(module):
    with FlopCounter() as counter:
        outputs = module(torch.ones(5, 2, 32))
        (outputs[0] if isinstance(outputs, tuple) else outputs).sum().backward()
    assert 4 < counter.flop_count / 10 / sum(parameter.numel() for parameter in module.parameters()) < 7


def test_an_unpickled_module_trains_without_being_charged():
    PassCounter(module := nn.Linear(2, 1), (pass_counts := []).append)
    for trained in (module, pickle.loads(pickle.dumps(module))):
        trained(torch.ones(5, 2)).sum().backward()
    assert pass_counts == [5, 10]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.output = nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, features):
        for _ in range(1 + int(features.mean().clamp(0, 5))):
            features = self.inner(features)
        return self.output(features)


@pytest.mark.thorough
def test_planned_time_does_not_depend_on_the_rows_under_epsilon():
    def get_planned_times_s(value, row_count):
        data = {name: (np.full((row_count, 3), value), np.arange(row_count)[:, None] / 2) for name in "ab"}
        settings = {"federation.subnodes": 2, "privacy.epsilon": 5, "data.scaling": "none", "selection.policy": "paoi"}
        (record,) = cellfed.simulate(data=data, model=Branching(), set=SETTINGS | settings).trace("Selection")
        return record["fields"]["time_s"]

    assert get_planned_times_s(0.0, 20) == get_planned_times_s(4.0, 60)


@pytest.mark.thorough
def test_each_subnode_is_charged_for_its_own_module():
    rng, widths = np.random.default_rng(0), {"a": 20, "b": 200}
    data = {name: (rng.normal(size=(50, 30)), rng.normal(size=(50, 1))) for name in widths}
    modules = {name: nn.Sequential(nn.Linear(30, width), nn.Linear(width, 1)) for name, width in widths.items()}
    settings = {"federation.subnodes": 2, "federation.method": "local", "radio.flops_per_s": 1e4}
    records = cellfed.simulate(data=data, model=modules, set=SETTINGS | settings).trace("LocalTraining")
    times_s = {record["source"]: record["fields"]["training_s"] for record in records}
    assert times_s == pytest.approx({name: 20 * 126 * width / 1e4 for name, width in widths.items()}, rel=0.01)


@pytest.mark.thorough
def test_heterofl_is_charged_for_its_slice():
    sliced_s = get_training_s({"federation.method": "heterofl", "model.hidden": [64, 32]})  # half width at median speed
    assert sliced_s == get_training_s({"model.hidden": [32, 16]})


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_custom_loop_can_script_its_module_and_a_copy():
    scripted_outputs = []

    @cellfed.method
    class Scripting(cellfed.Method):
        def train(self, local, received):
            module = local.module(received["model"])
            features, _ = next(iter(local.batches()))
            for candidate in (copy.deepcopy(module), module):
                scripted_outputs.append(torch.equal(torch.jit.script(candidate)(features), module(features)))
            return {"model": local.weights_of(module)}

    features = np.random.default_rng(0).random((40, 2))
    data = {"a": (features, features.sum(axis=1))}
    cellfed.simulate(data=data, model=torch.nn.Linear(2, 1), set={"rounds": 2, "federation.method": "scripting"})
    assert scripted_outputs == [True] * 4
