"""The default network for tables: a perceptron on the scaled features and on their sines and cosines.

The periodic features resolve fine structure in a feature (Gorishniy et al., "On Embeddings for Numerical Features in
Tabular Deep Learning", 2022). As in RealMLP (Holzmüller et al., "Better by Default", 2024), each input has a learned
scale. Those of the periodic features start small and grow where they reduce the loss, so smooth targets are fit first.
"""

import math

import torch
from torch import Tensor, nn

from cellfed_core.models import Shape, models
from cellfed_core.models.structures import build_dense_layers

MAX_FREQUENCY = 64.0
"""In radians per standard deviation of a feature."""
INITIAL_AMPLITUDE = 0.3
AMPLITUDE_EXPONENT = -0.4
# A scale changes by this factor times its parameter, so it learns at the square of this factor times the rate.
SCALE_GAIN = 1.5
OUTPUT_INIT_SCALE = 0.1


class PeriodicFeatures(nn.Module):
    """Appends sines and cosines of each of `input_count` values, and multiplies every result by a learned scale."""

    frequencies: Tensor
    phases: Tensor
    initial_scales: Tensor

    def __init__(self, input_count: int, frequency_count: int) -> None:
        super().__init__()
        max_frequency = min(MAX_FREQUENCY, 2.0**frequency_count)
        frequencies = [max_frequency ** (index / (frequency_count - 1)) for index in range(frequency_count)] * 2
        amplitudes = [INITIAL_AMPLITUDE / input_count**0.5 * frequency**AMPLITUDE_EXPONENT for frequency in frequencies]
        constants = {
            "frequencies": frequencies,
            "phases": [0.0] * frequency_count + [math.pi / 2] * frequency_count,
            "initial_scales": [1.0] * input_count + amplitudes * input_count,
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)
        self.scale_offsets = nn.Parameter(torch.zeros(len(self.initial_scales)))

    def forward(self, rows: Tensor) -> Tensor:
        periodic = (rows.unsqueeze(-1) * self.frequencies + self.phases).sin().flatten(1)
        return torch.cat([rows, periodic], dim=1) * (self.initial_scales + SCALE_GAIN * self.scale_offsets)


@models
def periodic(shape: Shape) -> nn.Module:
    """Build the perceptron with periodic features for `shape`. Below two frequencies, it is a plain one."""
    frequency_count = shape.parameters.frequencies or 0
    flatten = [nn.Flatten()] * (len(shape.input_shape) > 1)
    if frequency_count < 2:
        return nn.Sequential(*flatten, *build_dense_layers(shape.inputs, shape))
    features = PeriodicFeatures(shape.inputs, frequency_count)
    layers = build_dense_layers(len(features.scale_offsets), shape)
    with torch.no_grad():
        # The periodic features start small, so only the original ones count towards the first layer's fan-in.
        layers[0].get_parameter("weight").mul_((1 + 2 * frequency_count) ** 0.5)
        layers[-1].get_parameter("weight").mul_(OUTPUT_INIT_SCALE)
    return nn.Sequential(*flatten, features, *layers)
