"""Tests assign each subnode the global model or a personalized mixture. docs/protocol.md has the formulas."""

import cellfed
from cellfed import Bundles, Local, Server, Subnode, Weights
from cellfed.methods.adaptive_on_subnode import AdaptiveOnSubnode
from cellfed.methods.individualized import SCHEMES, Individualized
from cellfed.methods.mixing import compute_mixing_endpoints, mix_offsets


@cellfed.method
class Adaptive(Individualized, cellfed.TestedMethod):
    """`Individualized`, with each subnode's type and `own_share` selected by tests."""

    summed_form = AdaptiveOnSubnode

    def send_trials(self, server: Server, subnode: Subnode) -> Bundles:
        """Return the personalized and neighbour offsets, from which `subnode` builds candidates for any `own_share`."""
        scheme = SCHEMES[server.settings.personalization.global_takes]
        personalized, neighbour_offset, neighbour_weights = compute_mixing_endpoints(server, subnode, scheme.comparison)
        server.note_neighbours(subnode, neighbour_weights)
        return {"trial_own": personalized, "trial_neighbours": neighbour_offset}

    def candidate(self, local: Local, received: Bundles, own_share: float) -> Weights:
        model: Weights = received["model"]
        return model | mix_offsets(model, received["trial_own"], received["trial_neighbours"], own_share)
