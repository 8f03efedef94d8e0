"""The central node: accepts subnode streams and runs the rounds from the newest checkpoint."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from cellfed_core.aggregation.sum_decoder import SumDecoder
from cellfed_core.coordination.checkpoint import Checkpoint, CheckpointStore, get_or_create_run_id
from cellfed_core.coordination.loop import RoundLoop
from cellfed_core.coordination.manager_client import (
    ManagerClient,
    ManagerDisconnectedError,
    ManagerRefusalError,
    connect_to_manager,
)
from cellfed_core.coordination.method_client import MethodClient
from cellfed_core.coordination.node import CoordinatingNode
from cellfed_core.coordination.replay import ReplayRequiredError
from cellfed_core.coordination.start_events import build_checkpoint_error, record_resumption, record_start
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.errors import CellfedError, suggest_choice
from cellfed_core.methods.registry import build_method
from cellfed_core.protocol import pb
from cellfed_core.protocol.version import PROTOCOL_VERSION
from cellfed_core.radio.emulator import RadioEmulator
from cellfed_core.tracing.writer import TraceWriter
from cellfed_core.transport.link import LinkFactory, Transmitter
from central_node.assembly import CellResources, assemble_cell
from central_node.handover.roaming import LocalHandoverHandler, ServingCells
from central_node.link.connection_acceptor import TRAINING_ENDED_REASON, ConnectionAcceptor
from central_node.link.publisher import Publisher
from central_node.membership.joining import JoinProcedures
from central_node.membership.member_registry import MemberRegistry
from central_node.membership.supervision import SubnodeSupervisor
from central_node.rounds.cell import Cell, LocalCellClient
from central_node.rounds.pending import restore_pending_uploads


@dataclass
class CentralNode(CoordinatingNode):
    """The only central node of a run. It coordinates its one cell, and serves the operator's requests."""

    connect_manager: LinkFactory
    transmitter: Transmitter | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cell: Cell | None = None
        self._acceptor = ConnectionAcceptor(self.scenario.limits.joins_per_second)
        self.accept_link = self._acceptor.accept_link
        self._supervisor = SubnodeSupervisor(self.supervised_subnodes)

    def request_stop(self) -> None:
        super().request_stop()
        if self.cell:
            self.cell.registry.notify_change()

    async def revoke_subnode(self, subnode: str) -> pb.RevokeResponse:
        """Revoke the access of `subnode` to the run and to the broadcast bus."""
        run_id = self._require_cell().initializer.join_procedures.run_id
        response = self._join_handler.revoke_subnode(subnode)
        if self.transmitter:
            await self.transmitter.revoke_access(run_id, subnode)
        return response

    def request_tests(self, subnodes: Sequence[str]) -> list[str]:
        """Schedule tests for `subnodes`, or for all active members if it is empty. Return their sorted ids."""
        cell = self._require_cell()
        active = cell.registry.active
        for subnode in subnodes:
            if subnode not in active:
                raise CellfedError(
                    f"{subnode[:64]!r} is not a connected member; {suggest_choice(subnode[:64], active)}"
                )
        cell.round.type_assigner.request_tests(active[subnode].member for subnode in subnodes or active)
        return sorted(subnodes or active)

    def _require_cell(self) -> Cell:
        if self.cell is None:
            raise CellfedError("the central node is waiting for the AI model management node")
        return self.cell

    async def _run_from_checkpoint(self, trace: TraceWriter, replay: ReplayRequiredError | None) -> None:
        link = await connect_to_manager(self.connect_manager)
        link.limit_payload(self.scenario.limits.payload_bytes)
        manager = ManagerClient(link, trace, self.scenario.federation.topology == "relay")
        try:
            cell, loop = await self._load_run(trace, manager, replay)
            self.cell = cell
            self._acceptor.start_accepting(self._join_handler.serve_session, trace)
            with self._supervisor.monitor_current_task():
                await loop.run(self.is_live)
            self._acceptor.is_run_finished = True
            await cell.dismiss_subnodes()
            with suppress(ManagerDisconnectedError):
                await manager.send_request(pb.Completion(reason=TRAINING_ENDED_REASON), "", pb.Ready)
        finally:
            self._acceptor.close()
            if self.cell:
                self.cell.registry.close()
                self.cell.round.radio.close()
            self.cell = None
            manager.close()

    async def _load_run(
        self, trace: TraceWriter, manager: ManagerClient, replay: ReplayRequiredError | None
    ) -> tuple[Cell, RoundLoop]:
        scenario, directory, run_id = self.scenario, self.directory, get_or_create_run_id(self.directory)
        checkpoints, is_new = self._open_checkpoints(), record_start(trace, scenario, run_id)
        checkpoint, registered_variants = await self._find_common_checkpoint(manager, checkpoints, run_id, replay)
        progress, kept_layers = checkpoint.progress, build_method(scenario).kept_layers(scenario)
        if not is_new:
            record_resumption(trace, scenario, run_id, directory, progress.finished_rounds)
        radio = RadioEmulator(scenario, progress, trace, virtual_clock=not self.is_live)
        registry = MemberRegistry(checkpoint.members, self.shards, scenario, self._supervisor, progress, trace)
        variants = VariantRegistry(scenario, kept_layers, directory.checkpoint / "variants", checkpoint.variants)
        decoder = SumDecoder(scenario, directory, variants, progress, trace)
        reports, files = self._create_writers(registry, radio, decoder, progress)
        publisher, roaming = Publisher(scenario, self.transmitter, radio), None
        joining = JoinProcedures(run_id, scenario, variants, manager, publisher, radio, progress)
        if (network := radio.network) and network.settings.has_roaming:
            radio.network = network.bind_serving_cells(ServingCells(network, registry, progress))
            roaming = LocalHandoverHandler(network, registry, joining, progress, trace)
        arguments = directory.checkpoint, joining, registry, manager, reports.measurements, files, self.revocations
        cell, self._join_handler = assemble_cell(CellResources(*arguments, trace, self.is_live))
        uploads = cell.round.uploads
        uploads.pending = restore_pending_uploads(checkpoint.pending)
        for variant in variants.values():
            if variant.id not in registered_variants:
                await joining.register_variant(variant, variant.load_weights(), "")
        client = LocalCellClient(cell, self.initial_subnode_count, decoder, manager, self._stop_event, roaming)
        method = MethodClient(manager, scenario.federation.quorum, registry.members, trace)
        save = partial(checkpoints.save_checkpoint, progress, registry.members, variants, uploads.create_snapshot)
        return cell, self._create_loop(client, method, decoder, variants, reports, save)

    async def _find_common_checkpoint(
        self,
        manager: ManagerClient,
        checkpoints: CheckpointStore,
        run_identifier: str,
        replay: ReplayRequiredError | None,
    ) -> tuple[Checkpoint, Sequence[str]]:
        """Return the newest checkpoint that `manager` also has, and the variant ids registered in it."""
        refusals: list[CellfedError] = []
        before_round = replay.before_round if replay else None
        for checkpoint in checkpoints.load_newest_first(before_round) if checkpoints.has_checkpoint else [Checkpoint()]:
            setup = pb.ManagerSetup(
                run=run_identifier,
                settings_json=self.scenario.model_dump_json(),
                finished_rounds=checkpoint.progress.finished_rounds,
                checkpoints=self.should_checkpoint is None,
                protocol_version=PROTOCOL_VERSION,
            )
            try:
                ready = await manager.send_request(setup, "", pb.ManagerReady)
            except ManagerRefusalError as refusal:
                refusals.append(refusal)
            else:
                return checkpoint, ready.variants
        raise refusals[0] if refusals and before_round is None else build_checkpoint_error(self.directory, replay)
