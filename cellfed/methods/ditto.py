"""Ditto: FedAvg, plus a personalized model v with the penalty mu |v - G|^2. A subnode trains both.

Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization", ICML 2021, whose lambda is 2 mu.
"""

import math
from typing import ClassVar

from pydantic import Field

import cellfed
from cellfed import Bundles, Local, Weights


@cellfed.method
class Ditto(cellfed.Method):
    """Trains the global model and a personalized model that is regularized towards it."""

    reads = ("federation.ditto_mu",)
    tuned: ClassVar = {"federation.ditto_mu": (0.005, 0.05, 0.5), "steps_share": (0.5,)}

    steps_share: float = Field(default=1.0, gt=0, le=1)
    """Fraction of a round's steps that each of the two models takes. At 0.5, the total equals that of FedAvg."""

    def train(self, local: Local, received: Bundles) -> Bundles:
        global_model, mu = received["model"], local.settings.federation.ditto_mu
        personalized = local.kept | self.model(local, received)
        steps = self.steps_share * local.steps
        trained = local.fit(global_model, steps=math.ceil(steps))
        local.state["personal"] = local.fit(
            personalized, steps=max(int(steps), 1), anchor=global_model, mu=mu, optimizer="personal"
        )
        return {"model": trained}

    def model(self, local: Local, received: Bundles) -> Weights:
        return local.state.get("personal") or local.earlier or super().model(local, received)
