"""The inputs of `cellfed.simulate` and the members of its result."""

import asyncio
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset

import cellfed
from tests.cellfed.api.federations import make_classification_data, make_regression_data, simulate_plain_sgd

DATA = make_regression_data()
SHORT_RUN_SETTINGS = {"rounds": 2, "model.hidden": [4], "training.iterations": 5}


@pytest.fixture(scope="module")
def result():
    return cellfed.simulate(data=DATA, set=SHORT_RUN_SETTINGS)


class ListDataset(Dataset):
    def __init__(self, features, targets):
        self.rows = list(zip(features, targets, strict=True))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class StreamDataset(IterableDataset):
    def __init__(self, features, targets):
        self.rows = zip(features, targets, strict=True)

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: [x.tolist(), y[:, 0].tolist()],
        lambda x, y: (torch.tensor(x, requires_grad=True), torch.tensor(y)),
        lambda x, y: TensorDataset(torch.tensor(x), torch.tensor(y)),
        ListDataset,
        StreamDataset,
    ],
)
def test_lists_tensors_and_datasets_give_the_result_of_arrays(result, convert):
    data = {subnode: convert(*pair) for subnode, pair in DATA.items()}
    rows = cellfed.simulate(data=data, set=SHORT_RUN_SETTINGS).subnodes
    assert [row["metrics"] for row in rows] == [pytest.approx(row["metrics"]) for row in result.subnodes]


def test_simulate_works_inside_a_running_event_loop(result):
    async def run_notebook_cell():
        return cellfed.simulate(data=DATA, set=SHORT_RUN_SETTINGS)

    assert asyncio.run(run_notebook_cell()).subnodes == result.subnodes


def test_caller_module_and_rng_state_are_unchanged():
    module = nn.Sequential(nn.Dropout(0.1), nn.Linear(3, 1))
    weight, state = module[1].weight.clone(), torch.get_rng_state()
    simulate_plain_sgd(module, {subnode: ListDataset(*pair) for subnode, pair in DATA.items()}).model()
    assert torch.equal(module[1].weight, weight) and torch.equal(torch.get_rng_state(), state)


def test_factory_can_take_a_shape_argument():
    model = simulate_plain_sgd(lambda shape: nn.Linear(shape.inputs, shape.outputs), make_classification_data()).model()
    assert model.module.weight.shape == (2, 4)
    assert model.classes == ["los", "nlos"]


@pytest.mark.parametrize(("task", "metric"), [(None, "accuracy"), ("regression", "rmse")])
def test_integer_targets_default_to_classification(task, metric):
    data = {7: ListDataset(DATA["a"][0], range(20))}
    result = cellfed.simulate(data=data, set=SHORT_RUN_SETTINGS | {"data.task": task})
    assert (result.summary["metric"]["name"], result.subnodes[0]["id"]) == (metric, "7")
    assert len(result.model(7).predict(torch.zeros(2, 3, dtype=torch.bfloat16))) == 2


def test_a_scenario_file_needs_no_data_section_beside_arrays(result, tmp_path):
    (path := tmp_path / "short.toml").write_text("rounds = 2\nmodel.hidden = [4]\ntraining.iterations = 5")
    assert cellfed.simulate(path, data=DATA).subnodes == result.subnodes


def test_result_tables_are_consistent(result):
    metrics = [row["metric"] for row in result.subnodes]
    assert [row["id"] for row in result.subnodes] == ["a", "b", "c"]
    assert [row["round"] for row in result.rounds] == [1, 2]
    assert result.mean == pytest.approx(np.mean(metrics)) == pytest.approx(result.rounds[-1]["mean"])
    assert result.worst == max(metrics)
    assert cellfed.Result(str(result.path)).rounds == result.rounds


def test_a_result_prints_as_a_table(result):
    *_, last_subnode, overall, trivial = str(result).splitlines()
    assert last_subnode.split()[::3] == ["c", f"{result.subnodes[2]['metric']:.4g}"]
    assert overall == f"rmse on test rows: mean {result.mean:.4g}, worst {result.worst:.4g}"
    assert trivial.endswith(f"always predicting the mean gives {result.trivial:.4g}.")


def test_the_plot_draws_the_rounds(result):
    round_axes, time_axes = (figure := result.plot()).axes
    assert round_axes.lines[0].get_xydata().tolist() == [[row["round"], row["mean"]] for row in result.rounds]
    assert time_axes.lines[1].get_xydata().tolist() == [[row["emulated_s"], row["worst"]] for row in result.rounds]
    figure.savefig(io.BytesIO())


def test_the_trace_is_filtered_by_message_node_and_round(result):
    (upload,) = result.trace("LocalModelUpload", node="b", round=2)
    assert (upload["step"], upload["source"], upload["destinations"]) == ("S22", "b", ["central-node"])


def test_a_finished_run_is_never_overwritten(result):
    with pytest.raises(cellfed.CellfedError, match="holds a finished run"):
        cellfed.simulate(data=DATA, out=result.path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "pass a scenario, or data"),
        ({}, "no subnodes"),
        ([DATA["a"]], "must be a dict"),
        ({"a": DATA["a"][0]}, r"'a' must be \(features, targets\) or a torch dataset"),
        ({"a": (*DATA["a"], None)}, "not 3 items"),
        ({"a": (DATA["a"][0], DATA["b"][1])}, "20 rows of features but 30 of targets"),
        ({"a": ([[1, 2], [3]], [1, 2])}, "'a' has rows of different shapes"),
        ({"a": ListDataset([[1, 2], [3]], [1, 2])}, "a dataset has rows of different shapes"),
        ({"a": TensorDataset(torch.zeros(3, 2))}, r"a row must be \(features, targets\)"),
        ({"a": ([[1, 2], [3, np.nan]], [1, 2])}, "'a', index 1.* is missing"),
        ({"a": ([], [])}, "has no rows"),
        ({1: DATA["a"], "1": DATA["b"]}, "the same id"),
    ],
)
def test_invalid_data_is_rejected_with_the_cause(data, cause):
    with pytest.raises(cellfed.CellfedError, match=cause):
        cellfed.simulate(data=data)


def test_every_public_name_exists():
    assert all(getattr(cellfed, name) for name in dir(cellfed))
