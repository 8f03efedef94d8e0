"""The built-in structure types."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from cellfed_core.models import Shape, models

VALUES_PER_TOKEN = 8


def build_dense_layers(input_count: int, shape: Shape) -> list[nn.Module]:
    """Return the layers of a perceptron from `input_count` values to the outputs of `shape`."""
    widths = [input_count, *shape.parameters.hidden]
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(widths):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
        if shape.parameters.dropout:
            layers.append(nn.Dropout(shape.parameters.dropout))
    return [*layers, nn.Linear(widths[-1], shape.outputs)]


@models
def mlp(shape: Shape) -> nn.Module:
    """Build a multilayer perceptron for `shape`."""
    flatten = [nn.Flatten()] * (len(shape.input_shape) > 1)
    return nn.Sequential(*flatten, *build_dense_layers(shape.inputs, shape))


class ChannelsFirst(nn.Module):
    """Reshapes rows of (length,) or (length, channels) to (channels, length)."""

    def forward(self, rows: Tensor) -> Tensor:
        return rows.reshape(rows.shape[0], rows.shape[1], -1).transpose(1, 2)


class ImageLayers(nn.Sequential):
    """Runs its layers in channels-last memory format, which makes CPU convolution and pooling about twice as fast."""

    def forward(self, input: Tensor) -> Tensor:
        values = input.to(memory_format=torch.channels_last)
        for layer in self:
            values = layer(values)
        return values


@models
def cnn(shape: Shape) -> nn.Module:
    """Build a convolutional network for `shape`: 2-D for rows of (channels, height, width), otherwise 1-D."""
    is_image = len(shape.input_shape) == 3
    convolution, pooling = (nn.Conv2d, nn.MaxPool2d) if is_image else (nn.Conv1d, nn.MaxPool1d)
    layers = ImageLayers() if is_image else nn.Sequential(ChannelsFirst())
    probe = torch.zeros(1, *shape.input_shape)
    for channels in shape.parameters.channels:
        _, in_channels, *extent = layers(probe).shape
        kernel = min(shape.parameters.kernel, *extent)
        layers.extend([convolution(in_channels, channels, kernel), pooling(2, ceil_mode=True), nn.ReLU()])
    return layers.extend([nn.Flatten(), *build_dense_layers(layers(probe).numel(), shape)])


class Tokens(nn.Module):
    """Splits flat rows into tokens of VALUES_PER_TOKEN values; rows of (steps, values) are unchanged."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.values = shape.input_shape[-1] if len(shape.input_shape) > 1 else VALUES_PER_TOKEN
        self.padding = -shape.inputs % self.values
        self.steps = (shape.inputs + self.padding) // self.values

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.pad(rows.flatten(1), (0, self.padding)).reshape(-1, self.steps, self.values)


def _get_hidden_width(shape: Shape) -> int:
    return (shape.parameters.hidden or [64])[-1]


@models.named("rnn")
class Recurrent(nn.Module):
    """A GRU over the tokens of a row, with a linear head over all steps."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = Tokens(shape)
        self.recurrent = nn.GRU(self.tokens.values, _get_hidden_width(shape), batch_first=True)
        self.head = nn.Linear(_get_hidden_width(shape) * self.tokens.steps, shape.outputs)

    def forward(self, rows: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.recurrent(self.tokens(rows))[0].flatten(1))
        return outputs


@models.named("transformer")
class Transformer(nn.Module):
    """A transformer encoder over the tokens of a row, with mean pooling and a linear head."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = _get_hidden_width(shape)
        head_count = next(count for count in (4, 2, 1) if width % count == 0)
        self.tokens = Tokens(shape)
        self.positions = nn.Parameter(0.5 * torch.randn(self.tokens.steps, width))
        self.embedding = nn.Linear(self.tokens.values, width)
        self.layers = nn.Sequential()
        for _ in range(shape.parameters.depth):
            self.layers.append(nn.TransformerEncoderLayer(width, head_count, 2 * width, 0.0, batch_first=True))
        self.head = nn.Linear(width, shape.outputs)

    def forward(self, rows: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.layers(self.embedding(self.tokens(rows)) + self.positions).mean(dim=1))
        return outputs


@models
def svm(shape: Shape) -> nn.Module:
    """Build a linear model for `shape`, which is a support vector machine when trained with the hinge loss."""
    return nn.Sequential(nn.Flatten(), nn.Linear(shape.inputs, shape.outputs))


@models.named("forest")
class SoftForest(nn.Module):
    """A sum of soft decision trees. Each split is a sigmoid, so trees train by gradient descent and can be averaged."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.trees, self.depth = shape.parameters.trees, shape.parameters.depth
        self.splits = nn.Linear(shape.inputs, self.trees * (2**self.depth - 1))
        self.leaves = nn.Linear(self.trees * 2**self.depth, shape.outputs)

    def forward(self, rows: Tensor) -> Tensor:
        left_probabilities = self.splits(rows.flatten(1)).sigmoid().unflatten(1, (self.trees, -1))
        node_probabilities = torch.ones_like(left_probabilities[..., :1])
        for level in range(self.depth):
            left = left_probabilities[..., 2**level - 1 : 2 ** (level + 1) - 1]
            node_probabilities = torch.cat([node_probabilities * left, node_probabilities * (1 - left)], dim=-1)
        outputs: Tensor = self.leaves(node_probabilities.flatten(1))
        return outputs
