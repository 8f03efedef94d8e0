"""Tests of studies with user-provided arrays, modules and registered code."""

import importlib
import threading

import numpy as np
import pytest
import torch

import cellfed
from cellfed.studies.custom_inputs import compute_fingerprint

SETTINGS = {"rounds": 2, "training.iterations": 3}


def make_arrays(slope=1.0):
    features = np.random.default_rng(0).normal(size=(3, 40, 2)).astype(np.float32)
    return {f"s{index}": (rows, slope * rows[:, :1] + index) for index, rows in enumerate(features)}


@pytest.mark.thorough
def test_study_with_custom_arrays_module_and_policy_matches_simulate(tmp_path, request):
    class Net(torch.nn.Linear):
        pass

    @cellfed.policy
    def first_two(candidates):
        return [0, 1]

    request.addfinalizer(lambda: cellfed.policy.entries.pop("first_two"))
    custom_inputs, log_messages = {"model": Net(2, 1), "data": make_arrays()}, []
    settings = SETTINGS | {"selection.policy": "first_two"}
    options = {
        "methods": ["fedavg"],
        "seeds": 2,
        "set": settings,
        "out": tmp_path,
        "jobs": 1,
        "note": log_messages.append,
    }
    _, second_result = (outcome.result for outcome in cellfed.compare(**custom_inputs, **options).outcomes)
    standalone = cellfed.simulate(
        **custom_inputs, set=settings | {"federation.method": "fedavg", "seed": second_result.scenario.seed}
    )
    assert second_result.subnodes == standalone.subnodes
    assert [subnode["rounds_selected"] for subnode in second_result.subnodes] == [2, 2, 0]
    assert second_result.model("s0").predict([[1, 2]]) == standalone.model("s0").predict([[1, 2]])

    cellfed.compare(model=custom_inputs["model"], data=make_arrays(), **options)
    assert log_messages[-1] == "2 of 2 runs are already done"


def test_a_run_is_reused_only_for_the_same_arrays_weights_and_code(tmp_path, monkeypatch):
    def make_module(seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return torch.nn.Linear(2, 1)

    def make_local_class(factor):
        return type("Net", (), {"forward": lambda self, x: factor * x})

    for factory in (make_arrays, make_module, make_local_class):
        assert compute_fingerprint(factory(1)) == compute_fingerprint(factory(1)) != compute_fingerprint(factory(2))

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_networks.py").write_text("class Net: width = 1")
    imported_class = importlib.import_module("my_networks").Net
    original_fingerprint = compute_fingerprint(imported_class)
    (tmp_path / "my_networks.py").write_text("class Net: width = 2")
    assert compute_fingerprint(imported_class) != original_fingerprint


def test_unpicklable_input_raises_a_cellfed_error(tmp_path):
    lock = threading.Lock()
    with pytest.raises(cellfed.CellfedError, match="cannot be sent to a study's workers"):
        model = lambda: lock and torch.nn.Linear(2, 1)  # noqa: E731
        cellfed.sweep(None, {"rounds": [1]}, model=model, data=make_arrays(), out=tmp_path)
