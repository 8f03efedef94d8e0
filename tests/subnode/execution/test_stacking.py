"""A subnode's result must not depend on the other subnodes in its stack or thread."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import cellfed
from subnode.execution import dispatch
from subnode.execution.stacking.batch import StackedBatch
from subnode.execution.stacking.layers import find_stacked_forward
from subnode.execution.stacking.noise import draw_stacked_noise

CASE_COUNT = 100


class Recurrent(nn.Module):
    def __init__(self, kind, bidirectional=False, dropout=0):
        super().__init__()
        self.steps = kind(3, 5, num_layers=2, batch_first=True, dropout=dropout, bidirectional=bidirectional)
        self.head = nn.Linear(10 if bidirectional else 5, 1)

    def forward(self, rows):
        return self.head(self.steps(rows.view(-1, 4, 3))[0][:, -1])


def build_odd_width_model():
    return nn.Sequential(nn.Linear(12, 7), nn.LayerNorm(7), nn.GELU(), nn.Dropout(0.2), nn.Linear(7, 1), nn.Sigmoid())


def build_convolution_model():
    return nn.Sequential(nn.Unflatten(1, (2, 6)), nn.Conv1d(2, 3, 3), nn.SiLU(), nn.Flatten(), nn.Linear(12, 1))


def build_batch_norm_model():
    return nn.Sequential(nn.Linear(12, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))


class Image(nn.Module):
    def __init__(self, channels=3, dropout=0.2):
        super().__init__()
        self.first, self.norm = nn.Conv2d(1, channels, 3, padding=1), nn.BatchNorm2d(channels, momentum=None)
        self.drop, self.head = nn.Dropout2d(dropout), nn.Linear(channels * 2, 1)

    def forward(self, rows):
        values = nn.functional.max_pool2d(self.drop(self.norm(self.first(rows.view(-1, 1, 3, 4))).relu()), 2)
        return self.head(values.view(len(values), -1))


class Encoder(nn.Module):
    def __init__(self, dropout=0.1):
        super().__init__()
        self.token, self.positions = nn.Parameter(torch.randn(1, 1, 6)), nn.Parameter(torch.randn(3, 6))
        self.layer, self.head = nn.TransformerEncoderLayer(6, 2, 5, dropout, batch_first=True), nn.Linear(6, 1)

    def forward(self, rows):
        tokens = torch.cat([self.token.expand(len(rows), -1, -1), rows.view(-1, 2, 6)], dim=1)
        return self.head(self.layer(tokens + self.positions)[:, 0])


class SequenceFirstEncoder(nn.Module):
    def __init__(self, dropout=0.1):
        super().__init__()
        layer = nn.TransformerEncoderLayer(6, 2, 5, dropout)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(6), enable_nested_tensor=False)
        self.attention, self.head = nn.MultiheadAttention(6, 3), nn.Linear(6, 1)

    def forward(self, rows):
        steps = self.encoder(rows.view(-1, 2, 6).transpose(0, 1))
        return self.head(self.attention(steps, steps, steps)[0][-1])


class Channel(nn.Module):
    def __init__(self, gains=len):
        super().__init__()
        self.encoder, self.decoder, self.gains = nn.Linear(12, 6), nn.Linear(6, 1), gains

    def forward(self, rows):
        transmitted = torch.view_as_complex(self.encoder(rows).view(-1, 3, 2))
        received = torch.rand(self.gains(rows), 1) * transmitted + 0.1 * torch.randn_like(transmitted)
        return self.decoder(torch.view_as_real(received).flatten(1))


def build_strided_model():
    layers = (
        nn.Conv1d(2, 17, 3, stride=2, padding=2),
        nn.GroupNorm(1, 17),
        nn.PReLU(),
        nn.Conv1d(17, 2, 3, padding="same"),
    )
    return nn.Sequential(nn.Unflatten(1, (2, 6)), *layers, nn.Flatten(), nn.Linear(8, 1))


def make_unequal_datasets():
    rng = np.random.default_rng(0)
    return {rows: (rng.normal(size=(rows, 12)), rng.normal(size=rows)) for rows in (9, 31, 40, 41, 100)}


@pytest.fixture
def stack_sizes(monkeypatch):
    sizes, train_stack = [], dispatch.train_stack
    monkeypatch.setattr(
        dispatch, "train_stack", lambda jobs, *rest: sizes.append(len(jobs)) or train_stack(jobs, *rest)
    )
    return sizes


@pytest.mark.parametrize(
    "module",
    [
        build_batch_norm_model,
        build_convolution_model,
        build_strided_model,
        lambda: Image(dropout=0),
        lambda: Image(400, 0),
        lambda: Encoder(0),
    ]
    + [partial(Recurrent, kind, bidirectional) for kind in (nn.GRU, nn.LSTM) for bidirectional in (False, True)]
    + [lambda: SequenceFirstEncoder(0)],
)
def test_stacked_training_matches_plain_loop(monkeypatch, stack_sizes, module):
    settings = {"rounds": 2, "federation.method": "fedavg", "training.epochs": 1, "training.learning_rate": 0.01}

    def train_weights():
        return cellfed.simulate(model=module, data=make_unequal_datasets(), set=settings).model().module.state_dict()

    stacked = train_weights()
    assert sum(stack_sizes) == 2 * 5
    monkeypatch.setattr(dispatch, "_compute_stack_size", lambda _: 0)
    torch.testing.assert_close(stacked, train_weights(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_has_the_expected_rate_and_preserves_the_mean(probability):
    batch = StackedBatch([32, 20], 32, [np.random.SFC64(seed) for seed in (1, 2)])
    first, second = (batch.apply_dropout(torch.ones(64, 999), probability) for _ in range(2))
    assert (first == 0).double().mean() == pytest.approx(probability, abs=0.01)
    assert first.max() == pytest.approx(1 / (1 - probability), rel=1e-3)
    for other_sample in (second[:32], first[32:]):  # the next step's mask, and the next subnode's
        assert ((first[:32] == 0) & (other_sample == 0)).double().mean() == pytest.approx(probability**2, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("draw", [torch.randn_like, torch.rand_like])
def test_noise_is_distributed_as_torchs_and_differs_by_step_and_subnode(draw, dtype):
    batch, template = (
        StackedBatch([32, 20], 32, [np.random.SFC64(seed) for seed in (1, 2)]),
        torch.empty(64, 999, dtype=dtype),
    )
    first, second = (draw_stacked_noise(batch, draw, [template], {}) for _ in range(2))
    torch.manual_seed(0)
    for moment in (torch.mean, torch.var):
        torch.testing.assert_close(moment(first), moment(draw(template)), atol=0.03, rtol=0)
    for other_sample in (second[:32], first[32:]):
        assert float((first[:32] - other_sample).var() / first.var()) == pytest.approx(2, rel=0.05)


def test_module_with_per_batch_noise_is_not_stacked(stack_sizes):
    cellfed.simulate(model=lambda: Channel(gains=lambda _: 1), data=make_unequal_datasets(), set={"rounds": 1})
    assert not stack_sizes


def test_attention_applies_dropout_to_attention_weights():
    layer = nn.MultiheadAttention(6, 2, dropout=0.5, batch_first=True)
    weights, rows = {name: tensor[None] for name, tensor in layer.named_parameters()}, torch.randn(32, 9, 6)
    batch = StackedBatch([32], 32, [np.random.SFC64(0)])
    _, attention_weights = find_stacked_forward(layer)(
        layer, batch, weights, rows, rows, rows, average_attn_weights=False
    )
    _, undropped_weights = layer.eval()(rows, rows, rows, average_attn_weights=False)
    torch.testing.assert_close(attention_weights[attention_weights > 0], 2 * undropped_weights[attention_weights > 0])
    assert (attention_weights == 0).double().mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("module", "settings"),
    [
        (build_odd_width_model, {}),
        (build_odd_width_model, {"training.optimizer": "adam"}),
        (build_odd_width_model, {"training.optimizer": "nadam", "federation.method": "fedprox"}),
        (build_odd_width_model, {"training.momentum": 0.9, "federation.method": "scaffold"}),
        (build_odd_width_model, {"training.optimizer": "adam", "federation.method": "fedrep"}),
        (build_convolution_model, {}),
        (lambda: Recurrent(nn.GRU), {}),
        (lambda: Recurrent(nn.LSTM), {}),
        (lambda: Recurrent(nn.LSTM, True, 0.2), {}),
        (SequenceFirstEncoder, {}),
        (Channel, {}),
        (build_batch_norm_model, {"training.optimizer": "adam"}),
        (build_strided_model, {}),
        (Image, {"training.optimizer": "adam", "model.buffers": "local"}),
        (Encoder, {"training.optimizer": "adam", "federation.method": "fedprox"}),
    ],
)
def test_subnode_result_is_bitwise_independent_of_its_stack(monkeypatch, stack_sizes, module, settings):
    default_settings = {"rounds": 2, "federation.method": "fedavg", "training.epochs": 1, "training.clip_norm": 0.5}
    settings = default_settings | {"training.learning_rate": 0.03} | settings

    def train_weights():
        return cellfed.simulate(model=module, data=make_unequal_datasets(), set=settings).model(9).module.state_dict()

    stacked_result, descend_all = train_weights(), dispatch.run_training_jobs
    assert max(stack_sizes) > 1
    monkeypatch.setattr(
        "subnode.learners.supervised.run_training_jobs", lambda jobs, _: [descend_all([job], 1)[0] for job in jobs]
    )
    torch.testing.assert_close(train_weights(), stacked_result, atol=0, rtol=0)


def test_layer_output_is_bitwise_independent_of_stack_size(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)

    def compute_outputs_and_gradients(layer, weights, rows, gradient):
        weights = {name: weight.clone().requires_grad_() for name, weight in weights.items()}
        # As in a stack, each subnode's weights start on a cache line.
        padded = {
            name: nn.functional.pad(tensor.flatten(1), (0, -tensor[0].numel() % 32)) for name, tensor in weights.items()
        }
        views = {name: padded[name][:, : tensor[0].numel()].view(tensor.shape) for name, tensor in weights.items()}
        batch = StackedBatch([rows.shape[1]] * len(rows), rows.shape[1])
        outputs = find_stacked_forward(layer)(
            layer, batch, views, (rows := rows.clone().requires_grad_()).flatten(0, 1)
        )
        outputs = outputs.unflatten(0, (len(rows), -1))
        return [outputs, *torch.autograd.grad(outputs, [rows, *weights.values()], gradient.clone())]

    for inputs, outputs, stack_size in rng.integers([1, 1, 2], [70, 40, 6], (CASE_COUNT, 3)).tolist():
        for layer in (nn.Linear(inputs, outputs), nn.LayerNorm(inputs), nn.Conv1d(inputs, outputs, 2)):
            rows = torch.randn(stack_size, 32 * (1 + outputs % 3), inputs, *[3] * isinstance(layer, nn.Conv1d))
            weights = {name: torch.randn(stack_size, *weight.shape) for name, weight in layer.named_parameters()}
            gradient = torch.randn(stack_size, *layer(rows[0]).shape)
            stacked_result = compute_outputs_and_gradients(layer, weights, rows, gradient)
            single_result = compute_outputs_and_gradients(
                layer, {name: tensor[-1:] for name, tensor in weights.items()}, rows[-1:], gradient[-1:]
            )
            assert all(
                torch.equal(tensor[-1], single[0]) for tensor, single in zip(stacked_result, single_result, strict=True)
            ), layer
