"""FedRep: as FedPer, but a round first fits the local head to the shared body, and then trains the body alone.

After the last round every subnode fits its head to the final body, as in the authors' code.

Collins et al., "Exploiting Shared Representations for Personalized Federated Learning", ICML 2021.
"""

import math

from pydantic import Field, NonNegativeInt

import cellfed
from cellfed import Bundles, Local, Weights
from cellfed.methods.fedper import FedPer


@cellfed.method
class FedRep(FedPer):
    """Alternates between training the local head and the shared body."""

    head_share: float = Field(default=0.5, gt=0, lt=1)
    """Fraction of a round's steps spent on the head. Head and body each take at least one step."""
    final_epochs: NonNegativeInt = 10
    """Epoch count of the final head fit. The learning rate decays linearly from `training.learning_rate`."""

    def train(self, local: Local, received: Bundles) -> Bundles:
        body, head_steps = received["model"], max(round(self.head_share * local.steps), 1)
        local.fit(body, steps=head_steps, layers=local.kept, optimizer="head")
        return {"model": local.fit(body, steps=max(local.steps - head_steps, 1), layers=body)}

    def finish(self, local: Local, received: Bundles) -> Weights:
        body: Weights = received["model"]
        training = local.settings.training
        has_rows = local.settings.data.task != "reinforcement"
        steps_per_epoch = math.ceil(local.samples / training.batch_size) if has_rows else local.steps
        for epoch in range(self.final_epochs):
            learning_rate = training.learning_rate * (1 - epoch / self.final_epochs)
            local.fit(body, steps=steps_per_epoch, learning_rate=learning_rate, layers=local.kept, optimizer="head")
        return body
