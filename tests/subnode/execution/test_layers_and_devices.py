"""Detection of the last layer, `auto` device selection, and modules in other processes."""

import warnings

import pytest
import torch
from torch import nn

import cellfed
from cellfed_core.models import devices
from tests.cellfed.api.federations import make_regression_data
from tests.cellfed.api.module_cases import CASES, Net, WithAuxiliary

FEDPER = {"rounds": 1, "federation.method": "fedper", "training.iterations": 2}


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(4, 1), nn.Linear(3, 4)

    def forward(self, rows):
        return self.head(self.body(rows).relu())


def build_scripted_module():
    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.script(HeadFirst())
    for _ in range(3):  # After three calls, torch executes the module as one fused operation.
        module(torch.ones(2, 3))
    return module


def build_normalized_head():
    module = HeadFirst()
    nn.utils.parametrizations.weight_norm(module.head)
    return module


def build_auxiliary_head_module():
    def compute_outputs(net, rows):
        return WithAuxiliary(net.head(hidden := net.body(rows)), net.extra(hidden))

    return Net(compute_outputs, body=nn.Linear(3, 4), head=nn.Linear(4, 1), extra=nn.Linear(4, 1))


@pytest.mark.parametrize(
    ("module", "layers", "expected_layer"),
    [
        (HeadFirst, [], "head"),
        (build_scripted_module, [], "head"),
        (build_normalized_head, [], "head"),
        (build_auxiliary_head_module, [], "head"),
        (HeadFirst, ["body"], "body"),
    ],
)
def test_fedper_personalizes_the_last_executed_or_configured_layers(module, layers, expected_layer):
    result = cellfed.simulate(
        model=module, data=make_regression_data(), set=FEDPER | {"model.individualized_layers": layers}
    )
    first, second = (result.model(subnode).module.state_dict() for subnode in "ab")
    differing_names = {name for name in first if not torch.equal(first[name], second[name])}
    assert differing_names == {name for name in first if name.startswith(expected_layer)}


def test_auto_device_skips_a_gpu_without_kernels(monkeypatch, request):
    ones = torch.ones

    def create_ones_on_second_gpu(size, device):
        if device == "cuda:0":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return ones(size)

    monkeypatch.setattr(torch, "ones", create_ones_on_second_gpu)
    request.addfinalizer(devices.resolve_device.cache_clear)
    for count, expected in ((1, "cpu"), (2, "cuda:1")):
        monkeypatch.setattr(torch.cuda, "device_count", lambda count=count: count)
        devices.resolve_device.cache_clear()
        assert devices.resolve_device("auto") == torch.device(expected)
    with pytest.raises(cellfed.CellfedError, match="no kernel image"):
        devices.resolve_device("cuda:0")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("TorchScript", "weight norm", "old weight norm", "lazy", "tensor hook", "forward hook", "complex", "GRU"),
        *("NumPy and random", "counters outside its state", "two heads", "layer norm and dropout", "weighted classes"),
    ],
)
def test_module_results_are_bit_identical_across_processes(name):
    case, settings = CASES[name], {"rounds": 3, "training.iterations": 3, "tests.every": 1}
    arguments = {"model": case.module(), "data": {subnode: case.rows() for subnode in "abc"}, "set": settings}
    arguments |= {
        "loss": case.loss if case.passes_loss else None,
        "optimizer": lambda weights: torch.optim.Adam(weights),
    }
    arguments |= {} if not case.stacks else {"optimizer": torch.optim.Adam}
    simulated, live = cellfed.simulate(**arguments), cellfed.run(**arguments, hosts=2)
    assert live.subnodes == simulated.subnodes
    torch.testing.assert_close(*(result.model("a").module.state_dict() for result in (live, simulated)), atol=0, rtol=0)
