"""Each subnode receives a mixture of its model and those of similar subnodes. docs/protocol.md has the formulas."""

from collections.abc import Sequence
from typing import ClassVar

import cellfed
from cellfed import Bundles, Local, Server, Subnode, Upload
from cellfed.methods import global_by_steps, global_from_personalized, trust
from cellfed.methods.mixing import (
    assemble_local_model,
    clip_neighbour_offset,
    compute_mixing_endpoints,
    mix_offsets,
    record_offset,
)

# How the global model is trained while subnodes are individualized, by `personalization.global_takes`.
SCHEMES = {"steps": global_by_steps, "updates": global_from_personalized, "models": global_from_personalized}


@cellfed.method
class Individualized(cellfed.Method):
    """Personalizes by mixing each subnode's offset from the global model with its neighbours' offsets."""

    model_type = "individualized"
    server_momentum = 0.7
    reads: ClassVar[Sequence[str]] = ("personalization",)

    def why_global_is_untrained(self, scenario: cellfed.Scenario, individualized: bool) -> str:
        settings = scenario.personalization
        if individualized and (settings.global_takes != "steps" or not settings.individualized_weight):
            return "its individualized subnodes did not train it"
        return super().why_global_is_untrained(scenario, individualized)

    def send(self, server: Server, subnode: Subnode) -> Bundles:
        if not subnode.individualized:
            return {"model": server.model}
        scheme = SCHEMES[server.settings.personalization.global_takes]
        personalized, neighbour_offset, neighbour_weights = compute_mixing_endpoints(server, subnode, scheme.comparison)
        own_share = subnode.own_share if neighbour_weights else 1.0
        neighbour_shares = {
            neighbour_id: (1 - own_share) * weight for neighbour_id, weight in neighbour_weights.items()
        }
        server.note_mixture(subnode, neighbour_shares | {subnode.id: own_share})
        global_layers = scheme.shared_with_individualized(server.model)
        mixed_layers = mix_offsets(server.model, personalized, neighbour_offset, subnode.own_share)
        bundles: Bundles = {"model": global_layers, "own": mixed_layers}
        if trust.is_mixing_robust(server) and (
            tested_id := trust.choose_tested_neighbour(server, subnode, neighbour_weights)
        ):
            tested_offset = clip_neighbour_offset(server, subnode, tested_id)
            bundles["neighbour"] = (server.model + subnode.state.get("anchor", 0) + tested_offset).with_buffers(
                personalized
            )
            bundles["neighbour_key"] = trust.compute_neighbour_key(tested_id)
        return bundles

    def train(self, local: Local, received: Bundles) -> Bundles:
        if not (local.individualized and "own" in received):
            return super().train(local, received)
        upload: Bundles = SCHEMES[local.settings.personalization.global_takes].train(local, received)
        return upload | trust.measure_trust(local, received)

    def aggregate(self, server: Server, uploads: Sequence[Upload]) -> None:
        trust_tables = [trust.merge_trust(server, upload) for upload in uploads]
        SCHEMES[server.settings.personalization.global_takes].aggregate(server, uploads)
        for upload, trust_table in zip(uploads, trust_tables, strict=True):
            if trust_table:
                upload.subnode.state["trust"] = trust_table

    def catch_up(self, server: Server, upload: Upload) -> None:
        local_model = assemble_local_model(server, upload, "model")
        record_offset(server, upload.subnode, local_model, server.model, None, server.model)
