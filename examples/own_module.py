"""Federates a torch module on arrays, and predicts with one subnode's model."""

import numpy as np
from torch import nn

import cellfed

TAP_COUNT = 16


class DelayNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Sequential(nn.Conv1d(1, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU())
        self.head = nn.Linear(4 * TAP_COUNT, 1)

    def forward(self, responses):
        return self.head(self.filters(responses.unsqueeze(1)).flatten(1))


def generate_pulses(delays_ns):
    """Return synthetic impulse responses for `delays_ns`, with taps 10 ns apart."""
    return np.exp(-((np.arange(TAP_COUNT) - np.c_[delays_ns] / 10) ** 2) / 4)


rng, data = np.random.default_rng(0), {}
for site, noise_std in {"roof": 0.02, "street": 0.05, "cellar": 0.1}.items():
    delays_ns = rng.uniform(20, 130, 200)
    data[site] = rng.normal(generate_pulses(delays_ns), noise_std), delays_ns

# cellfed.run takes the same arguments, and uses real processes.
result = cellfed.simulate(model=DelayNet, data=data, set={"rounds": 10, "training.learning_rate": 0.02})
print(result)
print(f"A pulse at 70 ns is placed at {result.model('cellar').predict(generate_pulses([70])).item():.0f} ns")
