"""Centralized baseline for `simulate`: one subnode trains on all rows, for the total step count of all subnodes."""

from collections.abc import Sequence
from typing import ClassVar

import cellfed
from cellfed import Bundles, Local, Server, Subnode, Upload


@cellfed.method
class Pooled(cellfed.Method):
    """Trains one model on the pooled training rows of all subnodes."""

    pools_rows = True
    scheduled = False
    tuned: ClassVar = {"federation.server_momentum": (0.0, 0.7)}

    def check(self, scenario: cellfed.Scenario) -> None:
        """Reject the settings under which a round can end without the learner's upload."""
        federation, radio = scenario.federation, scenario.radio
        has_lossy_cells = radio and radio.packet_errors and federation.central_nodes > 1
        for is_violated, requirement in (
            (federation.quorum > 1, "federation.quorum must be 1"),
            (federation.timing == "buffered", 'federation.timing cannot be "buffered"'),
            (radio and radio.battery_j, "radio.battery_j must be unset"),
            (has_lossy_cells, "radio.packet_errors needs federation.central_nodes = 1"),
        ):
            if is_violated:
                raise cellfed.CellfedError(f"`pooled` has one learner, so {requirement}")

    def send(self, server: Server, subnode: Subnode) -> Bundles:
        has_all_rows = 2 * subnode.samples > server.census.samples
        return {"model": server.model} | ({"members": server.census.members} if has_all_rows else {})

    def train(self, local: Local, received: Bundles) -> Bundles:
        if "members" not in received:
            return {}
        steps = local.steps * (1 if local.settings.training.epochs else received["members"])
        return {"model": local.fit(received["model"], steps=steps)}

    def aggregate(self, server: Server, uploads: Sequence[Upload]) -> None:
        model_uploads = [upload for upload in uploads if "model" in upload]
        if not model_uploads:
            uploads[0].reject("no model came from the subnode that holds all rows")
        server.step(server.mean(model_uploads))
