"""Subnodes in one process share a module and a loss, and must not affect each other through them."""

import itertools
import json
import random
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cellfed
from cellfed.methods.fedavg import FedAvg
from cellfed_core.config.schema.learning import Training
from cellfed_core.models import BUILT_IN_LOSSES, losses, models
from cellfed_core.models.readout import Readout
from cellfed_core.models.unregistered_state import UnregisteredState
from cellfed_core.protocol import pb
from subnode.data.batch_loaders import TableBatchLoader
from subnode.execution import dispatch
from subnode.execution.schedules import SchedulePlan
from subnode.execution.stacking.eligibility import get_stack_plan
from subnode.execution.training_job import TrainingJob
from subnode.learners.learner import TrainingTask
from subnode.learners.shared_network import SharedNetwork
from tests.cellfed.api.module_cases import Net


@pytest.fixture
def make_training_jobs(monkeypatch):
    """Return a function that makes one training job per row count, all on one shared network."""

    def make_jobs(factory, row_counts=(16,), loss="squared_error", structure="probe", input_shape=(4,)):
        monkeypatch.setitem(models.entries, "probe", factory)
        if loss not in BUILT_IN_LOSSES:
            monkeypatch.setitem(losses.entries, "probe", loss)
            loss = "probe"
        settings = Training(learning_rate=0.05)
        network = SharedNetwork(pb.Blueprint(structure=structure, input_shape=input_shape, outputs=4), settings)
        weights = network.read_weights(part for part in network.layout if part != pb.PART_FROZEN)
        parameters = pb.TrainingParameters(iterations=3, learning_rate=0.05, batch_size=32, loss=loss)
        readout, jobs = Readout(["a", "b", "c", "d"] * (loss in ("hinge", "cross_entropy")), network.module), []
        for seed, row_count in enumerate(row_counts):
            torch.manual_seed(seed)
            targets = torch.randint(4, (row_count,)) if len(readout.classes) else torch.randn(row_count, 4)
            batch_loader = TableBatchLoader(torch.randn(row_count, *input_shape), targets)
            task = TrainingTask(None, parameters, seed, weights, {}, 0, {})
            jobs.append(TrainingJob(task, network, readout, batch_loader, settings, SchedulePlan([], {})))
        return jobs

    return make_jobs


def make_factory(transform):
    return lambda: Net(lambda net, rows: transform(net.linear(rows)), linear=nn.Linear(4, 4))


def apply_to_outliers(operation):
    """No synthetic row reaches the threshold, so comparing values cannot detect `operation`."""
    return lambda values: torch.where(values > 1e3, operation(values), values)


class CenterGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values * 1

    @staticmethod
    def backward(context, gradient):
        return gradient - gradient.mean(0)


def write_through_expansion(values):
    return torch.zeros(1, 4).expand(len(values), 4).masked_fill_(values > 1e3, 1.0)


MIXING_OPERATIONS = {
    "cumsum": lambda x: x.cumsum(0),
    "negative dim": lambda x: x.softmax(dim=-2),
    "sort": lambda x: x.sort(0).values,
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1),
    "transposed": lambda x: x.T.cumsum(1).T,
    "reshape": lambda x: x.reshape(4, -1).T,
    "reshape after transpose": lambda x: x.T.reshape(-1, 4),
    "gram matrix": lambda x: x @ x.T @ x,
    "einsum": lambda x: torch.einsum("ij,kj->ij", x, x),
    "shift": lambda x: torch.cat([x[1:], x[:1]]),
    "tiling": lambda x: x.repeat(2, 1).view(-1, 2, 4)[:, 0],
    "concatenation": lambda x: torch.cat([x, x]).view(-1, 2, 4)[:, 0],
    "gather": lambda x: x.gather(0, (x > 0).long()),
    "index": lambda x: x[(x[:, 0] > 0).long()],
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "pooling": lambda x: F.avg_pool1d(x.T, 3, 1, 1).T,
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None])[0],
    "row index": lambda x: x + torch.arange(len(x))[:, None],
    "row count": lambda x: x / len(x),
    "custom gradient": CenterGradient.apply,
    "expanded target": write_through_expansion,
}
ROW_OPERATIONS = {
    "cumsum": lambda x: x.cumsum(-1),
    "residual": lambda x: x + F.silu(x) / x.norm(dim=1, keepdim=True),
    "transposed": lambda x: x.T.softmax(0).T,
    "folded rows": lambda x: x.reshape(-1, 2).softmax(1).view(len(x), 4),
    "attention": lambda x: (x.view(-1, 2, 2) @ x.view(-1, 2, 2).mT).softmax(-1).flatten(1),
    "einsum": lambda x: torch.einsum("bi,bj->bi", x, x),
    "columns": lambda x: torch.stack([x[:, 0], x[..., 1], *x[:, [3, 2]].unbind(1)], dim=1),
    "zeros": lambda x: torch.cat([x[:, :2], torch.zeros(len(x), 2)], 1) + x.new_full((x.size(0), 1), 2.0),
}


@pytest.mark.filterwarnings("ignore:Use of masked_fill_")
@pytest.mark.parametrize("name", MIXING_OPERATIONS)
def test_operation_across_rows_is_not_stacked(make_training_jobs, name):
    (job,) = make_training_jobs(make_factory(apply_to_outliers(MIXING_OPERATIONS[name])))
    assert get_stack_plan(job) is None


@pytest.mark.parametrize("name", ROW_OPERATIONS)
def test_operation_within_rows_is_stacked(make_training_jobs, name):
    (job,) = make_training_jobs(make_factory(ROW_OPERATIONS[name]))
    assert get_stack_plan(job).program


@pytest.mark.parametrize("structure", ["mlp", "cnn", "rnn", "transformer", "svm", "forest", "places"])
def test_built_in_structure_is_stacked(make_training_jobs, structure):
    loss = {"svm": "hinge", "places": "distance", "cnn": "cross_entropy"}.get(structure, "squared_error")
    (job,) = make_training_jobs(None, loss=loss, structure=structure, input_shape=(12,))
    assert get_stack_plan(job)


def test_loss_across_rows_is_not_stacked(make_training_jobs):
    def compute_loss(outputs, targets):
        return apply_to_outliers(lambda errors: errors.cumsum(0))((outputs - targets).square())

    assert get_stack_plan(make_training_jobs(lambda: nn.Linear(4, 4), loss=compute_loss)[0]) is None


@pytest.mark.parametrize("is_mixing", [lambda count: count > 40, lambda count: count > 20, lambda count: count == 16])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_branch_on_batch_size_uses_each_subnodes_batch(make_training_jobs, is_mixing, thread_count):
    jobs = make_training_jobs(make_factory(lambda x: x.cumsum(0) if is_mixing(len(x)) else x), row_counts=(16, 12, 9))
    for job, trained in zip(jobs, dispatch.run_training_jobs(jobs, thread_count), strict=True):
        expected = job.train_sequentially(job.network)
        np.testing.assert_allclose(trained.weights[pb.PART_WHOLE], expected.weights[pb.PART_WHOLE], atol=1e-6)


@dataclass
class Statistics:
    count: int = 0
    history: list = field(default_factory=list)


@dataclass(slots=True)
class SlottedCounter:
    count: int = 0


class StatefulLinear(nn.Linear):
    class_cache = {}  # noqa: RUF012

    def __init__(self):
        super().__init__(4, 4)
        self.statistics, self.slotted, self.window = Statistics(), SlottedCounter(), deque(maxlen=2)
        self.array, self.nested = np.zeros(2), ({"totals": defaultdict(float)},)
        self.generators = torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1)
        self.register_buffer("level", torch.zeros(()), persistent=False)

    def forward(self, rows):
        if self.training:
            mean = float(rows.mean())
            self.statistics.count += 1
            self.slotted.count += 1
            self.statistics.history.append(Statistics(1, [mean]))
            self.window.append(rows.mean(0))
            self.array += mean
            self.nested[0]["totals"]["mean"] += mean
            self.class_cache.setdefault(0, mean)
            self.level.data += mean
            self.created = OrderedDict(previous=getattr(self, "created", {"mean": 0})["mean"], mean=mean)
        return super().forward(rows + 0.01 * self.summarize_state())

    def summarize_state(self):
        torch_generator, numpy_generator, python_generator = self.generators
        noise = torch.rand((), generator=torch_generator) + numpy_generator.random() + python_generator.random()
        means = sum(entry.history[0] for entry in self.statistics.history) + self.nested[0]["totals"].get("mean", 0)
        cached = self.class_cache.get(0, 0) + getattr(self, "created", {}).get("previous", 0) + sum(self.window)
        return noise + means + cached + self.statistics.count + self.slotted.count + self.array[0] + self.level


class RunningScaleLoss:
    def __init__(self):
        self.scales = [1.0]

    def __call__(self, outputs, targets):
        if torch.is_grad_enabled():
            self.scales.append(float(targets.abs().mean()))
        return (outputs - targets).square().mean() / np.mean(self.scales)


def test_state_is_restored_from_bytes_alone():
    module, rows = StatefulLinear(), torch.randn(5, 4)
    module.class_cache = {}
    state = UnregisteredState(module, list(module.parameters()))
    with state.use_changes(None):
        first = module(rows)
        module(rows + 1)
        stored = np.frombuffer(state.read_changes().tobytes(), np.uint8)
        expected = module(rows)
    assert json.loads(stored.tobytes())
    assert state.read_changes() is None
    for changes, outputs in ((stored, expected), (None, first), (stored, expected)):
        with state.use_changes(changes):
            assert torch.equal(module(rows), outputs)


def test_iterator_is_isolated_in_memory_and_restarts_after_a_resume(caplog):
    module = nn.Identity()
    module.steps = itertools.cycle([0, 1, 2])
    state = UnregisteredState(module)
    with state.use_changes(None):
        next(module.steps)
        changes = state.read_changes()
    for stored, expected in ((changes, 1), (None, 0), (changes, 1), (np.array(changes), 0)):
        with state.use_changes(stored):
            assert next(module.steps) == expected
    assert "restarts from its initial value" in caplog.text


def test_stateless_module_stores_nothing(make_training_jobs):
    (job,) = make_training_jobs(lambda: nn.Sequential(nn.GRU(4, 4), Net(lambda _, pair: pair[0])), loss=nn.MSELoss())
    assert job.train_sequentially(job.network).module_state == {}


class CustomLoop(FedAvg):
    def train(self, local, received):
        module = local.module(received["model"])
        optimizer = torch.optim.SGD(module.parameters(), lr=local.learning_rate)
        for features, targets in local.batches():
            optimizer.zero_grad()
            local.loss(module(features), targets).backward()
            optimizer.step()
        return {"model": local.weights_of(module)}


def simulate_stateful(offset=0.0, method="local", round_count=3, **arguments):
    rng = np.random.default_rng(0)
    data = {name: tuple(rng.normal(size=(2, 40, 4)).astype("float32") + offset * (name == "a")) for name in "ab"}
    settings = {"rounds": round_count, "federation.method": method, "training.iterations": 2}
    settings |= {"training.learning_rate": 0.02, "training.schedule": "constant", "training.clip_norm": 0}
    return cellfed.simulate(model=StatefulLinear, loss=RunningScaleLoss(), data=data, set=settings, **arguments)


def test_state_does_not_reach_another_subnode():
    first, second = (simulate_stateful(offset) for offset in (0.0, 2.0))
    assert torch.equal(first.model("b").module.weight, second.model("b").module.weight)
    assert first.subnodes[1] == second.subnodes[1]
    assert first.subnodes[0] != second.subnodes[0]


def test_state_survives_a_resume(tmp_path):
    simulate_stateful(method="fedavg", round_count=2, out=tmp_path / "run")
    resumed = simulate_stateful(method="fedavg", out=tmp_path / "run", resume=True)
    expected = simulate_stateful(method="fedavg")
    assert torch.equal(resumed.model().module.weight, expected.model().module.weight)
    assert resumed.mean == expected.mean


def test_custom_loop_keeps_state_as_the_common_loop_does(monkeypatch):
    monkeypatch.setitem(cellfed.method.entries, "custom", CustomLoop)
    custom, common = (simulate_stateful(method=method) for method in ("custom", "fedavg"))
    torch.testing.assert_close(custom.model().module.weight, common.model().module.weight)
    assert custom.mean == pytest.approx(common.mean)


class StepCounter(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.step_count = 0

    def forward(self, rows):
        self.step_count += self.training
        return 0 * super().forward(rows) + self.step_count


def test_evaluation_uses_the_training_state(caplog):
    data = {name: (np.ones((40, 4), "float32"), np.full(40, 0.5, "float32")) for name in "ab"}
    settings = {"rounds": 3, "training.iterations": 2, "federation.method": "fedavg"}
    result = cellfed.simulate(model=StepCounter, data=data, set=settings)
    assert result.mean == pytest.approx(3 * 2 - 0.5)
    assert result.model("a").predict(data["a"][0]) == pytest.approx(3 * 2)
    assert "state_dict" not in caplog.text


def test_attribute_in_an_older_checkpoint_is_loaded(make_training_jobs):
    (job,) = make_training_jobs(StepCounter, loss=lambda outputs, _: outputs.mean())
    task = replace(job.task, optimizer_state={"module state/step_count:number": np.array(10)})
    trained = replace(job, task=task).train_sequentially(job.network)
    with job.network.use_state(trained.module_state["module"]):
        assert job.network.module.step_count == 10 + task.parameters.iterations
