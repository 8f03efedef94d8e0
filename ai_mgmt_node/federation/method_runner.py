"""Runs one method on the management node: accepts uploads, aggregates them and plans the deliveries."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import cast

import numpy as np

from ai_mgmt_node.aggregation.attacked_uploads import apply_attack
from ai_mgmt_node.aggregation.majority_vote import shift_to_majority_vote
from ai_mgmt_node.aggregation.outliers import DecodedUpload, find_outlier_updates
from ai_mgmt_node.aggregation.staleness import TrainingBases, rebase_stale_upload
from ai_mgmt_node.aggregation.summed_updates import SUM_SUBNODE_ID, decode_summed_update
from ai_mgmt_node.aggregation.upload_decoding import decode_upload, invert_transforms
from ai_mgmt_node.federation.best_models import copy_method_state, restore_method_state
from ai_mgmt_node.federation.server import Server, Subnode, Upload, UploadRejectedError
from ai_mgmt_node.models.delivery import GLOBAL, INDIVIDUALIZED, TRIAL, DeliveredModel, Deliveries, Route
from ai_mgmt_node.models.variants import Variants
from cellfed_core.aggregation.compressors import compressors
from cellfed_core.aggregation.transforms import create_transforms
from cellfed_core.config import Scenario
from cellfed_core.errors import CellfedError
from cellfed_core.methods.bundles import MODEL, Bundles, validate_bundles
from cellfed_core.methods.logged_metrics import MetricLog
from cellfed_core.methods.method import TestedMethod
from cellfed_core.methods.registry import build_method
from cellfed_core.methods.state import State, deserialize_state, map_weights, serialize_state
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import VersionedVector
from cellfed_core.protocol.framing import ProtocolError
from cellfed_core.protocol.layout import Part, Vector, Vectors

# The management node requests a test of a subnode whose update norm exceeds this multiple of the median.
TEST_REQUEST_NORM_RATIO = 1.5


class Federation:
    """The management node's state for one run: the method's server, the model variants and the pending uploads."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._method = scenario, build_method(scenario)
        self.variants = Variants(compress=scenario.model.alignment == "compress")
        self.server = Server(scenario, self._method.server_momentum, self.variants)
        self.deliveries = Deliveries(scenario, self.variants)
        self.training_bases = TrainingBases()
        self.median_update_norm: float | None = None
        self.movements: list[float] = []
        self.best_state: State = {}
        """The method's state in the best round on the validation rows; empty if none is retained."""
        self._received: dict[str, DecodedUpload] = {}
        self._rejected: dict[str, str] = {}
        self._inverses = [transform.invert for transform in reversed(create_transforms(scenario))]

    @property
    def version(self) -> int:
        return self.server.round - 1

    def add_variant(self, variant: str, model: pb.InitialModel, initial_vectors: Vectors) -> None:
        """Register `model` as `variant` and resize all state to the new common layout.

        Coordinates of the global model that no previous variant covered are initialized from `initial_vectors`.
        """
        if variant in self.variants.models:
            return
        server, resizers = self.server, self.variants.add_variant(variant, model)
        if MODEL not in server.state:
            server.state[MODEL] = Weights(self.variants.common, initial_vectors)
            self.deliveries.initial_vectors = initial_vectors
            return
        common, alignments = self.variants.common, self.variants.alignments
        existing_masks = {
            part: resizers[part](np.ones_like(vector)) != 0 for part, vector in server.model.vectors.items()
        }
        initial_weights = Weights(
            common,
            {part: alignments[part].to_common_layout(variant, vector) for part, vector in initial_vectors.items()},
        )

        def resize_weights(weights: Weights, fill_weights: Weights) -> Weights:
            resized_vectors = {part: resizers[part](vector) for part, vector in weights.vectors.items()}
            return Weights(
                common,
                {
                    part: np.where(existing_masks[part], vector, fill_weights.vectors[part])
                    for part, vector in resized_vectors.items()
                },
            )

        # In other state, new coordinates start at zero, except in buffers, where a zero variance is invalid.
        resized_model = resize_weights(server.model, initial_weights)
        resize_state_weights = partial(
            resize_weights, fill_weights=initial_weights.zeros().with_buffers(initial_weights)
        )
        server.state = map_weights(server.state, resize_state_weights) | {MODEL: resized_model}
        self.best_state = {}
        for record in server.subnodes.values():
            record.state = map_weights(record.state, resize_state_weights)
        for subnode_id, upload in self._received.items():
            self._received[subnode_id] = replace(
                upload,
                bundles=map_weights(upload.bundles, resize_state_weights),
                base_weights=map_weights(upload.base_weights, resize_state_weights),
            )
        for delivery_store in (self.deliveries, self.training_bases):
            delivery_store.resize_sources(
                lambda part, vector: resize_state_weights(Weights(common, {part: vector})).vectors[part]
            )
        server.cache.clear()

    def plan_deliveries(self, request: pb.ModelRequest) -> tuple[pb.DeliveryPlan, list[Route]]:
        """Call the method's `send` for each recipient in `request`; return the delivery plan and its routes."""
        server, plan = self.server, pb.DeliveryPlan(version=self.version)
        server.census, server.mixtures, server.neighbours = request.census, {}, {}
        server.personalized_recipients = [
            recipient.subnode for recipient in request.recipients if recipient.as_individualized or recipient.trials
        ]
        model_size = _count_bundle_bytes({MODEL: server.model}) or 1

        def iter_recipient_bundles() -> Iterator[tuple[pb.Recipient, dict[str, Bundles]]]:
            for recipient in request.recipients:
                bundles_by_type = self._build_recipient_bundles(recipient)
                plan.relative_sizes.append(
                    _count_bundle_bytes(bundles_by_type.get(INDIVIDUALIZED) or bundles_by_type.get(GLOBAL, {}))
                    / model_size
                )
                yield recipient, bundles_by_type

        state, server.state = server.state, cast(State, MappingProxyType(server.state))  # read-only during `send`
        try:
            routes = self.deliveries.build_routes(self.version, state, iter_recipient_bundles())
        finally:
            server.state, server.personalized_recipients = state, ()
        for route in routes:
            plan.routes.add(recipients=route.recipients, multicast=route.is_multicast)
        for field, recorded_weights in ((plan.mixtures, server.mixtures), (plan.neighbours, server.neighbours)):
            for owner_id, mixture_weights in recorded_weights.items():
                rounded = {subnode_id: round(float(weight), 4) for subnode_id, weight in mixture_weights.items()}
                field.add(
                    owner=owner_id, weights={subnode_id: weight for subnode_id, weight in rounded.items() if weight}
                )
        return plan, routes

    def get_global_model(self, variant: str) -> Vectors:
        """Return the global model in the layout of `variant`."""
        if variant not in self.variants.models:
            raise ProtocolError("a request for an unknown variant")
        alignments = self.variants.alignments
        return {
            part: alignments[part].to_variant_layout(variant, vector)
            for part, vector in self.server.model.vectors.items()
        }

    def accept_upload(self, relay: pb.LocalModelRelay, payload: memoryview) -> None:
        """Decode the upload in `relay` and `payload` and queue it for aggregation, or record its rejection reason."""
        try:
            if relay.subnode in self._received:
                raise ProtocolError("a second upload in one round")
            delivery_store = self.training_bases if relay.staleness else self.deliveries
            get_delivered_model = partial(
                delivery_store.get_delivered_model, relay.subnode, version=self.version - relay.staleness
            )
            received = invert_transforms(self._decode_upload(relay, payload, get_delivered_model), self._inverses)
            if relay.staleness:
                current_bundles = validate_bundles(
                    self._method.send(self.server, self._build_subnode_record(relay)), self.server.model, "`send`"
                )
                received = rebase_stale_upload(received, current_bundles, relay.staleness)
            self._received[relay.subnode] = received
        except ProtocolError as error:
            self._rejected[relay.subnode] = str(error)

    def accept_summed_update(self, summed: pb.SummedUpdate, payload: memoryview) -> None:
        """Queue the sum in `summed` and `payload` as this round's only upload."""
        self._received = {
            SUM_SUBNODE_ID: decode_summed_update(summed, payload, self.server.model, next(iter(self.variants.models)))
        }

    def catch_up(self, relay: pb.LocalModelRelay, payload: memoryview) -> pb.AggregationResult:
        """Apply the catch-up upload in `relay` and `payload` against the current global model whatever its base."""

        def get_delivered_model(name: str, part: Part) -> DeliveredModel | None:
            source = self.server.model.vectors[part]
            variant_vector = self.variants.alignments[part].to_variant_layout(relay.variant, source)
            return DeliveredModel(VersionedVector(self.version, variant_vector), source) if name == MODEL else None

        try:
            received = {relay.subnode: self._decode_upload(relay, payload, get_delivered_model)}
        except ProtocolError as error:
            return pb.AggregationResult(rejected={relay.subnode: str(error)})
        rejected = self._screen_uploads(received, self.server.model.norm())
        accepted = self._run_aggregation_hook(
            lambda uploads: self._method.catch_up(self.server, uploads[0]), received, rejected, 1
        )
        return pb.AggregationResult(aggregated=bool(accepted), rejected=rejected)

    def aggregate(self, request: pb.AggregationRequest) -> pb.AggregationResult:
        """Aggregate the queued uploads for `request`. The round advances if any is accepted or the round is lost."""
        server, stopping = self.server, self._scenario.stopping
        received, rejected = self._drain_and_screen_uploads()
        server.census, server.movement, absent_ids = request.census, 0.0, set(request.absent)
        for record in server.subnodes.values():
            record.present = record.id not in absent_ids
        # A buffered sum exists only under privacy.epsilon, where its sample count is its number of terms.
        summed = received.get(SUM_SUBNODE_ID)
        upload_count = summed.relay.upload.sample_count if summed else len(received)
        server.buffers_under_way = 1 + len(request.training) / max(upload_count, 1)
        # The coordinator sends a sum only if it includes a quorum of uploads.
        quorum = 1 if SUM_SUBNODE_ID in received else self._scenario.federation.quorum
        is_best = request.best_models == pb.BEST_MODELS_ACTION_RETAIN
        best_state = copy_method_state(server) if is_best else self.best_state
        if accepted := self._run_aggregation_hook(self._aggregate_uploads, received, rejected, quorum):
            self.best_state = best_state
            if best_state and request.best_models == pb.BEST_MODELS_ACTION_RESTORE:
                restore_method_state(server, best_state)
        result = pb.AggregationResult(aggregated=bool(accepted), rejected=rejected)
        metric_log, server.metric_log = server.metric_log, None
        if accepted and metric_log:
            result.logged_metrics.update(metric_log.compute_means())
        result.round_lost = request.uploads_lost and not accepted
        if not (accepted or result.round_lost):
            return result
        server.round += 1
        result.update_norms.update({subnode_id: upload.update_norm for subnode_id, upload in accepted.items()})
        self.training_bases.retain_in_flight(request.training, self.deliveries)
        self.deliveries.end_round()
        self.deliveries.evict_subnodes(retired_ids := set(request.retired) - accepted.keys())
        for subnode_id in retired_ids:
            server.subnodes.pop(subnode_id, None)
        if result.round_lost:
            return result
        self.median_update_norm = median_norm = statistics.median_low(
            upload.update_norm for upload in accepted.values()
        )
        if self._scenario.tests.on_management_request:
            result.test_requests[:] = [
                subnode_id
                for subnode_id, upload in accepted.items()
                if upload.update_norm > TEST_REQUEST_NORM_RATIO * median_norm
            ]
        window = stopping.versions - 1
        self.movements = [*self.movements, server.movement][-window:]
        if stopping.movement and server.model and len(self.movements) == window:
            result.movement = max(self.movements)
        return result

    def _aggregate_uploads(self, uploads: list[Upload]) -> object:
        scenario, self.server.metric_log = self._scenario, MetricLog()
        votes = (name := scenario.uplink.compression) != "none" and compressors[name].majority_vote
        if votes and scenario.federation.aggregator == "mean" and not scenario.sum_only_setting:
            uploads = shift_to_majority_vote(uploads)
        return self._method.aggregate(self.server, uploads)  # type: ignore[func-returns-value]

    def _drain_and_screen_uploads(self) -> tuple[dict[str, DecodedUpload], dict[str, str]]:
        """Return and clear the uploads received since the last call, with the rejection reasons by subnode id."""
        received, self._received = dict(sorted(self._received.items())), {}
        rejected, self._rejected = self._rejected, {}
        return received, rejected | self._screen_uploads(received, self.median_update_norm)

    def _screen_uploads(self, received: dict[str, DecodedUpload], reference_norm: float | None) -> dict[str, str]:
        """Apply `[attack]` to `received` in place, and return the rejection reasons by subnode id."""
        scenario = self._scenario
        rejected = apply_attack(scenario, self.server.round, received)
        # A private sum has no other uploads to be compared with, and rejecting it would not refund its privacy cost.
        # Its terms are clipped on the subnodes, and its noise norm is unrelated to the model norm.
        if received and scenario.federation.reject_outliers and not scenario.privacy.active_setting:
            rejected |= find_outlier_updates(received, self.server.model.norm(), reference_norm)
        return rejected

    def _build_recipient_bundles(self, recipient: pb.Recipient) -> dict[str, Bundles]:
        server, method = self.server, self._method
        if recipient.variant not in self.variants.models:
            raise ProtocolError("a request for an unknown variant")
        if not recipient.subnode:
            return {GLOBAL: {MODEL: server.model}}
        existing_record = server.subnodes.get(recipient.subnode)
        record_fields = recipient.subnode, recipient.variant, recipient.samples
        bundles_by_type = {}
        for model_type, is_requested in ((GLOBAL, recipient.as_global), (INDIVIDUALIZED, recipient.as_individualized)):
            if is_requested:
                record = Subnode(
                    *record_fields,
                    model_type == INDIVIDUALIZED,
                    recipient.own_share,
                    True,
                    existing_record.state if existing_record else {},
                )
                bundles_by_type[model_type] = validate_bundles(method.send(server, record), server.model, "`send`")
        if recipient.trials and isinstance(method, TestedMethod):
            record = Subnode(
                *record_fields, True, recipient.own_share, True, existing_record.state if existing_record else {}
            )
            bundles_by_type[TRIAL] = validate_bundles(method.send_trials(server, record), server.model, "`send_trials`")
        return bundles_by_type

    def _decode_upload(
        self,
        relay: pb.LocalModelRelay,
        payload: memoryview,
        get_delivered_model: Callable[[str, Part], DeliveredModel | None],
    ) -> DecodedUpload:
        if relay.variant not in self.variants.models:
            raise ProtocolError("an upload of an unknown variant")
        if not 0 < relay.upload.sample_count <= self._scenario.limits.rows:
            raise ProtocolError(f"a sample count of {relay.upload.sample_count}")
        return decode_upload(relay, payload, self.variants, get_delivered_model, self.version - relay.staleness)

    def _run_aggregation_hook(
        self,
        hook: Callable[[list[Upload]], object],
        received: dict[str, DecodedUpload],
        rejected: dict[str, str],
        quorum: int,
    ) -> dict[str, DecodedUpload]:
        """Run `hook` and return the accepted uploads. If it rejects one, roll the state back and retry without it."""
        server = self.server
        while (
            len(
                accepted := {
                    subnode_id: upload for subnode_id, upload in received.items() if subnode_id not in rejected
                }
            )
            >= quorum
        ):
            records, arrays = dict(server.subnodes), dict[str, Vector]()
            saved_state = serialize_state(
                [
                    server.state,
                    {subnode_id: records[subnode_id].state for subnode_id in accepted if subnode_id in records},
                ],
                arrays,
            )
            try:
                if hook([self._register_upload(upload) for upload in accepted.values()]) is not None:
                    raise CellfedError("what `aggregate` returns is not used; call server.step(weights) with it")
            except UploadRejectedError as rejection:
                if rejection.subnode not in accepted:
                    raise CellfedError(f"the records of {rejection.subnode!r} do not fit: {rejection.reason}") from None
                rejected[rejection.subnode] = rejection.reason
                server.subnodes = records
                server.state, states = deserialize_state(saved_state, arrays, self.variants.common)
                for subnode_id, state in states.items():
                    records[subnode_id].state = state
            else:
                return accepted
            finally:
                server.cache.clear()
        return {}

    def _register_upload(self, received: DecodedUpload) -> Upload:
        relay = received.relay
        record = self.server.subnodes[relay.subnode] = self._build_subnode_record(relay)
        base_version = self.version - relay.staleness
        return Upload(record, record.samples, relay.upload.steps, base_version, received.bundles, received.base_weights)

    def _build_subnode_record(self, relay: pb.LocalModelRelay) -> Subnode:
        existing_record = self.server.subnodes.get(relay.subnode)
        is_individualized = relay.type == pb.MODEL_TYPE_INDIVIDUALIZED
        sample_count, state = relay.upload.sample_count, existing_record.state if existing_record else {}
        return Subnode(relay.subnode, relay.variant, sample_count, is_individualized, relay.own_share, True, state)


def _count_bundle_bytes(bundles: Bundles) -> int:
    """Return the uncompressed size of `bundles` in bytes."""
    byte_count = 0
    for bundle in bundles.values():
        arrays = bundle.vectors if isinstance(bundle, Weights) else bundle if isinstance(bundle, dict) else {"": bundle}
        byte_count += sum(array.nbytes for array in arrays.values())
    return byte_count
