"""FedProto: subnodes exchange only class prototypes, so each may have another architecture.

A row's embedding e is the input of the module's last Linear layer, average-pooled to `dimensions` values.

    subnode   minimizes loss + mu mean((e - C_y)^2), and uploads the mean e of each of its classes
    server    C_y <- the mean of the uploads of class y, weighted by their row counts

A subnode predicts the class of the nearest prototype among its classes. That rule is linear in e, so it replaces the
last layer in the model that is measured and saved, if that layer has a bias and an output for each class.

Tan et al., "FedProto: Federated Prototype Learning across Heterogeneous Clients", AAAI 2022.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field, PositiveInt

import cellfed
from cellfed import Bundles, Local, Server, Subnode, Upload, Weights

if TYPE_CHECKING:
    from torch import Tensor

# The score of a class that the subnode has no rows of.
ABSENT_CLASS_SCORE = -1e4


@cellfed.method
class FedProto(cellfed.Method):
    """Regularizes each subnode's embeddings towards the federation's class prototypes."""

    tuned: ClassVar = {"mu": (0.1, 1.0, 10.0)}

    mu: float = Field(default=1.0, ge=0)
    """The weight of the prototype loss, which the paper calls lambda."""
    dimensions: PositiveInt = 64
    """The length of a prototype."""
    nearest_prototype: bool = True
    """False predicts with the trained last layer."""

    def check(self, scenario: cellfed.Scenario) -> None:
        if not cellfed.task[scenario.data.task].labels:
            raise cellfed.CellfedError(f"`fedproto` needs class labels, and the task {scenario.data.task!r} has none")

    def kept_layers(self, scenario: cellfed.Scenario) -> Sequence[str]:
        return ["*"]

    def send(self, server: Server, subnode: Subnode) -> Bundles:
        return {"prototypes": server.state["prototypes"]} if "prototypes" in server.state else {}

    def train(self, local: Local, received: Bundles) -> Bundles:
        import torch  # The other nodes import this file without torch.

        module, prototypes = local.module(received["model"]), received.get("prototypes", {})
        optimizer, max_norm = local.create_optimizer(module), local.settings.training.clip_norm
        last_call: dict[str, Any] = {}  # the name and the input of the Linear layer that ran last
        for name, layer in module.named_modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_pre_hook(lambda _, args, name=name: last_call.update(name=name, input=args[0]))

        def embed_rows(features: "Tensor", targets: "Tensor") -> tuple["Tensor", "Tensor"]:
            outputs = module(features)
            if not last_call or last_call["input"].dim() != 2 or targets.dim() != 1:
                raise cellfed.CellfedError("`fedproto` needs one label per row, and a last layer that is Linear")
            return outputs, torch.nn.functional.adaptive_avg_pool1d(last_call["input"], self.dimensions)

        for features, targets in local.batches():
            outputs, embeddings = embed_rows(features, targets)
            loss = local.loss(outputs, targets)
            if rows := [row for row, label in enumerate(targets.tolist()) if str(label) in prototypes]:
                goals = np.stack([prototypes[str(label)] for label in targets[rows].tolist()])
                distance = (embeddings[rows] - torch.from_numpy(goals).to(embeddings)).square().mean()
                local.log_metric("prototype_loss", distance)
                loss = loss + self.mu * distance
            module.zero_grad()
            loss.backward()
            if max_norm:
                torch.nn.utils.clip_grad_norm_(module.parameters(), max_norm)
            optimizer.step()
        module.eval()
        with torch.no_grad():
            batches = [(embed_rows(*batch)[1], batch[1]) for batch in local.rows(batch_size=256)]
        module.train()
        values, labels = (torch.cat(tensors).cpu() for tensors in zip(*batches, strict=True))
        local.weights_of(module)  # stores the layers in local.kept
        classes = labels.unique().tolist()
        means = {str(label): values[labels == label].float().mean(dim=0).numpy() for label in classes}
        pooling = torch.nn.functional.adaptive_avg_pool1d(torch.eye(last_call["input"].shape[1]), self.dimensions)
        local.state |= {"head": last_call["name"], "pooling": pooling.numpy(), "prototypes": means}
        return {"prototypes": means, "counts": {str(label): int((labels == label).sum()) for label in classes}}

    def aggregate(self, server: Server, uploads: Sequence[Upload]) -> None:
        for upload in uploads:
            means, counts = upload["prototypes"], upload["counts"]
            if not (isinstance(means, dict) and isinstance(counts, dict) and means.keys() == counts.keys()):
                upload.reject("prototypes without their row counts")
            if any(
                np.shape(means[label]) != (self.dimensions,) or np.ndim(count) or count < 1
                for label, count in counts.items()
            ):
                upload.reject("a prototype with another length, or without rows")
        prototypes = dict(server.state.get("prototypes", {}))
        for label in sorted({label for upload in uploads for label in upload["counts"]}):
            holders = [upload for upload in uploads if label in upload["counts"]]
            values, counts = ([upload[name][label] for upload in holders] for name in ("prototypes", "counts"))
            prototypes[label] = server.mean(holders, values, counts)
        server.state["prototypes"] = prototypes

    def model(self, local: Local, received: Bundles) -> Weights:
        prefix, prototypes = f"{local.state.get('head')}.".lstrip("."), local.state.get("prototypes", {})
        weight, bias = local.kept.get(f"{prefix}weight"), local.kept.get(f"{prefix}bias")
        if not (self.nearest_prototype and prototypes) or weight is None or bias is None:
            return local.kept
        if len(bias) <= max(1, *map(int, prototypes)):  # no score for each class, as with one logit for two classes
            return local.kept
        # -|P e - C|^2 = 2 C . P e - |C|^2 - |P e|^2, whose last term is the same for all classes.
        weight, bias = np.zeros_like(weight), np.full_like(bias, ABSENT_CLASS_SCORE)
        for label, local_prototype in prototypes.items():
            prototype = received.get("prototypes", {}).get(label, local_prototype)
            weight[int(label)], bias[int(label)] = 2 * local.state["pooling"] @ prototype, -prototype @ prototype
        return local.kept | {f"{prefix}weight": weight, f"{prefix}bias": bias}
