"""Ignored labels as floats, as text, in multilabel targets and in stored runs."""

import numpy as np
import pytest
from torch import nn

import cellfed
from cellfed_core.errors import CellfedError
from tests.cellfed.api.test_ignored_labels import SETTINGS, make_data


@pytest.mark.parametrize(("label_shape", "is_dataset"), [((), False), ((), True), ((3,), False)])
def test_float_labels_follow_ignore_index(label_shape, is_dataset):
    features, labels = make_data(7, label_shape)["half"]
    rows = features, labels.astype("float32")
    data = {"a": list(zip(*rows, strict=True)) if is_dataset else rows}
    model = nn.Conv1d(3, 2, 2, padding=1) if label_shape else nn.Linear(2, 2)
    loss = nn.CrossEntropyLoss(ignore_index=7)
    settings = SETTINGS | {"data.split": "random"}
    result = cellfed.simulate(model=model, data=data, test_data=data, loss=loss, set=settings)
    assert list(result.model().classes) == ["0", "1"]
    assert result.summary["subnodes"]["a"]["test_rows"] == 20


def test_text_labels_keep_ignore_index_as_a_class_index():
    data = {"a": (np.zeros((40, 2), "float32"), np.array(["known"] * 10 + ["unknown"] * 30))}
    model = nn.Linear(2, 2)
    nn.init.zeros_(model.bias)
    result = cellfed.simulate(model=model, data=data, loss=nn.CrossEntropyLoss(ignore_index=1), set=SETTINGS)
    assert set(result.model().predict(data["a"][0])) == {"known"}


@pytest.mark.parametrize(
    ("dtype", "loss", "overrides", "is_dataset"),
    [
        ("int64", None, {}, False),
        ("float32", nn.BCEWithLogitsLoss(), {}, False),
        ("float32", None, {"data.task": "multilabel"}, False),
        ("int64", None, {}, True),
    ],
)
def test_multilabel_targets_reject_the_ignored_label(dtype, loss, overrides, is_dataset):
    features, _ = make_data(-100)["all"]
    targets = (features > 0).astype(dtype)
    targets[::3, 0] = -100
    data = {"a": list(zip(features, targets, strict=True)) if is_dataset else (features, targets)}
    with pytest.raises(CellfedError, match="from 0 to 1, not -100"):
        cellfed.simulate(model=nn.Linear(2, 2), data=data, loss=loss, set=SETTINGS | overrides)


@pytest.mark.parametrize("is_dataset", [False, True])
def test_run_stored_without_ignore_labels_resumes_with_its_classes(tmp_path, is_dataset):
    rows = make_data(-100)["half"]
    arguments = {"model": nn.Linear(2, 3), "data": {"a": list(zip(*rows, strict=True)) if is_dataset else rows}}
    settings = SETTINGS | {"training.schedule": "constant"}
    expected = cellfed.simulate(**arguments, set=settings | {"data.ignore_labels": False, "rounds": 3})
    stored = cellfed.simulate(**arguments, set=settings | {"data.ignore_labels": False}, out=tmp_path / "run").directory
    version_2_text = stored.scenario.read_text().replace("format_version = 3", "format_version = 2")
    stored.scenario.write_text(version_2_text.replace("ignore_labels = false\n", ""))
    (stored.checkpoint / "request.json").unlink()
    resumed = cellfed.simulate(**arguments, set=settings | {"rounds": 3}, out=stored.path, resume=True)
    assert "-100" in resumed.model().classes
    assert resumed.summary["subnodes"]["a"]["training_rows"] == 26
    scores = [result.model().predict(rows[0], scores=True) for result in (resumed, expected)]
    np.testing.assert_allclose(*scores, rtol=1e-5)
