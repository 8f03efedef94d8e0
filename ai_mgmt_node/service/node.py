"""Handles the central node's requests, over a link (relay topology) or by direct call (direct topology)."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from ai_mgmt_node.federation.checkpoint import build_snapshot, restore_snapshot
from ai_mgmt_node.federation.method_runner import Federation
from ai_mgmt_node.models.delivery import TRIAL
from ai_mgmt_node.models.variants import decode_initial_vectors
from cellfed_core.config import Scenario
from cellfed_core.errors import CellfedError, describe_error
from cellfed_core.methods.bundles import MODEL
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import encode
from cellfed_core.protocol.framing import FramedMessage, ProtocolError
from cellfed_core.protocol.layout import parse_layout
from cellfed_core.protocol.resources import plan_resources
from cellfed_core.protocol.version import describe_protocol_mismatch
from cellfed_core.storage.snapshots import SnapshotStore
from cellfed_core.transport.link import Link, LinkClosedError

log = logging.getLogger("cellfed")


class ManagementNode:
    """The management node's request handler for one run."""

    def __init__(self, get_state_directory: Callable[[str], Path]) -> None:
        """Create a node. `get_state_directory` maps a run id to its checkpoint directory."""
        self._get_state_directory = get_state_directory
        self._link: Link | None = None
        self._snapshots: SnapshotStore | None = None
        self._saves_every_round = False
        self.run_id = ""
        self.scenario: Scenario | None = None
        self.federation: Federation | None = None
        self.finished = asyncio.Event()
        self.upload_count = self.rejection_count = 0

    async def serve_link(self, link: Link) -> None:
        """Serve `link` until it closes. Only the link that last set up the run is active; older links are stale."""
        with suppress(LinkClosedError, ProtocolError):
            try:
                while True:
                    for response in self._handle_link_message(link, await link.receive_message()):
                        await link.send(response)
            finally:
                if self._link is link:
                    self._link = None

    def attach_federation(self, run_id: str, scenario: Scenario, federation: Federation) -> None:
        """Use `federation` for `run_id` and `scenario` without a ManagerSetup. The caller manages the checkpoints."""
        self.run_id, self.scenario, self.federation = run_id, scenario, federation

    def save_checkpoint(self, durable: bool) -> None:
        """Save a snapshot of the federation, and flush it to disk if `durable`."""
        if self.federation and self._snapshots:
            self._snapshots.save_snapshot(self.federation.version, build_snapshot(self.federation), durable)

    def _handle_link_message(self, link: Link, message: FramedMessage) -> Iterable[FramedMessage]:
        if isinstance(message.body, pb.ManagerSetup):
            if self._link not in (None, link) and self.run_id not in ("", message.body.run):
                refusal = pb.Refusal(reason="the management node serves another run; start one per run")
                return [FramedMessage.from_body(refusal)]
            self._link = link
        if isinstance(message.body, pb.CellHello):
            reason = "the management node was started without --scenario, which several central nodes need"
            return [FramedMessage.from_body(pb.CellCommand(step=pb.CELL_STEP_DISMISS, reason=reason))]
        if self._link not in (None, link):
            refusal = pb.Refusal(reason="another central node has taken over this run's management node")
            return [FramedMessage.from_body(refusal)]
        if self._link:
            return self.handle_message(message)
        return [FramedMessage.from_body(pb.Refusal(reason="the run has not been set up"))]

    def handle_message(self, message: FramedMessage) -> Iterator[FramedMessage]:
        """Yield the responses to `message`, or a Refusal if handling it raises."""
        try:
            yield from self._dispatch_message(message)
        except Exception as error:  # closing the link would replay the round and hit the same error indefinitely
            log.debug("the management node failed", exc_info=True)
            prefix = "" if isinstance(error, CellfedError) else "the management node failed with "
            yield FramedMessage.from_body(pb.Refusal(reason=prefix + describe_error(error)))

    def _dispatch_message(self, message: FramedMessage) -> Iterator[FramedMessage]:
        body = message.body
        if isinstance(body, pb.ManagerSetup):
            self._set_up_run(body)
        federation = self.federation
        if federation is None or self.scenario is None:
            raise ProtocolError("the run has not been set up")
        match body:
            case pb.LocalModelRelay(catch_up=True):
                yield FramedMessage.from_body(federation.catch_up(body, message.payload))
            case pb.LocalModelRelay():
                self.upload_count += 1
                federation.accept_upload(body, message.payload)
            case pb.SummedUpdate():
                federation.accept_summed_update(body, message.payload)
            case pb.AggregationRequest():
                result = federation.aggregate(body)
                self.rejection_count += len(result.rejected)
                if (result.aggregated or result.round_lost) and self._saves_every_round:
                    self.save_checkpoint(body.durable)
                yield FramedMessage.from_body(result)
            case pb.ModelRequest() if body.scored_variant:
                yield from self._send_global_model(federation, body.scored_variant)
            case pb.ModelRequest():
                yield from self._send_deliveries(federation, body)
            case pb.ManagerSetup():
                yield FramedMessage.from_body(pb.ManagerReady(variants=federation.variants.models))
            case pb.VariantRegistration():
                federation.add_variant(body.variant, body.model, decode_initial_vectors(body.model, message.payload))
                yield FramedMessage.from_body(pb.ManagerReady(variants=federation.variants.models))
            case pb.ResourceRequest():
                is_split_model = bool(self.scenario.model.individualized_layers)
                resources = plan_resources(self.run_id, body.subnode, body.cell, is_split_model)
                yield FramedMessage.from_body(pb.ResourcePlan(resources=resources))
            case pb.Completion():
                self.finished.set()
                yield FramedMessage.from_body(pb.Ready())
            case _:
                raise ProtocolError(f"the management node does not accept {type(body).__name__}")

    def _set_up_run(self, setup: pb.ManagerSetup) -> None:
        self.federation = None
        if mismatch := describe_protocol_mismatch(setup.protocol_version, "the central node", "the management node"):
            raise CellfedError(mismatch)
        try:
            self.scenario = scenario = Scenario.model_validate_json(setup.settings_json)
        except ValidationError:
            raise ProtocolError("the management node cannot read the settings; is it another version?") from None
        if not (setup.run.isalnum() and len(setup.run) <= 64):
            raise ProtocolError("a run id is up to 64 letters and digits")
        self.run_id = setup.run
        self._snapshots = SnapshotStore(self._get_state_directory(setup.run))
        self._saves_every_round = setup.checkpoints
        if self._link:
            self._link.limit_payload(scenario.limits.payload_bytes)
        if not setup.finished_rounds:
            # raises for a newer format, to avoid overwriting it
            self._snapshots.load_snapshot(max(self._snapshots.list_rounds(), default=0))
            self.federation = Federation(scenario)
        elif snapshot := self._snapshots.load_snapshot(setup.finished_rounds):
            restore_snapshot(federation := Federation(scenario), snapshot)
            self.federation = federation
        else:
            raise CellfedError(f"the management node has no complete checkpoint of round {setup.finished_rounds}")
        log.info("managing run %s from round %d", setup.run, setup.finished_rounds + 1)

    @staticmethod
    def _send_global_model(federation: Federation, variant: str) -> Iterator[FramedMessage]:
        model = federation.get_global_model(variant)
        layout = parse_layout(federation.variants.models[variant].parts)
        yield FramedMessage.from_body(pb.DeliveryPlan(version=federation.version, routes=[pb.Route() for _ in model]))
        for part, vector in model.items():
            header, data = encode(layout[part], pb.UploadForm(part=part), vector, federation.version)
            yield FramedMessage.from_body(pb.FederatedModelDelivery(type=pb.MODEL_TYPE_GLOBAL, header=header), data)

    @staticmethod
    def _send_deliveries(federation: Federation, request: pb.ModelRequest) -> Iterator[FramedMessage]:
        plan, routes = federation.plan_deliveries(request)
        yield FramedMessage.from_body(plan)
        for route in routes:
            model_type = pb.MODEL_TYPE_INDIVIDUALIZED if route.is_individualized else pb.MODEL_TYPE_GLOBAL
            header, data = route.encoded
            for_test = route.is_individualized and route.series.origin == TRIAL
            is_substitute = route.series.name == MODEL and route.series.origin != MODEL
            delivery = pb.FederatedModelDelivery(
                type=model_type, header=header, for_test=for_test, stand_in=is_substitute
            )
            yield FramedMessage.from_body(delivery, data, plan.version + 1)
