"""IFCA: the server keeps a model for each cluster, and a subnode trains the one with the least loss on its rows.

Ghosh et al., "An Efficient Framework for Clustered Federated Learning", NeurIPS 2020, with model averaging.
The paper relies on random initializations. Here training starts with one model, and in each round the upload with the
largest loss initializes a missing or empty cluster. The largest cluster's model is the global model.
"""

from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

import cellfed
from cellfed import Bundles, Local, Server, Subnode, Upload, Weights


@cellfed.method
class Ifca(cellfed.Method):
    """Iterative federated clustering with `clusters` models."""

    tuned: ClassVar = {"clusters": (2, 3, 4), "federation.server_momentum": (0.0, 0.7)}

    clusters: int = Field(default=3, ge=1, le=64)

    def send(self, server: Server, subnode: Subnode) -> Bundles:
        return {
            cluster_name: server.state[cluster_name] for cluster_name in self._list_cluster_names(server.state)
        } or {"cluster1": server.model}

    def train(self, local: Local, received: Bundles) -> Bundles:
        loss, cluster_name = self._find_best_cluster(local, received)
        return {cluster_name: local.fit(received[cluster_name]), "loss": loss}

    def model(self, local: Local, received: Bundles) -> Weights:
        best_model: Weights = received[self._find_best_cluster(local, received)[1]]
        return best_model

    def aggregate(self, server: Server, uploads: Sequence[Upload]) -> None:
        state = server.state
        state.setdefault("cluster1", server.model)
        for upload in uploads:
            cluster_names = [
                cluster_name for cluster_name in self._list_cluster_names(state) if cluster_name in upload.sent
            ]
            if len(cluster_names) != 1 or not isinstance(upload["loss"], float):
                upload.reject("an upload must hold one cluster's model and a loss")
            upload.subnode.state["cluster"] = cluster_names[0]
        for cluster_name in self._list_cluster_names(state):
            if cluster_uploads := [upload for upload in uploads if cluster_name in upload]:
                server.step(server.mean(cluster_uploads, cluster_name), cluster_name)
        cluster_sizes = Counter(subnode.state["cluster"] for subnode in server.subnodes.values() if subnode.present)
        state["model"] = state[max(sorted(cluster_sizes), key=cluster_sizes.__getitem__)]

        empty_clusters = [
            cluster_name for cluster_name in self._list_cluster_names() if cluster_name not in cluster_sizes
        ]
        movable_uploads = [upload for upload in uploads if cluster_sizes[upload.subnode.state["cluster"]] > 1]
        if empty_clusters and movable_uploads:
            seed_upload = max(movable_uploads, key=lambda upload: upload["loss"])
            state[empty_clusters[0]] = state["model"] | seed_upload[seed_upload.subnode.state["cluster"]]
            state.pop(f"{empty_clusters[0]}/velocity", None)
            seed_upload.subnode.state["cluster"] = empty_clusters[0]

    def _list_cluster_names(self, bundles: Bundles | None = None) -> list[str]:
        cluster_names = (f"cluster{cluster_number}" for cluster_number in range(1, self.clusters + 1))
        return [cluster_name for cluster_name in cluster_names if bundles is None or cluster_name in bundles]

    def _find_best_cluster(self, local: Local, received: Bundles) -> tuple[float, str]:
        cluster_names = self._list_cluster_names(received)
        return min((local.training_loss(received[cluster_name]), cluster_name) for cluster_name in cluster_names)
