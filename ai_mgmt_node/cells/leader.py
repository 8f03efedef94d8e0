"""The management node of a multi-cell run. It coordinates the rounds and writes the run directory."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ai_mgmt_node.cells.cell_group import RemoteCellClient
from ai_mgmt_node.cells.cell_link import CellLink
from ai_mgmt_node.cells.location_registry import LocationRegistry
from ai_mgmt_node.cells.network import AggregateRadioEmulator, CellNetwork, StateChangeSignal
from ai_mgmt_node.cells.operator_orders import OperatorOrders
from ai_mgmt_node.cells.tiers import TieredMethodClient
from ai_mgmt_node.federation.checkpoint import build_snapshot, restore_snapshot
from ai_mgmt_node.federation.method_runner import Federation
from ai_mgmt_node.service.direct_link import DirectLink
from ai_mgmt_node.service.node import ManagementNode
from cellfed_core.aggregation.cell_sums import DelegatingSumDecoder
from cellfed_core.aggregation.sum_decoder import SumDecoder
from cellfed_core.coordination.backhaul import decode_model
from cellfed_core.coordination.checkpoint import Checkpoint, get_or_create_run_id
from cellfed_core.coordination.loop import RoundLoop
from cellfed_core.coordination.manager_client import ManagerClient
from cellfed_core.coordination.method_client import MethodClient
from cellfed_core.coordination.node import CoordinatingNode
from cellfed_core.coordination.replay import ReplayRequiredError
from cellfed_core.coordination.start_events import build_checkpoint_error, record_resumption, record_start
from cellfed_core.coordination.tiers import uses_cell_models
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.errors import CellfedError
from cellfed_core.methods.method import TestedMethod
from cellfed_core.methods.registry import build_method
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage, ProtocolError
from cellfed_core.protocol.model_specs import compute_variant_id
from cellfed_core.protocol.version import describe_protocol_mismatch
from cellfed_core.storage.run_directory import write_atomically
from cellfed_core.tracing.merging import MergedTrace
from cellfed_core.tracing.writer import MANAGER_NODE_NAME, TraceWriter
from cellfed_core.transport.link import JOIN_REQUEST_TIMEOUT_S, Link, LinkClosedError

log = logging.getLogger("cellfed")


@dataclass
class MultiCellCoordinator(CoordinatingNode):
    """Coordinates the rounds over all central nodes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.node = ManagementNode(lambda _: self.directory.checkpoint)
        self.cells: RemoteCellClient | None = None
        self._pending_links: dict[int, CellLink] = {}
        self._orders: list[pb.OperatorOrder] = []
        self._state_changed = StateChangeSignal()
        self._published_address = ""

    async def serve_link(self, link: Link) -> None:
        """Validate the CellHello on `link`, then serve that central node until its stream ends."""
        with suppress(LinkClosedError, TimeoutError, ProtocolError):
            async with asyncio.timeout(JOIN_REQUEST_TIMEOUT_S):
                hello = (await link.receive_message()).body
            if not isinstance(hello, pb.CellHello):
                reason = "the management node leads several central nodes, so start each with --cell"
                return await link.send(FramedMessage.from_body(pb.Refusal(reason=reason)))
            cell_link = CellLink(link, hello, self.scenario)
            if error_message := self._validate_hello(hello):
                return await cell_link.send_dismissal(error_message)
            previous_link = self._pending_links.get(cell_link.cell) or (
                self.cells and self.cells.network.links.get(cell_link.cell)
            )
            if previous_link:
                await previous_link.send_dismissal(f"another central node has taken over cell {cell_link.cell}")
            self._pending_links[cell_link.cell] = cell_link
            self._state_changed.notify_change()
            try:
                await cell_link.receive_messages(self._handle_request)
            finally:
                if self._pending_links.get(cell_link.cell) is cell_link:
                    del self._pending_links[cell_link.cell]
                self._state_changed.notify_change()

    def request_stop(self) -> None:
        super().request_stop()
        self._state_changed.notify_change()

    def _open_trace(self) -> TraceWriter:
        return MergedTrace(self.directory.trace)

    def _validate_hello(self, hello: pb.CellHello) -> str:
        if hello.cell >= (cell_count := self.scenario.federation.central_nodes):
            return (
                f"there is no cell {hello.cell}; federation.central_nodes is {cell_count}, "
                f"so they are 0 to {cell_count - 1}"
            )
        links = self._pending_links | (self.cells.network.links if self.cells else {})
        for other_link in (
            link for link in links.values() if link.cell != hello.cell and link.address == hello.address
        ):
            if not other_link.loss_reason:
                return f"cell {other_link.cell} is at {hello.address} already; --advertise must differ per central node"
        return describe_protocol_mismatch(hello.protocol_version, "the central node", "the management node")

    async def _run_from_checkpoint(self, trace: MergedTrace, replay: ReplayRequiredError | None) -> None:
        cells, loop = self._load_run(trace, replay)
        self.cells = cells
        try:
            await loop.run(self.is_live)
            cells.network.links |= self._pending_links
            await cells.network.run_step(pb.CELL_STEP_COMPLETE)
        finally:
            self.cells = None
            for link in cells.network.links.values():
                link.disconnect("the run is being reloaded")

    def _load_run(self, trace: MergedTrace, replay: ReplayRequiredError | None) -> tuple[RemoteCellClient, RoundLoop]:
        scenario = self.scenario
        directory = self.directory
        run = get_or_create_run_id(self.directory)
        method = build_method(self.scenario)
        checkpoints, checkpoint, federation = self._open_checkpoints(), Checkpoint(), Federation(scenario)
        is_new = record_start(trace, scenario, run)
        if checkpoints.has_checkpoint:
            if not (newest := next(checkpoints.load_newest_first(replay.before_round if replay else None), None)):
                raise build_checkpoint_error(directory, replay)
            restore_snapshot(federation, (checkpoint := newest).pending)
        progress, shards = checkpoint.progress, {shard: index for index, shard in enumerate(self.shards)}
        if not is_new:
            record_resumption(trace, scenario, run, directory, progress.finished_rounds)
        self.node.attach_federation(run, scenario, federation)
        totals = AggregateRadioEmulator(scenario, progress, trace, virtual_clock=not self.is_live)
        supervised = frozenset(self.supervised_subnodes)
        registry = LocationRegistry(
            run, scenario, checkpoint.members, shards, supervised, totals.network, self.revocations, progress
        )
        variants = VariantRegistry(
            scenario, method.kept_layers(scenario), directory.checkpoint / "variants", checkpoint.variants
        )
        delegates_sums = scenario.privacy.active_setting and uses_cell_models(scenario)
        decoder = (DelegatingSumDecoder if delegates_sums else SumDecoder)(
            scenario, directory, variants, progress, trace
        )
        reports, files = self._create_writers(registry, totals, decoder, progress)
        network = CellNetwork(registry, totals, reports.measurements, progress, trace, variants)
        manager = ManagerClient(DirectLink(self.node), trace, is_relay=False)
        manager.name = MANAGER_NODE_NAME
        arguments = manager, scenario.federation.quorum, registry.members, trace
        tiers = TieredMethodClient(*arguments, federation, network) if uses_cell_models(scenario) else None
        setup = pb.CellSetup(run=run, settings_json=scenario.model_dump_json(), checkpoints=not self.should_checkpoint)
        orders = OperatorOrders(
            network, isinstance(method, TestedMethod), self.get_status, self.request_stop, self._orders
        )
        signals = self._state_changed, self._stop_event
        cells = RemoteCellClient(
            scenario,
            setup,
            self._pending_links,
            network,
            self.initial_subnode_count,
            decoder,
            tiers,
            orders,
            files,
            *signals,
        )
        save = partial(
            checkpoints.save_checkpoint, progress, registry.members, variants, partial(build_snapshot, federation)
        )
        return cells, self._create_loop(cells, tiers or MethodClient(*arguments), decoder, variants, reports, save)

    def _handle_request(self, link: CellLink, message: FramedMessage) -> Iterator[FramedMessage]:
        """Yield the responses to a `message` that is not part of a report, or a Refusal on error."""
        try:
            yield from self._dispatch_request(link, message)
        except CellfedError as error:
            yield FramedMessage.from_body(pb.Refusal(reason=str(error)))

    def _dispatch_request(self, link: CellLink, message: FramedMessage) -> Iterator[FramedMessage]:
        if (cells := self.cells) is None:
            raise CellfedError("the management node is still loading the run")
        registry, variants = cells.network.registry, cells.network.variants
        match body := message.body:
            case pb.CampingRequest():
                self._state_changed.notify_change()
                yield FramedMessage.from_body(registry.handle_camping_request(body, link.cell, cells.network.addresses))
            case pb.StreamEnded():
                registry.end_streams(body.subnode, link.cell)
                variants.pending_specs.pop(body.subnode, None)
            case pb.OperatorOrder():
                self._state_changed.notify_change()
                yield FramedMessage.from_body(
                    pb.OperatorAnswer(response=cells.orders.handle_order(body).SerializeToString())
                )
            case pb.SubnodeProfile(is_newcomer=True):
                model_spec = variants.choose_model_spec(body.subnode, body.profile)
                if compute_variant_id(model_spec) not in variants:
                    if cells.tiers:
                        raise CellfedError(
                            "it has a new class, and the model cannot grow while cells send means (backhaul.sums)"
                        )
                    variants.pending_specs[body.subnode] = model_spec
                yield FramedMessage.from_body(pb.BuildRequest(blueprint=model_spec))
            case pb.SubnodeProfile():
                next(iter(variants.values())).save_profile(body.subnode, body.profile)
            case pb.FinalModel():
                variant = variants[body.variant]
                model = decode_model(variant.layout, body.parts, message.payload)
                for subnode_id in (*body.subnodes, *[None] * body.is_global):
                    cells.files.save_model_file(variant, subnode_id, model, body.saved_state)
            case pb.VariantRegistration():
                (response,) = self.node.handle_message(message)
                if isinstance(response.body, pb.ManagerReady):
                    variants.store_variant(message.expect_body_type(pb.VariantRegistration))
                yield response
            case _:
                yield from self.node.handle_message(message)

    def _get_cell_status(self) -> dict[str, Any]:
        live_cells = self.cells.network.addresses if self.cells else {}
        member_counts = Counter(
            member.cell for member in (self.cells.network.registry.list_active_members() if self.cells else ())
        )
        cell_count = self.scenario.federation.central_nodes
        return {
            "cells": {
                str(cell): {"live": cell in live_cells, "subnodes": member_counts[cell]} for cell in range(cell_count)
            }
        }

    def _publish_status(self, status: dict[str, Any]) -> None:
        """Publish `status`, and write a live central node's address for `cellfed stop` and `cellfed subnode`."""
        addresses = self.cells.network.addresses if self.cells else {}
        if self.is_live and addresses and self._published_address not in addresses.values():
            self._published_address = addresses[min(addresses)]
            write_atomically(self.directory.address, self._published_address.encode())
        super()._publish_status(status)
