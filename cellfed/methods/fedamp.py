"""FedAMP: each subnode is sent a mixture u_p of similar models, and trains with the penalty mu |w - u_p|^2.

    a_pk = exp(-|M_p - M_k|^2 / sigma),   xi_pk = alpha a_pk / max(1, sum_k a_pk),   u_p = M_p + sum_k xi_pk (M_k - M_p)

Huang et al., "Personalized Cross-Silo Federated Learning on Non-IID Data", AAAI 2021. The paper tunes sigma to the
model. Here it follows the median squared distance to the nearest neighbour, and the xi add up to alpha at most.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

import cellfed
from cellfed import Bundles, Local, Server, Subnode, Upload, Weights
from cellfed.methods.neighbours import GramMatrix, compute_signatures, find_nearest


@cellfed.method
class FedAmp(cellfed.Method):
    """Attentive message passing: mixes each personalized model with its nearest neighbours."""

    model_type = "individualized"
    tuned: ClassVar = {"mu": (0.001, 0.01, 0.1), "federation.server_momentum": (0.0,)}

    alpha: float = Field(default=0.5, ge=0, le=1)
    bandwidth: PositiveFloat = 1.0
    """Sigma, as a multiple of the median squared distance to the nearest neighbour."""
    mu: NonNegativeFloat = 0.01
    neighbours: PositiveInt = 16

    def why_global_is_untrained(self, scenario: cellfed.Scenario, individualized: bool) -> str:
        return "it is only the mean of the subnodes' personalized models"

    def send(self, server: Server, subnode: Subnode) -> Bundles:
        if not subnode.individualized:
            return {"model": server.model}
        if "model" not in subnode.state:
            return {"own": server.model}
        mixing_weights = self._compute_mixing_weights(server)[subnode.id]
        server.note_mixture(subnode, mixing_weights)
        models = [server.subnodes[subnode_id].state["model"] for subnode_id in mixing_weights]
        mixture = Weights.sum(models, list(mixing_weights.values()))
        return {"own": mixture.with_buffers(subnode.state["model"])}

    def train(self, local: Local, received: Bundles) -> Bundles:
        initial_model = received["own"] if local.state else local.earlier or received["own"]
        local.state["personal"] = local.fit(initial_model, anchor=initial_model, mu=self.mu)
        return {"own": local.state["personal"]}

    def model(self, local: Local, received: Bundles) -> Weights:
        return local.state.get("personal") or local.earlier or super().model(local, received)

    def aggregate(self, server: Server, uploads: Sequence[Upload]) -> None:
        """Store each upload as its subnode's model. The global model is used only by new subnodes."""
        server.step(server.mean(uploads, "own"))
        for upload in uploads:
            server.note_movement(upload["own"], upload.subnode.state.get("model", upload.sent["own"]))
            upload.subnode.state["model"] = upload["own"]

    def _compute_mixing_weights(self, server: Server) -> dict[str, dict[str, float]]:
        if "shares" not in server.cache:
            # After `model.start_from`, a subnode has a record before its first upload.
            subnode_ids = sorted(
                subnode_id for subnode_id, subnode in server.subnodes.items() if "model" in subnode.state
            )
            # Subtract the global model: the models are nearly equal, so rounding would dominate their distances.
            offsets = [server.subnodes[subnode_id].state["model"] - server.model for subnode_id in subnode_ids]
            gram = GramMatrix(compute_signatures(offsets))
            neighbourhoods = []
            for index in range(len(subnode_ids)):
                squared_distances = gram.compute_squared_distances(index)
                neighbour_indices = find_nearest(-squared_distances, index, self.neighbours)
                neighbourhoods.append((neighbour_indices, squared_distances[neighbour_indices]))
            nearest_squared_distances = [
                squared_distances.min(initial=np.inf) for _, squared_distances in neighbourhoods
            ]
            sigma = self.bandwidth * np.median(nearest_squared_distances) + 1e-30
            server.cache["shares"] = {}
            for subnode_id, (neighbour_indices, squared_distances) in zip(subnode_ids, neighbourhoods, strict=True):
                attention = np.exp(-squared_distances / sigma)
                xi = self.alpha * attention / max(attention.sum(), 1)
                neighbour_shares = {subnode_ids[k]: x for k, x in zip(neighbour_indices, xi, strict=True)}
                server.cache["shares"][subnode_id] = {subnode_id: 1 - xi.sum()} | neighbour_shares
        mixing_weights: dict[str, dict[str, float]] = server.cache["shares"]
        return mixing_weights
