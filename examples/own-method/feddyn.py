"""FedDyn (Acar et al., ICLR 2021): a linear term in each subnode's loss moves its minimum to the global one."""

from pydantic import Field

import cellfed


@cellfed.method
class FedDyn(cellfed.Method):
    alpha: float = Field(0.01, gt=0)

    def train(self, local, received):
        start = received["model"]
        correction = local.state.get("correction", start.zeros())
        # The paper's penalty is alpha / 2 * |w - start|^2, and fit does not halve mu.
        trained = local.fit(start, anchor=start, mu=self.alpha / 2, correction=correction)
        local.state["correction"] = correction + self.alpha * (trained - start)
        return {"model": trained}

    def aggregate(self, server, uploads):
        # The paper weights all subnodes equally, regardless of their row counts.
        mean = server.mean(uploads, "model", [1] * len(uploads))
        # The drift is a mean over all members; unselected members contribute zero.
        participation = len(uploads) / max(server.census.members, len(uploads))
        drift = server.state.get("drift", mean.zeros()) + participation * (mean - server.model)
        server.state["drift"] = drift
        # Adding drift to BatchNorm's variance could make it negative.
        server.step((mean + drift).with_buffers(mean))
