"""The built-in policy: an actor and a critic that share no layer."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from cellfed_core.models import Shape, models

# Small last-layer weights make the initial action distribution nearly uniform.
ACTOR_HEAD_GAIN = 0.01


def _build_tanh_layers(widths: list[int], head_gain: float) -> nn.Sequential:
    linear_layers = [nn.Linear(in_features, out_features) for in_features, out_features in pairwise(widths)]
    for layer in linear_layers:
        nn.init.normal_(layer.weight, std=(head_gain if layer is linear_layers[-1] else 1) / layer.in_features**0.5)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*(module for layer in linear_layers[:-1] for module in (layer, nn.Tanh())), linear_layers[-1])


@models.named("policy")
class Policy(nn.Module):
    """Actor-critic network that outputs the logits of discrete actions, or continuous action means in [-1, 1].

    A custom model needs the same `critic` and `log_deviation` attributes.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        widths = [shape.inputs, *shape.parameters.hidden]
        # Unused by discrete policies, which include it to have the same tensors as continuous ones.
        self.log_deviation = nn.Parameter(torch.zeros(shape.outputs))
        self.critic = _build_tanh_layers([*widths, 1], 1)
        self.actor = _build_tanh_layers([*widths, shape.outputs], ACTOR_HEAD_GAIN)

    def forward(self, observations: Tensor) -> Tensor:
        outputs: Tensor = self.actor(observations)
        return outputs
