"""Test modules, each with data and a loss that work in a plain PyTorch loop."""

import random
import warnings
from collections import namedtuple
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

ROW_COUNT = 23


def make_floats(*shape, dtype=torch.float32):
    return torch.randn(ROW_COUNT, *shape, dtype=dtype)


def make_labels(classes, *shape):
    return torch.randperm(ROW_COUNT * max(1, int(np.prod(shape)))).view(ROW_COUNT, *shape) % classes


def make_regression_rows():
    return make_floats(4), make_floats(2)


def make_classification_rows():
    return make_floats(4), make_labels(3)


class Case(NamedTuple):
    module: Callable
    rows: Callable = make_regression_rows
    loss: Callable = F.mse_loss
    stacks: bool = False
    passes_loss: bool = False
    """Whether `loss` is passed to cellfed. If not, cellfed's default loss must equal `loss`."""


class Net(nn.Module):
    """A module built from keyword `layers` and a forward function `run(module, rows)`."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, rows):
        return self.run(self, rows)


def build_dense(*hidden_layers, outputs=2):
    return nn.Sequential(nn.Linear(4, 6), *hidden_layers, nn.Tanh(), nn.Linear(6, outputs))


def suppress_warnings(factory):
    def build_module():
        with warnings.catch_warnings(action="ignore"):  # torch has deprecated them
            return factory()

    return build_module


def build_tied_weights():
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
    module[2].weight = module[0].weight
    return module


def build_frozen_body():
    module = build_dense(nn.PReLU())
    module[:2].requires_grad_(False)
    return module


def build_with_tensor_hook():
    module = build_dense()
    module[0].weight.register_hook(lambda gradient: gradient * torch.eye(6, 4))
    return module


class ForwardHookModule(nn.Module):
    """A forward hook that references the module passes an intermediate activation to `forward`."""

    def __init__(self):
        super().__init__()
        self.layers = build_dense()
        self.layers[0].register_forward_hook(lambda _, __, output: setattr(self, "inner", output))

    def forward(self, rows):
        return self.layers(rows) + self.inner[:, :2]


class WarmupModule(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.calls = 0
        self.register_buffer("level", torch.zeros(()), persistent=False)

    def forward(self, rows):
        if self.training:
            self.calls += 1
            self.level += 0.1
        return super().forward(rows) * min(1, self.calls / 5) + self.level


class MeanTeacherModule(nn.Module):
    """Has frozen weights that track the trained ones, a buffer that is reassigned, and a flag that is set once."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 2), nn.Linear(4, 2).requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("has_seen_rows", torch.tensor(False))

    def forward(self, rows):
        if self.training:
            self.teacher.weight.data.lerp_(self.student.weight.data, 0.3)
            self.centre = 0.9 * self.centre + 0.1 * rows.mean(0) if self.has_seen_rows else rows.mean(0)
            self.has_seen_rows.fill_(True)
        return self.student(rows - self.centre) - 0.5 * self.teacher(rows)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.Embedding(5, 3), nn.Linear(7, 2)

    def forward(self, readings, cell):
        return self.head(torch.cat([readings, self.cells(cell)], dim=1))


WithAuxiliary = namedtuple("WithAuxiliary", "logits auxiliary")


def build_with_auxiliary_head():
    def run_forward(net, rows):
        return WithAuxiliary(net.main(rows), net.extra(rows)) if net.training else net.main(rows)

    return Net(run_forward, main=build_dense(outputs=3), extra=nn.Linear(4, 3))


def compute_auxiliary_loss(outputs, labels):
    return sum(F.cross_entropy(logits, labels) for logits in (outputs if isinstance(outputs, tuple) else [outputs]))


def make_recurrent_factory(layer_class, **options):
    width = 10 if options.get("bidirectional") else 5
    layers = {"steps": layer_class(4, 5, batch_first=True, **options), "head": nn.Linear(width, 2)}
    return lambda: Net(lambda net, rows: net.head(net.steps(rows)[0][:, -1]), **layers)


def make_checkpointed_factory(**options):
    def run_forward(net, rows):
        return net.head(checkpoint(net.body, net.first(rows), **options) if net.training else net.body(net.first(rows)))

    return lambda: Net(
        run_forward, first=nn.Linear(4, 4), body=build_dense(nn.LayerNorm(6), outputs=5), head=nn.Linear(5, 2)
    )


def make_rows_with_ignored_labels():
    labels = make_labels(4, 4)
    labels[::2, 2:] = -100
    return make_floats(4, 3), labels


def make_sequence_rows():
    return make_floats(3, 4), make_floats(2)


def make_dense_factory(run):
    return lambda: Net(run, layers=build_dense())


CASES = {
    "dense": Case(build_dense, stacks=True),
    "classifier": Case(lambda: build_dense(outputs=3), make_classification_rows, F.cross_entropy, stacks=True),
    "layer norm and dropout": Case(lambda: build_dense(nn.LayerNorm(6), nn.Dropout(0.3))),
    "layer norm": Case(lambda: build_dense(nn.LayerNorm(6)), stacks=True),
    "tied weights": Case(build_tied_weights, stacks=True),
    "frozen body": Case(build_frozen_body, stacks=True),
    "float64": Case(
        lambda: build_dense().double(), lambda: (make_floats(4).double(), make_floats(2).double()), stacks=True
    ),
    "writes to its input": Case(make_dense_factory(lambda net, rows: net.layers(rows.mul_(2).relu_())), stacks=True),
    "GRU": Case(lambda: make_recurrent_factory(nn.GRU, num_layers=2)(), make_sequence_rows, stacks=True),
    "LSTM": Case(lambda: make_recurrent_factory(nn.LSTM)(), make_sequence_rows, stacks=True),
    "convolution to a matrix": Case(
        lambda: nn.Conv1d(3, 2, 2), lambda: (make_floats(3, 4), make_floats(2, 3)), stacks=True
    ),
    "bytes": Case(
        make_dense_factory(lambda net, x: net.layers((x >> 4) / 16)),
        lambda: (make_labels(256, 4).byte(), make_floats(2)),
        stacks=True,
    ),
    "lazy": Case(lambda: nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Linear(6, 2)), stacks=True),
    "batch norm": Case(lambda: build_dense(nn.BatchNorm1d(6)), stacks=True),
    "batch norm held in eval": Case(lambda: build_dense(nn.BatchNorm1d(6).eval(), nn.Dropout(0.5).eval()), stacks=True),
    "bidirectional": Case(
        lambda: make_recurrent_factory(nn.GRU, bidirectional=True)(), make_sequence_rows, stacks=True
    ),
    "transformer": Case(
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), lambda: (make_floats(3, 4),) * 2
    ),
    "mixes its rows": Case(make_dense_factory(lambda net, rows: net.layers(rows - rows.mean(0)))),
    "limits its batch's power": Case(
        make_dense_factory(lambda net, x: net.layers(x / x.square().mean().sqrt().clamp(min=0.7)))
    ),
    "has a floor below its batch's peak": Case(
        make_dense_factory(lambda net, x: net.layers(x.maximum(x.amax(0) - 1.5)))
    ),
    "fills rare values from its batch": Case(
        make_dense_factory(lambda net, x: net.layers(x.where(x > -1, x[x <= -1].sum())))
    ),
    "makes a constant like its rows": Case(
        make_dense_factory(lambda net, x: net.layers(x * x.new_ones(4) + torch.ones(4).to(x))), stacks=True
    ),
    "decides by its rows": Case(
        make_dense_factory(lambda net, rows: net.layers(rows / 2 if rows.max() > 1.5 else rows))
    ),
    "reads a weight itself": Case(make_dense_factory(lambda net, rows: net.layers(rows) * net.layers[0].weight.norm())),
    "unused layer": Case(
        lambda: Net(lambda net, rows: net.used(rows), used=build_dense(), unused=nn.Linear(2, 2)), stacks=True
    ),
    "torch noise": Case(make_dense_factory(lambda net, rows: net.layers(rows + torch.randn_like(rows)))),
    "NumPy and random": Case(
        make_dense_factory(lambda net, rows: net.layers(rows * np.random.rand() + random.random()))
    ),
    "old weight norm": Case(suppress_warnings(lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 2))))),
    "weight norm": Case(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))),
    "spectral norm": Case(lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 2)))),
    "TorchScript": Case(suppress_warnings(lambda: torch.jit.script(build_dense(nn.BatchNorm1d(6))))),
    "a frozen scripted part": Case(
        suppress_warnings(
            lambda: build_dense(
                torch.jit.script(nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Dropout().eval()))
            )
        ),
    ),
    "DataParallel": Case(lambda: nn.DataParallel(build_dense())),
    "checkpointing": Case(make_checkpointed_factory(use_reentrant=False)),
    "reentrant checkpointing": Case(make_checkpointed_factory(use_reentrant=True)),
    "forward hook": Case(ForwardHookModule),
    "tensor hook": Case(build_with_tensor_hook),
    "counters outside its state": Case(WarmupModule),
    "moving averages": Case(MeanTeacherModule),
    "complex": Case(
        lambda: nn.Linear(4, 2, dtype=torch.cfloat),
        lambda: (make_floats(4, dtype=torch.cfloat), make_floats(2, dtype=torch.cfloat)),
        lambda outputs, targets: (outputs - targets).abs().square().mean(),
    ),
    "token ids": Case(
        lambda: nn.Sequential(nn.EmbeddingBag(9, 4), build_dense()),
        lambda: (make_labels(9, 5), make_floats(2)),
        stacks=True,
    ),
    "two inputs": Case(TwoInputs, lambda: ((make_floats(4), make_labels(5)), make_floats(2))),
    "inputs by name": Case(TwoInputs, lambda: ({"cell": make_labels(5), "readings": make_floats(4)}, make_floats(2))),
    "two heads": Case(
        lambda: Net(lambda net, x: {"place": net.a(x), "floor": net.b(x)}, a=build_dense(), b=build_dense(outputs=3)),
        lambda: (make_floats(4), {"floor": make_labels(3), "place": make_floats(2)}),
        lambda out, targets: (
            F.mse_loss(out["place"], targets["place"]) + F.cross_entropy(out["floor"], targets["floor"])
        ),
    ),
    "auxiliary head": Case(
        build_with_auxiliary_head, make_classification_rows, compute_auxiliary_loss, passes_loss=True
    ),
    "weighted classes": Case(
        lambda: build_dense(outputs=3),
        make_classification_rows,
        nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5])),
        passes_loss=True,
    ),
    "classes that the data lacks": Case(
        lambda: build_dense(outputs=9), lambda: (make_floats(4), 2 * make_labels(3) + 1), F.cross_entropy, stacks=True
    ),
    "one logit": Case(
        lambda: build_dense(outputs=1),
        lambda: (make_floats(4), make_labels(2)),
        lambda outputs, labels: F.binary_cross_entropy_with_logits(outputs[:, 0], labels.float()),
        stacks=True,
    ),
    "a sigmoid for two classes": Case(
        lambda: build_dense(outputs=1).append(nn.Sigmoid()),
        lambda: (make_floats(4), make_labels(2)),
        lambda outputs, labels: F.binary_cross_entropy(outputs[:, 0], labels.float()),
        stacks=True,
    ),
    "one of torch's losses": Case(build_dense, loss=nn.SmoothL1Loss(), stacks=True, passes_loss=True),
    "a mean and a variance": Case(
        build_dense,
        lambda: (make_floats(4), make_floats()),
        lambda outputs, targets: F.gaussian_nll_loss(outputs[:, 0], targets, outputs[:, 1].exp()),
        passes_loss=True,
    ),
    "differentiates itself": Case(
        make_dense_factory(
            lambda net, x: torch.autograd.grad(net.layers(x.requires_grad_()).square().sum(), x, create_graph=True)[0]
        ),
        lambda: (make_floats(4), make_floats(4)),
    ),
    "pixels marked 255": Case(
        lambda: nn.Conv2d(2, 3, 1),
        lambda: (make_floats(2, 2, 2), torch.tensor([0, 1, 255], dtype=torch.uint8)[make_labels(3, 2, 2)]),
        lambda outputs, labels: F.cross_entropy(outputs, labels.long(), ignore_index=255),
    ),
    "a class per pixel": Case(
        lambda: nn.Conv2d(2, 3, 1), lambda: (make_floats(2, 3, 3), make_labels(3, 3, 3)), F.cross_entropy
    ),
    "a class per step": Case(
        lambda: nn.Linear(3, 4), make_rows_with_ignored_labels, lambda out, y: F.cross_entropy(out.mT, y)
    ),
    "one-hot": Case(
        lambda: build_dense(outputs=3), lambda: (make_floats(4), torch.eye(3)[make_labels(3)]), F.cross_entropy
    ),
    "several labels": Case(
        lambda: build_dense(outputs=3),
        lambda: (make_floats(4), make_labels(2, 3)),
        lambda outputs, labels: F.binary_cross_entropy_with_logits(outputs, labels.float()),
        stacks=True,
    ),
    "a column of labels": Case(
        lambda: build_dense(outputs=3),
        lambda: (make_floats(4), make_labels(3, 1)),
        lambda o, y: F.cross_entropy(o, y[:, 0]),
        stacks=True,
    ),
}
