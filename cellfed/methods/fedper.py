"""FedPer: the last layer, or `model.individualized_layers`, never leaves the subnode.

Arivazhagan et al., "Federated Learning with Personalization Layers", 2019.
"""

from collections.abc import Sequence

import cellfed


@cellfed.method
class FedPer(cellfed.Method):
    """FedAvg on the shared layers, with the remaining layers stored locally."""

    def kept_layers(self, scenario: cellfed.Scenario) -> Sequence[str]:
        return scenario.model.individualized_layers or ["last"]
