"""Error handling when custom code raises an exception."""

import numpy as np
import pytest
import torch
from torch import nn

import cellfed
from tests.cellfed.api.federations import PLAIN_SGD_SETTINGS, make_regression_data

SETTINGS = {"rounds": 3, "training.iterations": 2, "data.scaling": "none", "training.learning_rate": 0.01}
FAILURE_MARKER = 77.0


class FailingModule(nn.Linear):
    def __init__(self, in_training, in_evaluation):
        super().__init__(3, 1)
        self.modes = {True: in_training, False: in_evaluation}

    def forward(self, rows):
        if self.modes[self.training] and (rows == FAILURE_MARKER).any():
            raise ValueError("a marked row")
        return super().forward(rows)


def make_marked_data(subnodes):
    data = make_regression_data()
    for subnode in subnodes:
        data[subnode][0][:, 0] = FAILURE_MARKER
    return data


def get_aggregated_ids(result):
    return [record["destinations"] for record in result.trace("Aggregation")]


@pytest.mark.parametrize("method", ["fedavg", "adaptive", "finetune"])
@pytest.mark.parametrize("in_evaluation", [False, True])
def test_a_subnode_whose_module_raises_is_excluded_and_traced(method, in_evaluation, caplog):
    settings = SETTINGS | {"federation.method": method, "tests.every": 1}
    result = cellfed.simulate(model=FailingModule(True, in_evaluation), data=make_marked_data("a"), set=settings)
    assert get_aggregated_ids(result) == [["b", "c"]] * 3
    reasons = [record["fields"]["reason"] for record in result.trace("Rejected", node="a")]
    assert len(reasons) == 3 and all("a marked row (test_failing_code.py, line" in reason for reason in reasons)
    assert result.summary["metric"]["left_out"] == ["a"] * (in_evaluation or method == "finetune")
    assert [line.split(":")[0] for line in caplog.messages if "failed" in line] == ["a failed in round 1"]


def test_a_failed_measurement_does_not_affect_aggregation():
    result = cellfed.simulate(
        model=FailingModule(False, True), data=make_marked_data("a"), set=SETTINGS | {"federation.method": "fedavg"}
    )
    assert get_aggregated_ids(result) == [["a", "b", "c"]] * 3
    assert all("a marked row" in record["fields"]["failure"] for record in result.trace("Measurement", node="a"))


def test_a_failure_in_a_stack_does_not_affect_the_other_subnodes(monkeypatch):
    def compute_bounded_loss(outputs, targets):
        # An out-of-range index raises without data-dependent control flow, so the loss can be stacked.
        return (outputs - targets).square()[:, 0] + torch.zeros(1)[(targets[:, 0] > 1000).long()]

    monkeypatch.setitem(cellfed.loss.entries, "bounded", compute_bounded_loss)
    data, module, settings = (
        make_regression_data(),
        nn.Linear(3, 1),
        PLAIN_SGD_SETTINGS | SETTINGS | {"training.loss": "bounded"},
    )
    baseline_result = cellfed.simulate(model=module, data=data, set=settings)
    result_with_failure = cellfed.simulate(
        model=module, data=data | {"d": (np.ones((9, 3)), np.full((9, 1), 1e4))}, set=settings
    )
    assert get_aggregated_ids(result_with_failure) == [["a", "b", "c"]] * 3
    assert torch.equal(baseline_result.model().module.weight, result_with_failure.model().module.weight)


@pytest.mark.parametrize(("in_training", "rounds"), [(True, 3), (False, 3), (False, 1)])
def test_a_run_stops_with_the_users_frames_when_every_subnode_fails(in_training, rounds):
    settings = SETTINGS | {"federation.method": "fedavg", "rounds": rounds}
    with pytest.raises(
        cellfed.CellfedError, match=r"ValueError: a marked row \(test_failing_code.py, line \d+, in forw"
    ):
        cellfed.simulate(model=FailingModule(in_training, not in_training), data=make_marked_data("abc"), set=settings)


def test_a_run_that_diverges_on_unscaled_rows_names_the_setting():
    data = {name: (1000 * x, y) for name, (x, y) in make_regression_data().items()}
    with pytest.raises(cellfed.CellfedError, match=r"diverges on unscaled rows, so set data\.scaling"):
        cellfed.simulate(
            model=nn.Linear(3, 1), data=data, set=PLAIN_SGD_SETTINGS | SETTINGS | {"training.iterations": 20}
        )
