"""Compares cellfed with a reference torch loop on standard modules."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import cellfed
from tests.cellfed.api.federations import (
    PLAIN_SGD_SETTINGS,
    make_classification_data,
    make_regression_data,
    simulate_plain_sgd,
    standardize_data,
)

DATA = make_regression_data()
SGD = partial(torch.optim.SGD, lr=0.05)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def run_reference_fedavg(module, optimizer=SGD, local_names=()):
    """Run FedAvg with one module and optimizer per subnode. Tensors in `local_names` are not averaged."""
    rows = standardize_data(DATA)
    modules = {subnode: copy.deepcopy(module).train() for subnode in rows}
    optimizers = {subnode: optimizer(modules[subnode].parameters()) for subnode in rows}
    dtype, total_rows = next(module.parameters()).dtype, sum(len(features) for features, _ in rows.values())
    for _ in range(PLAIN_SGD_SETTINGS["rounds"]):
        for subnode, (features, targets) in rows.items():
            for _ in range(PLAIN_SGD_SETTINGS["training.iterations"]):
                optimizers[subnode].zero_grad()
                (modules[subnode](features.to(dtype)).float() - targets).square().mean().backward()
                optimizers[subnode].step()
        states = {subnode: modules[subnode].state_dict() for subnode in rows}
        for name in module.state_dict().keys() - set(local_names):
            mean = sum(states[subnode][name].double() * len(rows[subnode][0]) for subnode in rows) / total_rows
            for state in states.values():
                state[name].copy_(mean if state[name].is_floating_point() else mean.round())
    return states


def load_saved_state(result, subnode=None):
    return load_file(result.directory.get_model_path(subnode))


def assert_matches_reference(result, states, atol=1e-5):
    for subnode, state in states.items():
        torch.testing.assert_close(load_saved_state(result, subnode), dict(state), atol=atol, rtol=0)


def build_dense():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def build_batch_normalized():
    return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))


class MixedTensorModule(nn.Module):
    """Zero-dimensional, integer and boolean tensors, and a weight that is never used."""

    def __init__(self):
        super().__init__()
        self.linear, self.unused = nn.Linear(3, 1), nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("order", torch.tensor([2, 0, 1]))
        self.register_buffer("mask", torch.tensor([True, False, True]))
        self.register_buffer("serial_number", torch.tensor(2**40 + 1))

    def forward(self, rows):
        self.steps += self.training
        return self.gain * self.linear(rows[:, self.order] * self.mask)


def build_tied():
    module = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 1))
    module[2].weight = module[0].weight
    return module


def build_reused_layer():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(3, 1))


def build_frozen():
    return nn.Sequential(nn.Linear(3, 5000).requires_grad_(False), nn.AdaptiveAvgPool1d(2), nn.Linear(2, 1))


def build_weight_normalized():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)), nn.LayerNorm(4), nn.Linear(4, 1))


@pytest.mark.parametrize(
    "factory",
    [
        build_dense,
        build_batch_normalized,
        MixedTensorModule,
        build_tied,
        build_reused_layer,
        build_frozen,
        build_weight_normalized,
    ],
)
def test_training_matches_the_reference_loop(factory):
    module = factory()
    assert_matches_reference(simulate_plain_sgd(module, DATA), run_reference_fedavg(module))


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float16, 3e-3), (torch.bfloat16, 2e-2), (torch.float64, 1e-6)])
@pytest.mark.parametrize("factory", [build_dense, build_batch_normalized])
def test_a_module_keeps_its_dtype(factory, dtype, atol):
    module = factory().to(dtype)
    result, states = simulate_plain_sgd(module, DATA), run_reference_fedavg(module)
    assert_matches_reference(result, states, atol)
    assert max((states["a"][name] - initial).abs().max() for name, initial in module.named_parameters()) > 5 * atol
    assert result.model().predict(DATA["a"][0]).shape == (20, 1)


@pytest.mark.parametrize(
    ("overrides", "optimizer"),
    [
        ({"training__momentum": 0.9}, partial(SGD, momentum=0.9)),
        ({"training__optimizer": "adam"}, partial(torch.optim.Adam, lr=0.05)),
        ({"training__weight_decay": 0.1}, partial(SGD, weight_decay=0.1)),
    ],
)
def test_optimizer_state_persists_per_subnode_across_rounds(overrides, optimizer):
    module = build_dense()
    assert_matches_reference(simulate_plain_sgd(module, DATA, **overrides), run_reference_fedavg(module, optimizer))


def test_running_statistics_can_stay_local():
    module = build_batch_normalized()
    result = simulate_plain_sgd(module, DATA, model__buffers="local")
    assert_matches_reference(result, run_reference_fedavg(module, local_names=dict(module.named_buffers())))
    assert (load_saved_state(result, "a")["0.running_mean"] < 0).all() and (
        load_saved_state(result, "c")["0.running_mean"] > 0
    ).all()


def test_server_momentum_moves_weights_but_not_running_statistics():
    module = build_batch_normalized()
    averaged = run_reference_fedavg(module)["a"]
    state = load_saved_state(
        simulate_plain_sgd(module, DATA, federation__method="fedavgm", federation__server_momentum=0.9)
    )
    # The first layer's statistics depend on the rows alone.
    for name, _ in module.named_buffers():
        torch.testing.assert_close(state[name], averaged[name])
    assert not torch.allclose(state["1.weight"], averaged["1.weight"], atol=1e-3)


def test_frozen_weights_are_sent_once():
    frozen_bytes = 4 * (3 + 1) * 5000
    large_records = [
        record
        for record in simulate_plain_sgd(build_frozen, DATA).trace()
        if record.get("bytes", 0) > frozen_bytes / 10
    ]
    # One subnode builds the model, it is registered with the management node, and one multicast delivers it.
    assert [(record["message"], record["round"]) for record in large_records] == [
        ("InitialModel", 0),
        ("VariantRegistration", 0),
        ("InitialModel", 0),
    ]


def test_tied_weights_are_uploaded_once():
    uploads = simulate_plain_sgd(build_tied, DATA).trace("LocalModelUpload")
    assert {int(record["fields"]["parts"][0]["size"]) for record in uploads} == {4 * (9 + 3 + 3 + 3 + 1)}


def test_dropout_follows_the_seed_and_acts_only_in_training():
    module = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.5), nn.Linear(16, 1))
    first, repeated, other_seed = (simulate_plain_sgd(module, DATA, seed=seed) for seed in (0, 0, 1))
    torch.testing.assert_close(load_saved_state(first), load_saved_state(repeated), atol=0, rtol=0)
    assert not torch.allclose(load_saved_state(first)["0.weight"], load_saved_state(other_seed)["0.weight"], atol=1e-3)
    model = first.model()
    assert (model.predict(DATA["a"][0]) == model.predict(DATA["a"][0])).all()


@pytest.mark.parametrize(
    "factory",
    [build_batch_normalized, MixedTensorModule, build_tied, build_frozen, lambda: build_batch_normalized().bfloat16()],
)
def test_a_module_can_be_personalized_and_compressed(factory):
    overrides = {"rounds": 3, "tests.every": 1, "federation.method": "adaptive", "training.iterations": 2}
    overrides |= {"personalization.first_type": "individualized", "uplink.compression": "int8"}
    result = cellfed.simulate(model=factory, data=DATA, set=overrides)
    assert not list(result.trace("Rejected"))
    for subnode in DATA:
        state = result.model(subnode).module.state_dict()
        assert all(tensor.isfinite().all() for tensor in state.values())
        assert all((tensor > 0).all() for name, tensor in state.items() if name.endswith("running_var"))


@pytest.mark.parametrize("structure", ["mlp", "cnn", "rnn", "transformer", "svm", "forest"])
def test_each_structure_learns_separable_classes(structure):
    sizes = {"structure": structure, "hidden": [8], "channels": [4], "depth": 1, "trees": 4}
    data, overrides = make_classification_data(shape=(6, 2)), {"rounds": 2, "federation.method": "fedavg"}
    result = cellfed.simulate({"model": sizes}, data=data, set=overrides)
    assert result.worst == 1
    assert (result.model("a").predict(data["b"][0]) == data["b"][1]).all()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: nn.Linear(5, 1), r"fails on rows of shape \(3,\)"),
        (lambda: nn.Linear(3, 2), r"gives outputs of shape \(2,\) for targets of shape \(1,\)"),
        (lambda: nn.Linear(3, 1).requires_grad_(False), "no trainable weights"),
        (lambda: "linear", "returned str, not a torch module"),
        ("linear", "must be a torch module or a function"),
    ],
)
def test_untrainable_module_is_rejected_with_the_cause(model, cause):
    with pytest.raises(cellfed.CellfedError, match=cause):
        simulate_plain_sgd(model, DATA)
