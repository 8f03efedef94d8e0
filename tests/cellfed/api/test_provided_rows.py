"""Rows reach a custom module unchanged, and predictions have the targets' shape and dtype."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset

import cellfed
from tests.cellfed.api.module_cases import Net, TwoInputs, build_dense

QUICK_SETTINGS = {"rounds": 2, "federation.method": "fedavg", "training.iterations": 2, "training.learning_rate": 0.01}
CONVERGENCE_SETTINGS = QUICK_SETTINGS | {
    "rounds": 4,
    "training.iterations": 25,
    "training.optimizer": "adam",
    "training.learning_rate": 0.05,
}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 4)).astype("f4")
LABELS = X[:, :3].argmax(axis=1)


def train_model(model, rows, settings=QUICK_SETTINGS, **arguments):
    return cellfed.simulate(model=model, data={"a": rows, "b": rows}, set=settings, **arguments)


class CallbackDataset(Dataset):
    def __init__(self, load_row, length=40):
        self.load_row, self.length = load_row, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load_row(index)


@pytest.mark.parametrize("as_dataset", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "features",
    [
        X.astype("f8") + 4.9e6,
        X.astype("f2"),
        X[:, 0],
        X > 0,
        (X + 1j * X[::-1]).reshape(80, 2, 2),
        RNG.integers(256, size=(80, 1, 2, 2), dtype="u1"),
        RNG.integers(2**30, size=(80, 4), dtype="i4"),
        RNG.integers(2**62, size=80),
    ],
    ids=lambda features: f"{features.dtype}{features.shape[1:]}",
)
def test_features_keep_their_dtype_shape_and_values(features, as_dataset):
    observed_rows, module = [], Net(lambda net, rows: net.head(torch.ones(len(rows), 1)), head=nn.Linear(1, 1))
    module.register_forward_pre_hook(lambda _, inputs: observed_rows.extend(inputs[0].numpy().copy()))
    rows = CallbackDataset(lambda index: (features[index], X[index, 0]), 80) if as_dataset else (features, X[:, 0])
    train_model(module, rows).model().predict(features)
    assert {(row.dtype, row.shape) for row in observed_rows} == {(features.dtype, features.shape[1:])}
    assert {row.tobytes() for row in observed_rows} == {row.tobytes() for row in features}


@pytest.mark.parametrize("features", [X.astype("f8"), (10 * X).astype(int), X[:, :2] + 1j * X[:, 2:]])
def test_unsupported_feature_dtypes_are_cast_to_the_module_dtype(features):
    result = train_model(nn.Sequential(nn.Flatten(), nn.Linear(4, 1)), (features, X[:, 0]))
    assert result.model().predict(features).shape == (80,)


PIXELS = RNG.normal(size=(80, 3, 2, 5)).astype("f4")


@pytest.mark.parametrize(
    ("module", "features", "targets", "score_shape"),
    [
        (nn.Linear(4, 3), X, LABELS.astype("i2"), (3,)),
        (nn.Linear(4, 3), X, 10 * LABELS - 10, (3,)),
        (nn.Linear(4, 7), X, 2 * LABELS, (7,)),
        (nn.Linear(4, 3), X, LABELS[:, None], (3,)),
        (nn.Linear(4, 3), X, np.array(["los", "nlos", "jam"])[LABELS], (3,)),
        (nn.Linear(4, 1), X, X[:, 0] > 0, (2,)),
        (nn.Linear(4, 3), X, np.eye(3)[LABELS], (3,)),
        (nn.Linear(4, 4), X, X > 0, (4,)),
        (nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), X, X[:, 0] > 0, (2,)),
        (nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()), X, X > 0, (4,)),
        (nn.Conv2d(3, 3, 1), PIXELS, PIXELS.argmax(axis=1), (2, 5, 3)),
        (nn.Conv2d(3, 3, 1), PIXELS, PIXELS.argmax(axis=1, keepdims=True), (2, 5, 3)),
        (nn.Linear(2, 2), X.reshape(80, 2, 2), X.reshape(80, 2, 2).argmax(axis=2), (2, 2)),
        (None, X, LABELS, (3,)),
        (None, X, np.eye(3, dtype=int)[LABELS], (3,)),
        (None, X, (X > 0).astype(int), (4,)),
    ],
)
def test_predicted_labels_match_target_shape_and_dtype(module, features, targets, score_shape):
    result = train_model(module, (features, targets), CONVERGENCE_SETTINGS | ({} if module else {"model.hidden": []}))
    predicted = result.model("a").predict(features)
    assert (predicted.shape, predicted.dtype) == (targets.shape, targets.dtype)
    assert np.mean(predicted == targets) > 0.9 and result.mean > 0.8 > result.trivial
    assert result.model("a").predict(features, scores=True).shape == (80, *score_shape)


@pytest.mark.parametrize("scaling", ["none", "pooled"])
@pytest.mark.parametrize(
    ("outputs", "targets"), [(1, X[:, 0]), (1, X[:, :1].astype("f8")), (4, X.reshape(80, 2, 2)), (4, X.view("c8"))]
)
def test_predicted_values_match_target_shape_and_dtype(outputs, targets, scaling):
    result = train_model(lambda: nn.Linear(4, outputs), (X, targets), CONVERGENCE_SETTINGS | {"data.scaling": scaling})
    np.testing.assert_allclose(result.model().predict(X), targets, atol=0.1, strict=True)


def test_module_receives_only_subnode_rows():
    observed_rows = []
    train_model(Net(lambda net, rows: observed_rows.append(rows) or net.head(rows), head=nn.Linear(4, 3)), (X, LABELS))
    assert {row.numpy().tobytes() for rows in observed_rows for row in rows} <= {row.tobytes() for row in X}


def test_task_is_inferred_from_loss_and_output_count():
    def infer_task(outputs, targets, loss=None):
        return train_model(nn.Linear(4, outputs), (X, targets), loss=loss).scenario.data.task

    assert infer_task(1, LABELS) == infer_task(4, (X > 0).astype(int), nn.MSELoss()) == "regression"
    assert infer_task(1, (LABELS > 0).astype("f4"), nn.BCEWithLogitsLoss()) == "classification"
    assert infer_task(4, (X > 0).astype("f4"), nn.BCEWithLogitsLoss()) == "multilabel"


@pytest.mark.parametrize(("outputs", "targets"), [(1, X[:, 0]), (3, LABELS)])
def test_a_module_that_squeezes_its_outputs_takes_a_single_row(outputs, targets):
    module = Net(lambda net, rows: net.head(rows).squeeze(), head=nn.Linear(4, outputs))
    assert train_model(module, (X[:5], targets[:5])).model().predict(X[:1]).shape == (1,)


def test_packed_sequences_and_a_list_of_labels():
    def collate_packed(rows):
        return pack_sequence([steps for steps, _ in rows], enforce_sorted=False), [label for _, label in rows]

    rows = [(torch.randn(1 + index % 4, 2), index % 4 > 1) for index in range(40)]
    module = Net(lambda net, steps: net.steps(steps)[1][-1], steps=nn.GRU(2, 2))
    assert train_model(module, rows, collate=collate_packed).model().predict(collate_packed(rows)[0]).shape == (40,)


def test_several_inputs_and_heads():
    class TwoHeads(TwoInputs):
        def forward(self, readings, cell):
            return {"level": super().forward(readings, cell)[:, 0], "cell": self.cells(cell)}

    features, targets = {"readings": X, "cell": LABELS}, {"cell": LABELS, "level": X[:, 3]}
    result = train_model(TwoHeads, (features, targets), CONVERGENCE_SETTINGS)
    predicted = result.model().predict(features)
    np.testing.assert_array_equal(predicted["cell"], LABELS, strict=True)
    np.testing.assert_allclose(predicted["level"], X[:, 3], atol=0.2, strict=True)
    other_metrics = result.summary["metric"]["others"]
    assert other_metrics["cell_accuracy"] == 1 and other_metrics["level_rmse"] < 0.1


def test_data_frames_are_matched_by_column_name():
    frame, targets = pd.DataFrame(X, columns=list("pqrs")), pd.DataFrame({"u": X[:, 0], "v": -X[:, 1]})
    data = {"a": (frame, targets), "b": (frame[list("srqp")], targets[["v", "u"]])}
    model = cellfed.simulate(model=nn.Linear(4, 2), data=data, set=CONVERGENCE_SETTINGS).model()
    np.testing.assert_allclose(model.predict(frame[list("qsrp")].assign(note="x")), targets, atol=0.1)
    assert (model.feature_names, model.target_names) == (list("pqrs"), ["u", "v"])
    with pytest.raises(cellfed.CellfedError, match="has no column 'r'"):
        model.predict(frame.drop(columns="r"))


def test_a_dataset_is_read_batch_by_batch_and_its_draws_follow_the_seed():
    def train_with_seed(seed):
        draws = []

        def load_noisy_row(index):
            draws.append(noise := (torch.rand(()).item(), np.random.rand(), random.random(), 0))
            return X[index % 80] + np.float32(noise), X[index % 80, 0]

        initial_rng_states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
        result = train_model(
            module,
            CallbackDataset(load_noisy_row, 30_000),
            QUICK_SETTINGS | {"seed": seed, "data.test_share": 0.001} | validation_settings,
        )
        assert torch.equal(initial_rng_states[0], torch.get_rng_state()) and initial_rng_states[2] == random.getstate()
        assert (initial_rng_states[1] == np.random.get_state()[1]).all()
        assert len(draws) < 15_000 and len(set(draws[-600:])) > 200
        return result.model().module.weight, result.mean

    module, validation_settings = nn.Linear(4, 1), {"data.validation_share": 0.001}
    (first, mean), (repeated, repeated_mean), (other_seed, _) = map(train_with_seed, (0, 0, 1))
    assert torch.equal(first, repeated) and mean == repeated_mean and not torch.equal(first, other_seed)


def collate_padded(rows):
    steps, labels = zip(*rows, strict=True)
    return pad_sequence(list(steps), batch_first=True), pad_sequence(list(labels), batch_first=True, padding_value=-100)


@pytest.mark.parametrize("method", ["adaptive", "pooled"])
def test_collate_supports_variable_length_rows(method):
    steps = [torch.randn(1 + index % 5, 3) for index in range(60)]
    rows = steps, [sequence.argmax(dim=1) for sequence in steps]
    result = train_model(
        nn.Linear(3, 3), rows, CONVERGENCE_SETTINGS | {"federation.method": method}, collate=collate_padded
    )
    assert result.mean > 0.9
    assert result.model("a").predict(torch.eye(3)[None, [2, 0, 1, 1, 0, 2, 2]]).tolist() == [[2, 0, 1, 1, 0, 2, 2]]


def test_subnode_whose_dataset_raises_is_excluded():
    def fail_read(index):
        raise OSError("no such image")

    data = {"a": CallbackDataset(fail_read), "b": CallbackDataset(lambda index: (X[index], LABELS[index]))}
    result = cellfed.simulate(model=nn.Linear(4, 3), data=data, set=QUICK_SETTINGS)
    assert [record["destinations"] for record in result.trace("Aggregation")] == [["b"], ["b"]]
    assert "no such image (test_provided_rows.py" in next(result.trace("Rejected"))["fields"]["reason"]
    with pytest.raises(cellfed.CellfedError, match=r"no such image \(test_provided_rows.py, line \d+, in fail_read"):
        train_model(nn.Linear(4, 3), CallbackDataset(fail_read))


def test_test_data_may_be_a_dataset():
    data, test_data = (
        {"a": CallbackDataset(lambda index, sign=sign: (X[index], sign * X[index, 0]))} for sign in (1, -1)
    )
    result = cellfed.simulate(model=nn.Linear(4, 1), data=data, test_data=test_data, set=CONVERGENCE_SETTINGS)
    assert result.mean == pytest.approx(2 * np.sqrt(np.mean(X[:40, 0] ** 2)), rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": None, "rows": ((X, LABELS), X)}, "model.structure 'mlp' needs rows that are one array"),
        ({"rows": ((X, LABELS), X), "settings": {"data.scaling": "pooled"}}, "data.scaling 'pooled' needs rows"),
        ({"rows": DataLoader(CallbackDataset(str))}, "is a DataLoader; give its `dataset`"),
        ({"rows": (X, LABELS + 5)}, "the model scores 2 classes, but the data has 3"),
        ({"model": nn.Unflatten(1, (2, 2))}, "no trainable weights"),
        (
            {"model": nn.Linear(4, 2, dtype=torch.cdouble), "rows": (X + 0j, X[:, :2] + 0j)},
            "is complex128, which cannot be federated",
        ),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, "optimizer must be a function or a class"),
        ({"settings": {"training.optimizer": "adamm"}}, "unknown optimizer 'adamm'; did you mean 'Adam'"),
        ({"settings": {"training.schedule": "StepLR"}}, "missing 1 required positional argument: 'step_size'"),
    ],
)
def test_unsupported_arguments_raise_one_line_error_before_training(arguments, cause, tmp_path):
    with pytest.raises(cellfed.CellfedError, match=cause) as error:
        train_model(**{"model": build_dense(), "rows": (X, X[:, :2]), "out": tmp_path / "run"} | arguments)
    assert "\n" not in str(error.value)
    assert not any("TrainingInstruction" in path.read_text() for path in tmp_path.glob("run/trace*"))
