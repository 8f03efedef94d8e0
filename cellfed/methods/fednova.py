"""FedNova: each update is normalized, so that a subnode's weight is independent of its step count.

    G <- G + (sum_k alpha_k a_k) sum_k alpha_k (M_k - G) / a_k

a_k is the sum of the coefficients of subnode k's gradients in its update. That is its step count t, or under SGD with
momentum rho, whose buffer is reset in every round, (t - rho (1 - rho^t) / (1 - rho)) / (1 - rho).

Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated Optimization", NeurIPS 2020.
"""

from collections.abc import Sequence

import numpy as np

import cellfed
from cellfed import Bundles, Local, Server, Upload
from cellfed_core.config.schema.learning import Training


@cellfed.method
class FedNova(cellfed.Method):
    """Averages updates normalized by their effective step counts."""

    def train(self, local: Local, received: Bundles) -> Bundles:
        if _get_sgd_momentum(local.settings.training):
            state = local.optimizers.get("", {})
            local.optimizers[""] = {key: value for key, value in state.items() if "/momentum_buffer:" not in key}
        return super().train(local, received)

    def aggregate(self, server: Server, uploads: Sequence[Upload]) -> None:
        norms = [_sum_gradient_coefficients(server.settings.training, upload.steps) for upload in uploads]
        updates = [(upload["model"] - server.model) / (norm or 1) for upload, norm in zip(uploads, norms, strict=True)]
        effective_steps = np.average(norms, weights=[upload.samples for upload in uploads])
        target = server.model + effective_steps * server.mean(uploads, updates)
        server.step(target.with_buffers(server.mean(uploads)))


def _get_sgd_momentum(training: Training) -> float:
    return (training.momentum or 0.0) if training.optimizer.lower() == "sgd" else 0.0


def _sum_gradient_coefficients(training: Training, step_count: int) -> float:
    """Return a_k for `step_count` steps, including the effect of `dampening` and `nesterov`."""
    if not (momentum := _get_sgd_momentum(training)):
        return step_count
    # Under a unit gradient the momentum buffer starts at 1, and converges geometrically to `gain`.
    gain = training.get_momentum_gain()
    buffer_sum = gain * step_count + (1 - gain) * (1 - momentum**step_count) / (1 - momentum)
    return step_count + momentum * buffer_sum if training.optimizer_options.get("nesterov") else buffer_sum
