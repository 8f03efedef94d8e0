"""The lower tier of hierarchical aggregation: a cell averages its uploads, and only the mean crosses the backhaul.

The method's `aggregate` runs in the upper tier, on the weighted mean of the cells' models. See Liu et al.,
"Client-Edge-Cloud Hierarchical Federated Learning", ICC 2020.
"""

import logging
import statistics
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ai_mgmt_node.federation.checkpoint import build_snapshot, restore_snapshot
from ai_mgmt_node.federation.method_runner import Federation
from ai_mgmt_node.federation.server import Upload
from ai_mgmt_node.models.delivery import Deliveries
from ai_mgmt_node.models.variants import decode_initial_vectors
from ai_mgmt_node.service.direct_link import DirectLink
from ai_mgmt_node.service.node import ManagementNode
from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.config import Scenario
from cellfed_core.coordination.backhaul import Command, decode_model
from cellfed_core.coordination.tiers import is_global_round
from cellfed_core.coordination.variants.registry import Variant
from cellfed_core.methods.bundles import MODEL
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol import pb
from cellfed_core.storage.snapshots import SnapshotStore
from cellfed_core.transport.link import Link

log = logging.getLogger("cellfed")

CELL_MODEL_KEY = "cell"
"""State key of the cell's previous model, retained for one round after a global round."""
SAMPLE_COUNT_KEY = "samples"
"""State key of the total training row count of all uploads since the last global round."""


class CellTier(Federation):
    """The `CellModel` of run `run_id`: it averages one cell's uploads, with checkpoints in `directory`."""

    def __init__(self, run_id: str, scenario: Scenario, directory: Path) -> None:
        super().__init__(scenario)
        node, self._snapshots = ManagementNode(lambda _: directory), SnapshotStore(directory)
        node.attach_federation(run_id, scenario, self)
        self.link: Link = DirectLink(node)
        self._pending_mean: tuple[Weights, int] | None = None
        """Mean and sample count of this round's uploads; applied only once all cells commit the round."""

    def load_state(self, variant: Variant, finished_rounds: int, is_resumed: bool) -> bool:
        if finished_rounds and is_resumed and (snapshot := self._snapshots.load_snapshot(finished_rounds)):
            restore_snapshot(self, snapshot)
            return True
        if is_resumed and not is_global_round(self._scenario, finished_rounds):
            log.warning("the cell's model of round %d is missing; resuming from the global model", finished_rounds)
        self.add_variant(variant.id, variant.model, decode_initial_vectors(variant.model, variant.load_weights()))
        self.server.round = finished_rounds + 1
        return False

    def average_uploads(self) -> pb.AggregationResult:
        """Average the received uploads; return the accepted update norms and the rejection reasons."""
        (received, rejected), self._pending_mean = self._drain_and_screen_uploads(), None

        def store_mean(uploads: list[Upload]) -> None:
            sample_count = sum(upload.samples for upload in uploads)
            self._pending_mean = (self.server.model | self.server.mean(uploads), sample_count)

        accepted = self._run_aggregation_hook(store_mean, received, rejected, quorum=1)
        self.server.subnodes.clear()
        update_norms = {subnode_id: upload.update_norm for subnode_id, upload in accepted.items()}
        self.median_update_norm = (
            statistics.median_low(update_norms.values()) if update_norms else self.median_update_norm
        )
        return pb.AggregationResult(update_norms=update_norms, rejected=rejected)

    def export_aggregate(self) -> Aggregate:
        """Return the cell's model as it will be if this round commits, weighted by its rows since the global round."""
        model, sample_count = self._get_model_and_sample_count()
        vector = np.concatenate([np.empty(0, np.float32), *(vector for _, vector in sorted(model.vectors.items()))])
        return Aggregate(
            mean=vector if sample_count else None, header=pb.SummedUpdate(samples=sample_count, whole_model=True)
        )

    def _get_model_and_sample_count(self) -> tuple[Weights, int]:
        model, sample_count = self._pending_mean or (self.server.model, 0)
        return model, sample_count + self.server.state.get(SAMPLE_COUNT_KEY, 0)

    def end_round(self, in_flight_versions: Mapping[str, int]) -> None:
        """Commit the pending mean as the cell's model and advance the round number."""
        self.server.state = dict(zip((MODEL, SAMPLE_COUNT_KEY), self._get_model_and_sample_count(), strict=True))
        self._pending_mean = None
        self.server.round += 1
        self.server.cache.clear()
        self.training_bases.retain_in_flight(in_flight_versions, self.deliveries)
        self.deliveries.end_round()

    def apply_global_model(self, command: Command) -> bool:
        """Replace the cell's model with the global model in `command`. Return False if there is none."""
        layout, state = self.variants.common, self.server.state
        for message in command.get_messages(pb.GlobalModel)[-1:]:
            model = Weights(layout, decode_model(layout, message.body.parts, message.payload))
            has_cell_model = state.get(SAMPLE_COUNT_KEY) and self._scenario.federation.cell_rounds > 1
            self.server.state = {MODEL: model} | ({CELL_MODEL_KEY: state[MODEL]} if has_cell_model else {})
            self.server.cache.clear()
            if command.body.step == pb.CELL_STEP_CLOSE:  # The model has changed without a version increment.
                self.deliveries = Deliveries(self._scenario, self.variants)
        return self.server.state is not state

    def evict_subnode(self, subnode: str) -> None:
        self.deliveries.evict_subnodes({subnode})

    def save_checkpoint(self, durable: bool) -> None:
        if self.version:
            self._snapshots.save_snapshot(self.version, build_snapshot(self), durable)
