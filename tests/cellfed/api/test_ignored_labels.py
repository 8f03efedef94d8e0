import numpy as np
import pytest
import torch
from torch import nn

import cellfed
from cellfed_core.models.readout import Readout

SETTINGS = {"rounds": 2, "federation.method": "fedavg", "training.iterations": 3}


def make_data(ignore_index, label_shape=()):
    """Subnode "half" has no label in 20 of its 40 rows, and "none" has no label at all."""
    features = np.random.default_rng(0).normal(size=(3, 40, *label_shape, 2)).astype("float32")
    labels = (features[..., 0] > 0).astype("int64")
    labels[1, ::2] = labels[2] = ignore_index
    if label_shape:
        labels[..., -1] = ignore_index
    return dict(zip(["all", "half", "none"], zip(features, labels, strict=True), strict=True))


@pytest.mark.parametrize(
    ("ignore_index", "label_shape", "is_dataset", "output_count", "loss"),
    [
        (-100, (), False, 1, None),
        (-100, (), True, 2, None),
        (7, (), False, 2, nn.CrossEntropyLoss(ignore_index=7)),
        (7, (3,), True, 2, nn.CrossEntropyLoss(ignore_index=7)),
        (-100, (3,), False, 2, None),
    ],
)
def test_ignored_labels_are_neither_classes_nor_rows(ignore_index, label_shape, is_dataset, output_count, loss):
    class Classifier(nn.Linear):
        def forward(self, features):
            return super().forward(features).movedim(-1, 1)

    arrays = make_data(ignore_index, label_shape)
    data = {name: list(zip(*pair, strict=True)) for name, pair in arrays.items()} if is_dataset else arrays
    result = cellfed.simulate(model=lambda: Classifier(2, output_count), data=data, test_data=data, loss=loss,
                              set=SETTINGS | {"data.validation_share": 0, "data.split": "random"})  # fmt: skip
    assert list(result.model().classes) == ["0", "1"]
    subnodes = result.summary["subnodes"]
    row_counts = {name: (record["training_rows"], record["test_rows"]) for name, record in subnodes.items()}
    assert row_counts == {"all": (40, 40), "half": (20, 20)}
    features, labels = arrays["half"]
    is_correct = (result.model().predict(features) == labels)[labels != ignore_index]
    assert subnodes["half"]["metric"] == pytest.approx(is_correct.mean())
    reopened = cellfed.Result(result.path, lambda: Classifier(2, output_count))
    assert reopened.evaluate({"half": data["half"]})["metric"]["mean"] == pytest.approx(is_correct.mean())
    if not label_shape:
        lines = [f"{a},{b},{label}" for (a, b), label in zip(features, labels, strict=True)]
        (path := result.path / "rows.csv").write_text("\n".join(["a,b,label", *lines]))
        assert reopened.evaluate(path, targets=["label"])["metric"]["mean"] == pytest.approx(is_correct.mean())


def test_per_step_accuracy_is_weighted():
    features, labels = make_data(-100, (3,))["half"]
    weights = np.arange(40.0)
    data = {"a": (features, labels, {"sample_weight": weights})}
    result = cellfed.simulate(model=lambda: nn.Linear(2, 2), data=data, test_data=data, set=SETTINGS)
    is_correct = result.model().predict(features) == labels
    assert result.mean == pytest.approx(np.average(is_correct, weights=weights[:, None] * (labels != -100)))


def test_head_loss_is_the_mean_over_labelled_rows():
    scores, labels = torch.tensor([[1.0, 2], [3, 0], [0, 5]]), torch.tensor([0, -100, 1])
    readout = Readout([], nn.Identity())
    expected = nn.functional.cross_entropy(scores, labels).item()
    assert readout.compute_losses("heads", (scores,), (labels,)).mean().item() == pytest.approx(expected)
    assert readout.compute_losses("heads", (scores,), (torch.full((3,), -100),)).sum() == 0


def test_custom_loss_gets_whole_outputs_with_integer_targets():
    shapes = set()

    def compute_loss(outputs, targets):
        shapes.add((outputs.shape[1:], targets.shape[1:]))
        return nn.functional.cross_entropy(outputs.mean(dim=1), targets, reduction="none")

    data = {"a": make_data(-100)["all"]}
    model = nn.Sequential(nn.Linear(2, 6), nn.Unflatten(1, (3, 2)))
    cellfed.simulate(model=model, data=data, loss=compute_loss, set=SETTINGS)
    assert shapes == {((3, 2), ())}
