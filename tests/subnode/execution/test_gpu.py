"""Training on a GPU. Without one, the device logic runs on a CPU that is declared to be an accelerator."""

import numpy as np
import pytest
import torch
from torch import nn

import cellfed
from subnode.execution import accelerator, dispatch, stepper
from subnode.execution.stacking import optimizer_rows, rows
from subnode.learners import device_selection
from tests.cellfed.api.federations import make_regression_data
from tests.cellfed.api.module_cases import CASES
from tests.subnode.execution.test_workers import make_rows, make_stackable, simulate_outputs

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SETTINGS = {"rounds": 2, "training.iterations": 3}
FALLBACK_WARNING = "training on the CPU"


@pytest.mark.parametrize(
    ("device", "failing_devices", "expected_device"),
    [("auto", [], "auto"), ("auto", ["auto"], "cpu"), ("auto", ["auto", "cpu"], "auto"), ("cuda", ["cuda"], "cuda")],
)
def test_auto_selects_the_cpu_if_only_the_gpu_fails(device, failing_devices, expected_device, monkeypatch, caplog):
    def run_trial_step(name):
        if name in failing_devices:
            raise RuntimeError("found at least two devices")

    monkeypatch.setattr(device_selection, "resolve_device", lambda _: torch.device("cuda"))
    assert device_selection.create_on_usable_device(device, str, run_trial_step) == expected_device
    assert (FALLBACK_WARNING in caplog.text) == (expected_device == "cpu")


def simulate_dropout(probability, device="cuda"):
    return cellfed.simulate(
        model=lambda: nn.Sequential(nn.Linear(3, 16), nn.Dropout(probability), nn.Linear(16, 1)),
        data=make_regression_data(),
        set=SETTINGS | {"training.device": device},
    ).mean


@needs_gpu
def test_stacked_dropout_on_a_gpu_matches_the_cpu():
    actual = simulate_dropout(0.5)
    assert actual == pytest.approx(simulate_dropout(0.5, "cpu"), rel=1e-4)
    assert actual != pytest.approx(simulate_dropout(0.0), rel=1e-4)


@needs_gpu
def test_caller_cuda_generator_is_unchanged():
    torch.cuda.manual_seed(123)
    expected = torch.cuda.get_rng_state()
    simulate_dropout(0.5)
    assert torch.equal(torch.cuda.get_rng_state(), expected)


@needs_gpu
@pytest.mark.parametrize(("name", "uses_cpu"), [("tensor hook", True), ("weighted classes", False)])
def test_code_with_cpu_tensors_trains_as_on_the_cpu(name, uses_cpu, caplog, monkeypatch):
    monkeypatch.setattr(device_selection, "MIN_GPU_STEP_FLOPS", 0)
    torch.manual_seed(0)
    case = CASES[name]
    arguments = {"model": case.module(), "data": {subnode: case.rows() for subnode in "ab"}}
    arguments |= {"loss": case.loss if case.passes_loss else None}
    actual, expected = (
        cellfed.simulate(**arguments, set=SETTINGS | {"training.device": device}).model().module.state_dict()
        for device in ("auto", "cpu")
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert (FALLBACK_WARNING in caplog.text) == uses_cpu


@pytest.mark.parametrize(("width", "expected_device"), [(16, "cpu"), (100_000, "auto")])
def test_auto_selects_the_gpu_only_for_a_large_step(width, expected_device, monkeypatch):
    selected, create_on_usable_device = [], device_selection.create_on_usable_device

    def record_device(device, create, run_trial_step, count_step_flops):
        selected.append(create_on_usable_device(device, str, print, lambda name: count_step_flops(create(name))))
        return create("cpu")

    monkeypatch.setattr(device_selection, "resolve_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr("subnode.learners.shared_network.create_on_usable_device", record_device)
    module = nn.Sequential(nn.Linear(6, width), nn.Linear(width, 2))
    settings = {"rounds": 1, "training.iterations": 1, "training.batch_size": 16, "federation.method": "fedavg"}
    cellfed.simulate(model=module, data=make_rows(), set=settings)
    assert selected == [expected_device]


@pytest.mark.parametrize(("memory_bytes", "is_resident"), [(1 << 30, True), (1 << 10, False)])
def test_rows_and_optimizer_state_stay_on_an_accelerator_while_they_fit(memory_bytes, is_resident, monkeypatch):
    arguments, matrix_types, gathers = {"model": make_stackable, "data": make_rows()}, set(), []
    arguments["settings"] = {"rounds": 3, "training.epochs": 1, "training.optimizer": "adam", "training.device": "cpu"}
    expected, copy_rows, gather = simulate_outputs(1, **arguments), optimizer_rows._copy_rows, rows._gather_on_device
    for module in (accelerator, stepper):
        monkeypatch.setattr(module, "is_accelerator", lambda _: True)
    monkeypatch.setattr(accelerator, "get_memory_bytes", lambda _: memory_bytes)
    monkeypatch.setattr(dispatch, "get_stack_limits", lambda _: accelerator.CPU_STACK_LIMITS)
    monkeypatch.setattr(rows, "_gather_on_device", lambda *inputs: gathers.append(1) or gather(*inputs))
    monkeypatch.setattr(
        optimizer_rows, "_copy_rows", lambda matrix, *rest: matrix_types.add(type(matrix)) or copy_rows(matrix, *rest)
    )
    assert simulate_outputs(1, **arguments) == expected
    assert matrix_types == {torch.Tensor if is_resident else np.ndarray}
    assert (len(gathers) > 1) == is_resident  # the numeric check's rows may fit
    assert accelerator.get_stack_limits(torch.device("cpu")).weights == int(memory_bytes * 0.4) // 64


def test_stack_that_exceeds_memory_is_halved(monkeypatch):
    arguments, train_stack, sizes = {"model": make_stackable, "data": make_rows()}, dispatch.train_stack, set()
    arguments["settings"] = SETTINGS | {"training.batch_size": 8, "training.device": "cpu"}
    expected = simulate_outputs(1, **arguments)

    def train_small_stack(jobs, *rest):
        if len(jobs) > 3:
            raise torch.OutOfMemoryError
        sizes.add(len(jobs))
        return train_stack(jobs, *rest)

    monkeypatch.setattr(dispatch, "train_stack", train_small_stack)
    assert simulate_outputs(1, **arguments) == expected
    assert sizes >= {2, 3}


def test_autocast_trains_in_bfloat16_and_retains_float32_weights():
    dtypes = []

    class Recording(nn.Linear):
        def forward(self, rows):
            dtypes.append((outputs := super().forward(rows)).dtype)
            return outputs

    def train_weights(autocast):
        settings = SETTINGS | {"training.autocast": autocast, "federation.method": "fedavg"}
        return cellfed.simulate(model=lambda: Recording(6, 2), data=make_rows(), set=settings).model().module.weight

    expected, actual = train_weights(False), train_weights(True)
    assert dtypes.count(torch.bfloat16) == 2 * 5 * 3
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)
    assert not torch.equal(actual, expected)
