"""Inference with saved models: `predict`, `cellfed predict`, and plain safetensors."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import cellfed
from tests.cellfed.api.federations import (
    PLAIN_SGD_SETTINGS,
    make_classification_data,
    make_regression_data,
    simulate_plain_sgd,
)
from tests.cellfed.traces.commands import run_cli as run_command

NORTHING_OFFSET = 4_860_000.0
MISSING_SETTINGS = {"marker": 100, "fill": {"near": 0, "far": -3}}


@pytest.fixture(scope="module")
def linear_result(tmp_path_factory):
    """A linear model of `NORTHING_OFFSET + 2 * near - far`, which it can learn exactly."""
    rows = np.random.default_rng(0).normal(size=(60, 2))
    lines = [f"{index % 2},{near},{far},{NORTHING_OFFSET + 2 * near - far}" for index, (near, far) in enumerate(rows)]
    (path := tmp_path_factory.mktemp("linear") / "rows.csv").write_text("\n".join(["site,near,far,=north", *lines]))
    data = {"path": str(path), "subnode_by": "site", "targets": ["=north"], "missing": MISSING_SETTINGS}
    overrides = {"model.hidden": [], "training.iterations": 20, "training.learning_rate": 0.3}
    return cellfed.simulate({"data": data}, set=PLAIN_SGD_SETTINGS | overrides)


@pytest.fixture
def input_path(tmp_path):
    (path := tmp_path / "new.csv").write_text("note;FAR; Near\nx;1;0,5\ny;100;0\n")
    return path


def test_predict_command_outputs_original_units(linear_result, input_path):
    header, *rows = csv.reader(
        run_command("predict", linear_result.path, "--subnode", "1", input_path).stdout.splitlines()
    )
    assert header == ["'=north"]
    assert [float(value) for (value,) in rows] == pytest.approx([NORTHING_OFFSET, NORTHING_OFFSET + 3], abs=0.01)


def test_arrays_have_missing_values_filled_as_files_do(linear_result, input_path):
    model = linear_result.model()
    assert (model.predict([[0.5, 1], [0, 100]]) == model.predict_file(input_path)).all()


def test_invalid_module_input_is_reported():
    data = {"a": (x := np.random.default_rng(0).normal(size=(30, 3)), x[:, :1])}
    model = cellfed.simulate(data=data, model=lambda: nn.Linear(3, 1), set={"rounds": 1}).model()
    with pytest.raises(cellfed.CellfedError, match=r"nan at index \[0, 1\]"):
        model.predict([[1, np.nan, 2]])
    with pytest.raises(cellfed.CellfedError, match=r"shape \(3,\), not \(5,\)"):
        model.predict(np.ones((3, 5)))


def test_predict_command_does_not_overwrite_output(linear_result, input_path, tmp_path):
    run_command("predict", linear_result.path, input_path, "--output", output := tmp_path / "predicted.csv")
    with pytest.raises(FileExistsError):
        run_command("predict", linear_result.path, input_path, "--output", output)
    assert output.read_text() == run_command("predict", linear_result.path, input_path).stdout


def test_class_labels_are_written_as_escaped_text(tmp_path):
    data = {name: (x, np.where(y == "los", "=los", y)) for name, (x, y) in make_classification_data().items()}
    result = cellfed.simulate(data=data, set=PLAIN_SGD_SETTINGS | {"model.hidden": [], "training.iterations": 20})
    np.savez(tmp_path / "new.npz", rows=[[4.0] * 4, [0.0] * 4])
    assert run_command("predict", result.path, tmp_path / "new.npz").stdout.split() == ["prediction", "'=los", "nlos"]


def test_a_saved_model_needs_only_safetensors_and_torch(linear_result):
    path, module = linear_result.path / "models/subnode-0.safetensors", nn.Sequential(nn.Linear(2, 1))
    module.load_state_dict(load_file(path))
    with safe_open(path, "pt") as file:
        metadata = {key: json.loads(text) for key, text in file.metadata().items() if key not in ("structure", "task")}
    scaled = (np.array([[1.0, 5.0]]) - metadata["feature_centre"]) / metadata["feature_scale"]
    outputs = module(torch.tensor(scaled, dtype=torch.float32)).detach().numpy()
    assert metadata["feature_names"] == ["near", "far"]
    assert outputs * metadata["target_scale"] + metadata["target_centre"] == pytest.approx(
        NORTHING_OFFSET - 3, abs=0.01
    )


def test_saved_subnode_model_reproduces_its_metric():
    data = {name: (np.ones((10, 1)), np.full(10, level)) for name, level in (("low", 0.0), ("high", 10.0))}
    result = cellfed.simulate(data=data, set={"rounds": 1, "federation.method": "local", "training.iterations": 1})
    for row in result.subnodes:
        error = result.model(row["id"]).predict([[1.0]]).item() - data[row["id"]][1][0]
        assert abs(error) == pytest.approx(row["metric"], abs=1e-5)
    with pytest.raises(cellfed.CellfedError, match="no global model; name a subnode"):
        result.model()


def test_custom_module_is_reloaded_with_its_factory():
    result, rows = simulate_plain_sgd(nn.Linear(3, 1), make_regression_data()), np.eye(3)
    reopened = cellfed.Result(result.path, lambda: nn.Linear(3, 1))
    assert (reopened.model().predict(rows) == result.model().predict(rows)).all()
    with pytest.raises(cellfed.CellfedError, match=r"cellfed.Result\(path, factory\)"):
        cellfed.Result(result.path).model()


def test_mismatched_factory_is_rejected_and_replaces_no_structure(linear_result):
    with pytest.raises(cellfed.CellfedError, match="does not fit this module: Missing key"):
        cellfed.Result(linear_result.path, lambda: nn.Linear(2, 1)).model()
    assert linear_result.model().module[0].in_features == 2


def test_invalid_prediction_requests_are_rejected_with_the_cause(linear_result, input_path, tmp_path):
    with pytest.raises(cellfed.CellfedError, match="no subnode '2'; choose from 0, 1"):
        run_command("predict", linear_result.path, "--subnode", "2", input_path)
    with pytest.raises(cellfed.CellfedError, match=r"rows of shape \(2,\), not \(3,\)"):
        linear_result.model().predict(np.eye(3))
    with pytest.raises(cellfed.CellfedError, match=r"index 1.*inf is not a finite number"):
        linear_result.model().predict([[0, 0], [0, np.inf]])
    input_path.write_text("near,other\n1,2\n")
    with pytest.raises(cellfed.CellfedError, match="'far'"):
        run_command("predict", linear_result.path, input_path)
    copy = cellfed.Result(shutil.copytree(linear_result.path, tmp_path / "copy"))
    copy.directory.get_model_path().write_bytes(b"torn")
    with pytest.raises(cellfed.CellfedError, match="is damaged"):
        copy.model()
