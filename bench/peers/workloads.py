"""The models and data for timing every simulator. It imports only torch, so any peer's environment can import it.

A case is MODEL:SUBNODES:OPTIMIZER:SIZES, as in `mlp:100:sgd:equal`. Each subnode trains one epoch in a round.
"""

from itertools import pairwise, starmap
from typing import NamedTuple

import torch
from torch import Tensor, nn

# The mean row count of a subnode, and the batch size.
DEFAULT_SIZES, SIZES_BY_MODEL = (96, 32), {"cifar": (50, 10), "resnet18": (40, 20)}
LEARNING_RATES = {"sgd": 0.05, "adam": 0.001}


def build_mlp(*widths: int, normalized: bool = False) -> nn.Module:
    layers = nn.Sequential()
    for index, width in enumerate(widths[1:]):
        layers.append(nn.Linear(widths[index], width))
        layers.extend([nn.LayerNorm(width), nn.Dropout(0.1), nn.ReLU()] if normalized else [nn.ReLU()])
    return layers.append(nn.Linear(widths[-1], 2))


def build_cnn_1d() -> nn.Module:
    first_block, second_block = [nn.Conv1d(2, 16, 5), nn.ReLU(), nn.MaxPool1d(2)], [nn.Conv1d(16, 32, 5), nn.ReLU()]
    return nn.Sequential(*first_block, *second_block, nn.Flatten(), nn.Linear(832, 2))


def build_cnn_2d() -> nn.Module:
    layers = nn.Sequential()
    for in_channels, out_channels in ((1, 16), (16, 32)):
        layers.extend(
            [
                nn.Conv2d(in_channels, out_channels, 3, padding=1),
                nn.BatchNorm2d(out_channels),
                nn.ReLU(),
                nn.MaxPool2d(2),
            ]
        )
    return layers.extend([nn.Flatten(), nn.Linear(512, 2)])


def build_cifar_cnn() -> nn.Module:
    convolutions = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64 * 14 * 14, 128), nn.ReLU(), nn.Linear(128, 2))


def build_normalized_convolution(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False), nn.GroupNorm(2, out_channels))


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.first = build_normalized_convolution(in_channels, out_channels, stride)
        self.second = build_normalized_convolution(out_channels, out_channels)
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False) if stride > 1 else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return (self.second(self.first(images).relu()) + self.shortcut(images)).relu()


def build_resnet_18() -> nn.Module:
    blocks = starmap(BasicBlock, pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]))
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 2)]
    return nn.Sequential(build_normalized_convolution(3, 64), nn.ReLU(), *blocks, *head)


class Gru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.steps = nn.GRU(8, 32, batch_first=True)
        self.scores = nn.Linear(32, 2)

    def forward(self, rows: Tensor) -> Tensor:
        states, _ = self.steps(rows)
        return self.scores(states[:, -1])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Linear(8, 32), nn.Parameter(torch.zeros(1, 16, 32))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
        self.scores = nn.Linear(32, 2)

    def forward(self, rows: Tensor) -> Tensor:
        return self.scores(self.encoder(self.embedding(rows) + self.positions).mean(dim=1))


MODELS = {
    "tiny": (lambda: build_mlp(16, 32), [16]),
    "mlp": (lambda: build_mlp(520, 128, 64), [520]),
    "norm": (lambda: build_mlp(520, 128, 64, normalized=True), [520]),
    "cnn": (build_cnn_1d, [2, 64]),
    "gru": (Gru, [16, 8]),
    "cnn2d": (build_cnn_2d, [1, 16, 16]),
    "transformer": (Transformer, [16, 8]),
    "cifar": (build_cifar_cnn, [3, 32, 32]),
    "resnet18": (build_resnet_18, [3, 32, 32]),
}


class Workload(NamedTuple):
    module: nn.Module
    shards: list[tuple[Tensor, Tensor]]
    optimizer: str
    learning_rate: float
    batch_size: int


def build_workload(case: str) -> Workload:
    """Build the workload for `case`. Unequal row counts are uniform from 1/6 to 11/6 of the mean."""
    model, subnodes, optimizer, sizes = case.split(":")
    torch.manual_seed(0)
    build_model, shape = MODELS[model]
    mean_count, batch_size = SIZES_BY_MODEL.get(model, DEFAULT_SIZES)
    unequal_counts = torch.randint(mean_count // 6, mean_count * 11 // 6 + 1, [int(subnodes)]).tolist()
    row_counts = unequal_counts if sizes == "unequal" else [mean_count] * int(subnodes)
    features = [torch.randn(count, *shape) for count in row_counts]
    shards = [(rows, rows.flatten(1)[:, 0].gt(0).long()) for rows in features]
    return Workload(build_model(), shards, optimizer, LEARNING_RATES[optimizer], batch_size)
