"""FedAvgM, after which each subnode fine-tunes the global model and keeps the best version on its validation rows.

Wang et al., "Federated Evaluation of On-device Personalization", 2019.
"""

from typing import ClassVar

from pydantic import Field, PositiveInt

import cellfed
from cellfed import Bundles, Local, Weights
from cellfed.methods.fedavg import FedAvgM


@cellfed.method
class FineTune(FedAvgM):
    """FedAvgM followed by local fine-tuning, with model selection by validation loss."""

    tuned: ClassVar = {"rate_share": (0.15, 0.5, 1.5)}

    rounds: PositiveInt = 10
    """Length of fine-tuning, in rounds of local steps."""
    rate_share: float = Field(default=0.5, gt=0)
    """Initial learning rate, as a fraction of `training.learning_rate`. It then decays linearly."""

    def finish(self, local: Local, received: Bundles) -> Weights:
        weights: Weights = local.kept | received["model"]
        best_weights, best_loss = weights, local.validation_loss(weights)
        for round_index in range(self.rounds):
            learning_rate = self.rate_share * local.settings.training.learning_rate * (1 - round_index / self.rounds)
            weights = local.fit(weights, learning_rate=learning_rate)
            loss = local.validation_loss(weights)
            if loss is None or best_loss is None or loss < best_loss:
                best_weights, best_loss = weights, loss
        return best_weights
