"""An exported model includes its scaling, and its outputs match `predict`."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import cellfed
from cellfed_core.models.tensors import list_leaf_tensors, map_nested
from tests.cellfed.api.module_cases import Net, TwoInputs
from tests.cellfed.traces.commands import run_cli as run_command

ONE_ROUND_SETTINGS = {"rounds": 1, "federation.method": "fedavg", "training.iterations": 5}
SMALL_MODEL_SETTINGS = {"model.hidden": [4], "model.channels": [2], "model.depth": 1}
RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(40, 4)).astype("f4")
LABELS = FEATURES[:, :3].argmax(axis=1)
slow = pytest.mark.slow


def run_onnx_model(path, rows):
    session = onnxruntime.InferenceSession(path)
    arrays = [
        (torch.view_as_real(tensor) if tensor.is_complex() else tensor).numpy() for tensor in list_leaf_tensors(rows)
    ]
    return session.run(
        None, {model_input.name: array for model_input, array in zip(session.get_inputs(), arrays, strict=True)}
    )


@pytest.mark.parametrize(
    ("model", "features", "targets", "settings"),
    [
        (None, FEATURES.astype("f8") + 4.9e6, FEATURES[:, 0].astype("f8") + 4.9e6, SMALL_MODEL_SETTINGS),
        pytest.param(None, 10 * FEATURES - 70, 5 * LABELS + 1, SMALL_MODEL_SETTINGS, marks=slow),
        pytest.param(TwoInputs, {"readings": FEATURES, "cell": LABELS}, FEATURES[:, :2], {}, marks=slow),
        pytest.param(nn.Conv1d(2, 3, 1), FEATURES.reshape(40, 2, 2), RNG.integers(3, size=(40, 2)), {}, marks=slow),
        pytest.param(nn.Linear(4, 4), FEATURES, FEATURES > 0, {}, marks=slow),
        pytest.param(
            Net(lambda net, x: net.head(x.view(len(x), -1)), head=nn.Linear(4, 1)),
            FEATURES,
            FEATURES[:, 0],
            {},
            marks=slow,
        ),
        pytest.param(None, FEATURES.view("c8"), FEATURES.view("c8"), SMALL_MODEL_SETTINGS, marks=slow),
        *(
            pytest.param(
                None,
                FEATURES.reshape(40, 2, 2),
                LABELS,
                SMALL_MODEL_SETTINGS | {"model.structure": name},
                marks=slow,
                id=name,
            )
            for name in ("cnn", "rnn", "transformer", "svm", "forest")
        ),
    ],
)
@pytest.mark.thorough
def test_torch_export_and_onnx_runtime_give_the_same_predictions(model, features, targets, settings, tmp_path):
    trained = cellfed.simulate(model=model, data={"a": (features, targets)}, set=ONE_ROUND_SETTINGS | settings).model()
    example = features if isinstance(features, dict) else None
    torch.export.save(trained.export(example), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2").module()
    trained.export_onnx(tmp_path / "model.onnx", example)
    for row_count in (1, 40):
        rows = map_nested(lambda array, row_count=row_count: torch.tensor(array[:row_count]), features, np.ndarray)
        expected = trained.predict(rows)
        np.testing.assert_allclose(list_leaf_tensors(program(rows))[0].detach().numpy(), expected, rtol=0, atol=1e-4)
        pairs = expected.view("f4").reshape(*expected.shape, 2) if expected.dtype.kind == "c" else expected
        np.testing.assert_allclose(run_onnx_model(tmp_path / "model.onnx", rows)[0], pairs, rtol=0, atol=1e-4)


@pytest.mark.thorough
def test_the_command_exports_a_tables_model_with_its_fills_and_class_names(tmp_path):
    rows = np.where(FEATURES > 1, 100, 10 * FEATURES - 70).astype(float)
    lines = [f"{row % 2},{','.join(map(str, rows[row]))},{'abc'[label]}" for row, label in enumerate(LABELS)]
    (path := tmp_path / "rows.csv").write_text("\n".join(["site,p,q,r,s,room", *lines]))
    data = {"path": str(path), "subnode_by": "site", "targets": ["room"], "task": "classification"}
    result = cellfed.simulate(
        {"data": data | {"missing": {"marker": 100, "fill": -105}}}, set=ONE_ROUND_SETTINGS | SMALL_MODEL_SETTINGS
    )
    run_command("export", result.path, file := tmp_path / "rooms.onnx", "--subnode", "1")
    class_indices, scores = run_onnx_model(file, torch.tensor(rows))
    classes = json.loads(onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map["classes"])
    assert np.take(classes, class_indices).tolist() == result.model(1).predict(rows).tolist()
    np.testing.assert_allclose(scores, result.model(1).predict(rows, scores=True), atol=1e-5)
    with pytest.raises(cellfed.CellfedError, match="exists already"):
        run_command("export", result.path, file)


@slow
@pytest.mark.parametrize("scenario", ["power-control", "cartpole-acrobot"])
def test_a_policy_exports_its_actions(scenario, tmp_path):
    result = cellfed.simulate(scenario, set={"rounds": 1})
    trained = result.model(result.subnodes[0]["id"])
    trained.export_onnx(tmp_path / "policy.onnx")
    (shape,) = (
        model_input.shape[1:] for model_input in onnxruntime.InferenceSession(tmp_path / "policy.onnx").get_inputs()
    )
    rows = RNG.normal(size=(9, *shape))
    np.testing.assert_allclose(
        run_onnx_model(tmp_path / "policy.onnx", torch.tensor(rows))[0], trained.predict(rows), atol=1e-4
    )


@slow
def test_an_unexportable_module_raises_a_one_line_error():
    module = Net(lambda net, rows: net.head(rows if rows.sum() > 0 else -rows), head=nn.Linear(4, 1))
    with pytest.raises(cellfed.CellfedError, match=r"^torch\.export cannot trace this module: [^\n]+$"):
        cellfed.simulate(model=module, data={"a": (FEATURES, FEATURES[:, 0])}, set=ONE_ROUND_SETTINGS).model().export()
