"""`adaptive` for a server that receives only the sum of the uploads. Personalized models never leave their subnodes.

Each subnode stores an offset D from the global model G, and tests select s in its personalized model G + s D. A global
subnode's offset is its last update. An individualized subnode spends half of its steps on G and half on D, and finally
fine-tunes its personalized model. Under `model.start_from`, the first offset is that of the subnode's previous model.

After a global round over several cells, each cell retains its cell model C. The personalized model is then G + s D + (1
- s) (C - G), so that s = 0 yields the cell model.
"""

from collections.abc import Sequence
from typing import ClassVar

import cellfed
from cellfed import Bundles, Local, Server, Subnode, Weights
from cellfed.methods.finetune import FineTune


class AdaptiveOnSubnode(FineTune, cellfed.TestedMethod):
    """The `summed_form` of `Adaptive`, which builds personalized models on the subnode."""

    reads: ClassVar[Sequence[str]] = (
        "personalization.first_type",
        "personalization.own_shares",
        "personalization.own_share",
    )

    def send(self, server: Server, subnode: Subnode) -> Bundles:
        personalized_bundles = (
            {"own_share": subnode.own_share} | self.send_trials(server, subnode) if subnode.individualized else {}
        )
        return {"model": server.model} | personalized_bundles

    def send_trials(self, server: Server, subnode: Subnode) -> Bundles:
        return {"cell": server.state["cell"]} if "cell" in server.state else {}

    def train(self, local: Local, received: Bundles) -> Bundles:
        # With local.steps == 1 both models take a step: zero steps would overwrite the personalized model.
        global_model, personalized_steps = received["model"], max(local.steps // 2, 1) if local.individualized else 0
        personalized = trained = local.fit(global_model, steps=max(local.steps - personalized_steps, 1))
        if personalized_steps:
            layers = global_model.individualized_layers if global_model.global_layers else None
            personalized_start = self.candidate(local, received, 1.0)
            personalized = local.fit(personalized_start, steps=personalized_steps, layers=layers, optimizer="own")
        local.state["offset"] = _compute_offset(personalized, global_model)
        return {"model": trained}

    def candidate(self, local: Local, received: Bundles, own_share: float) -> Weights:
        global_model: Weights = received["model"]
        offset = local.state.get("offset")
        if offset is None and local.earlier:
            offset = _compute_offset(local.earlier, global_model)
        if "cell" in received and own_share < 1:
            global_model = Weights.sum([global_model, received["cell"]], [own_share, 1 - own_share])
        return global_model | (global_model + own_share * offset).with_buffers(offset) if offset else global_model

    def model(self, local: Local, received: Bundles) -> Weights:
        if local.individualized:
            return self.candidate(local, received, received.get("own_share", 1.0))
        return super().model(local, received)

    def finish(self, local: Local, received: Bundles) -> Weights:
        model = self.model(local, received)
        return super().finish(local, {"model": model}) if local.individualized else model


def _compute_offset(personalized: Weights, global_model: Weights) -> Weights:
    return (personalized - global_model).individualized_layers.with_buffers(personalized)
