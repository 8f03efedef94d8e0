"""pFedMe: a personalized model v minimizes the loss plus mu |v - w|^2, and the local copy w of G moves towards it.

    subnode   repeat:  v <- `inner_steps` steps from v,   w <- w + outer_rate (v - w)
    server    G <- (1 - beta) G + beta mean(w)

Dinh et al., "Personalized Federated Learning with Moreau Envelopes", NeurIPS 2020, whose lambda is 2 mu, and whose
eta lambda is `outer_rate`.
"""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field, PositiveInt

import cellfed
from cellfed import Bundles, Local, Server, Upload, Weights


@cellfed.method
class PFedMe(cellfed.Method):
    """Trains the global model through the Moreau envelopes of the subnodes' losses."""

    needs_only_sum = True
    tuned: ClassVar = {"mu": (0.05, 0.25, 1.0)}

    mu: float = Field(default=0.25, gt=0)
    """The weight of the personalized model's squared distance from the local copy of the global model."""
    inner_steps: PositiveInt = 5
    """The steps on the personalized model per outer step. They add up to the round's steps."""
    outer_rate: float = Field(default=0.5, gt=0, le=1)
    """The fraction of the way to the personalized model that one outer step moves the local copy."""
    beta: float = Field(default=1.0, gt=0)
    """The server's step size."""

    def train(self, local: Local, received: Bundles) -> Bundles:
        local_copy = personalized = received["model"]
        for step in range(0, local.steps, self.inner_steps):
            step_count = min(self.inner_steps, local.steps - step)
            personalized = local.fit(personalized, steps=step_count, anchor=local_copy, mu=self.mu)
            local_copy = (local_copy + self.outer_rate * (personalized - local_copy)).with_buffers(personalized)
        local.state["personal"] = personalized
        return {"model": local_copy}

    def aggregate(self, server: Server, uploads: Sequence[Upload]) -> None:
        mean = server.mean(uploads)
        server.step(Weights.sum([server.model, mean], [1 - self.beta, self.beta]).with_buffers(mean))

    def model(self, local: Local, received: Bundles) -> Weights:
        return local.state.get("personal") or local.earlier or super().model(local, received)
