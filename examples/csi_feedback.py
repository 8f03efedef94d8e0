"""Two-sided CSI feedback: each cell's phones get a personalized encoder, and all cells share one decoder."""

import numpy as np
import torch
from torch import nn

import cellfed

SUBBAND_COUNT, ANTENNA_COUNT, CODE_SIZE = 4, 16, 8
rng = np.random.default_rng(0)


def generate_channels(angles_deg, phase_errors, sample_count=500):
    """Generate synthetic two-path channels to an uncalibrated half-wavelength array."""
    steering = np.exp(1j * np.pi * np.outer(np.sin(np.radians(angles_deg)), np.arange(ANTENNA_COUNT)))
    delays = np.exp(-2j * np.pi * np.outer([0, 0.15], np.arange(SUBBAND_COUNT)))
    gains = rng.normal(size=(sample_count, 2, 2)) @ [1, 1j] / 2
    noise = 0.02 * rng.normal(size=(sample_count, SUBBAND_COUNT, ANTENNA_COUNT, 2)) @ [1, 1j]
    return (np.einsum("np,ps,pa->nsa", gains, delays, steering * np.exp(1j * phase_errors)) + noise).astype("complex64")


class CsiAutoencoder(nn.Module):
    """The phone sends CODE_SIZE complex values over a noisy link, instead of SUBBAND_COUNT x ANTENNA_COUNT."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(SUBBAND_COUNT * ANTENNA_COUNT, CODE_SIZE, dtype=torch.cfloat)
        self.decoder = nn.Linear(CODE_SIZE, SUBBAND_COUNT * ANTENNA_COUNT, dtype=torch.cfloat)

    def forward(self, channel):
        code = self.encoder(channel.flatten(1))
        return self.decoder(code + 0.05 * torch.randn_like(code)).view(channel.shape)


def compute_csi_metrics(estimate, rows, classes):
    """Return the NMSE in dB and the SGCS, the mean squared generalized cosine similarity per subband."""
    true_channels = rows.targets
    nmse = np.mean(
        np.sum(np.abs(estimate - true_channels) ** 2, axis=(1, 2)) / np.sum(np.abs(true_channels) ** 2, axis=(1, 2))
    )
    norms = np.linalg.norm(estimate, axis=2) * np.linalg.norm(true_channels, axis=2)
    sgcs = np.mean((np.abs(np.sum(estimate.conj() * true_channels, axis=2)) / norms) ** 2)
    return {"nmse_db": float(10 * np.log10(nmse)), "sgcs": float(sgcs)}


cellfed.task.named("csi")(cellfed.Task("nmse_db", "squared_error", compute_csi_metrics, as_given=True))

data = {}
for cell, angles_deg in {"north": (-40, 5), "east": (-10, 30), "south": (20, 55)}.items():
    rows = generate_channels(angles_deg, phase_errors=rng.normal(0, 0.2, ANTENNA_COUNT))
    data[cell] = rows, rows

settings = {
    "rounds": 15,
    "data.task": "csi",
    "federation.method": "fedper",
    "model.individualized_layers": ["encoder"],
    "training.optimizer": "adam",
    "training.learning_rate": 0.01,
}
result = cellfed.simulate(model=CsiAutoencoder, data=data, set=settings)
for row in result.subnodes:
    print(f"{row['id']}: NMSE {row['metrics']['nmse_db']:.1f} dB, SGCS {row['metrics']['sgcs']:.3f}")
