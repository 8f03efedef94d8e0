"""Provides the resources of one central node among several, and builds its cell from them."""

from typing import TYPE_CHECKING

from cellfed_core.config import Scenario
from cellfed_core.coordination.manager_client import ManagerClient
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.reports.measurements import MeasurementBuffer
from cellfed_core.coordination.revocations import Revocations
from cellfed_core.coordination.tiers import uses_cell_models, uses_shared_tests
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.methods.registry import build_method
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb
from cellfed_core.radio.emulator import RadioEmulator
from central_node.assembly import CellResources, assemble_cell
from central_node.backhaul.procedures import CellJoining, CellMemberRegistry, CellTransmitter, FinalModels, RemoteCells
from central_node.backhaul.steps import StepExecutor
from central_node.handover.procedure import HandoverProcedure
from central_node.link.publisher import Publisher

if TYPE_CHECKING:
    from central_node.backhaul.node import CellNode, ManagerConnection


def assemble_remote_cell(
    node: "CellNode", connection: "ManagerConnection", setup: pb.CellSetup, scenario: Scenario
) -> StepExecutor:
    """Return the executor of the steps that `node` receives on `connection`, after `setup` with `scenario`."""
    backhaul = connection.backhaul
    trace = connection.trace
    progress = Progress()
    directory = node.get_state_directory(setup.run)
    radio = RadioEmulator(scenario, progress, trace, virtual_clock=not node.live)
    radio.network = radio.network and radio.network.restrict_to_cell(node.cell)
    transmitter = node.transmitter and CellTransmitter(node.transmitter, node.cell)
    variants = VariantRegistry(scenario, build_method(scenario).kept_layers(scenario), directory / "variants", [])
    publisher = Publisher(scenario, transmitter, radio)
    joining = CellJoining(setup.run, scenario, variants, backhaul, publisher, radio, progress, backhaul=backhaul)
    registry, files = CellMemberRegistry(node.cell, scenario, progress, trace), FinalModels()
    tier = node.create_cell_model(setup.run, scenario, directory) if uses_cell_models(scenario) else None
    manager = ManagerClient(tier.link, trace, is_relay=False) if tier else backhaul
    measurements = MeasurementBuffer(tasks[scenario.data.task].metric)
    other_cells = RemoteCells(connection.report_and_await_command, uses_shared_tests(scenario))
    resources = CellResources(
        directory, joining, registry, manager, measurements, files, Revocations(), trace, node.live, tier, other_cells
    )
    cell, join_handler = assemble_cell(resources)
    handovers = HandoverProcedure(node.cell, scenario, registry, cell.arrivals, cell.script, radio, backhaul, progress)
    return StepExecutor(setup, resources, cell, join_handler, registry, handovers, files, transmitter)
