"""FedAdam: the server takes an Adam step along the mean update D, with no bias correction.

    m <- b1 m + (1 - b1) D,   v <- b2 v + (1 - b2) D^2,   G <- G + rate m / (sqrt(v) + tau)

Reddi et al., "Adaptive Federated Optimization", ICLR 2021.
"""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field, PositiveFloat

import cellfed
from cellfed import Server, Upload


@cellfed.method
class FedAdam(cellfed.Method):
    """Applies Adam on the server, with the mean update as the pseudo-gradient."""

    needs_only_sum = True
    tuned: ClassVar = {"learning_rate": (0.003, 0.01, 0.03), "federation.server_momentum": (0.0, 0.7)}

    learning_rate: PositiveFloat = 0.01
    beta1: float = Field(default=0.9, ge=0, lt=1)
    beta2: float = Field(default=0.99, ge=0, lt=1)
    tau: PositiveFloat = 0.001

    def aggregate(self, server: Server, uploads: Sequence[Upload]) -> None:
        average, state = server.mean(uploads), server.state
        update = (average - server.model).with_buffers(average.zeros())
        state["mean"] = self.beta1 * state.get("mean", 0) + (1 - self.beta1) * update
        state["square"] = self.beta2 * state.get("square", self.tau**2) + (1 - self.beta2) * update**2
        step = self.learning_rate * state["mean"] / (state["square"] ** 0.5 + self.tau)
        server.step((server.model + step).with_buffers(average))
