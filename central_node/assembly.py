"""Builds the procedures of one cell. This is the only place where the central node inspects the method."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from cellfed_core.config import Scenario
from cellfed_core.coordination.manager_client import ManagerClient
from cellfed_core.coordination.reports.measurements import MeasurementBuffer
from cellfed_core.coordination.reports.models import ModelFileWriter
from cellfed_core.coordination.revocations import Revocations
from cellfed_core.coordination.tiers import CellModel
from cellfed_core.coordination.triggers import scale_test_period
from cellfed_core.methods.method import TestedMethod, overrides_any_hook
from cellfed_core.methods.registry import build_method
from cellfed_core.privacy.sampling import is_sample_secret
from cellfed_core.radio.emulator import RadioEmulator
from cellfed_core.tracing.writer import TraceWriter
from central_node.evaluation.decisions import OtherCells
from central_node.evaluation.signalling import TestDrivenTypeAssigner
from central_node.evaluation.types import TypeAssigner
from central_node.membership.arrivals import AdmissionController
from central_node.membership.attach import AttachProcedure
from central_node.membership.catch_ups import CatchUpStore
from central_node.membership.initialization import CellInitializer
from central_node.membership.join_handler import JoinHandler
from central_node.membership.joining import JoinProcedures
from central_node.membership.member_registry import MemberRegistry
from central_node.membership.scripted_events import EventScriptRunner
from central_node.rounds.accumulators.analog import AnalogAccumulator, AnalogEstimator
from central_node.rounds.accumulators.base import Accumulator, ListAccumulator
from central_node.rounds.accumulators.clipped_analog import ClippedAnalogAccumulator, ClippedAnalogEstimator
from central_node.rounds.accumulators.decoded_sum import DecodedSumAccumulator
from central_node.rounds.accumulators.tier import TierAccumulator
from central_node.rounds.accumulators.word_sum import WordSumAccumulator
from central_node.rounds.buffered import BufferedUploadReceiver, PlannedOrderReceiver
from central_node.rounds.cell import Cell
from central_node.rounds.delivery import ModelDelivery
from central_node.rounds.estimates import CandidateEstimator
from central_node.rounds.finalization import RunFinalizer
from central_node.rounds.instructions import InstructionBuilder
from central_node.rounds.planning import RoundPlanner, disable_scheduling, remove_block_limits
from central_node.rounds.round import Round
from central_node.rounds.training import TrainingExchange
from central_node.rounds.uploads import UploadReceiver
from central_node.selection.private import DataIndependentEstimator, PoissonPlanner


@dataclass(frozen=True)
class CellResources:
    """What a cell's procedures operate on. A single central node and one of several provide different ones."""

    state_directory: Path
    joining: JoinProcedures
    registry: MemberRegistry
    manager: ManagerClient
    """Receives the uploads and supplies the models."""
    measurements: MeasurementBuffer
    model_writer: ModelFileWriter
    revocations: Revocations
    trace: TraceWriter
    is_live: bool
    tier: CellModel | None = None
    other_cells: OtherCells = field(default_factory=OtherCells)


def assemble_cell(resources: CellResources) -> tuple[Cell, JoinHandler]:
    """Return the cell that operates on `resources`, and the handler of its subnodes' streams."""
    scenario = resources.joining.scenario
    joining = resources.joining
    registry = resources.registry
    trace = resources.trace
    manager, variants, radio, progress = resources.manager, joining.variants, joining.radio, joining.progress
    method, federation = build_method(scenario), scenario.federation
    joining.subnodes_personalize_models = overrides_any_hook(method, "model")
    delivery = ModelDelivery(manager, joining.publisher, registry, progress)
    types = TypeAssigner(scenario, method.model_type)
    if isinstance(method, TestedMethod):
        first_type = scenario.personalization.first_type
        types = TestDrivenTypeAssigner(
            scale_test_period(scenario),
            first_type,
            registry,
            variants,
            delivery,
            progress,
            trace,
            resources.other_cells,
        )
    instructions = InstructionBuilder(
        scenario, variants, progress, bool(radio.network and radio.network.has_speed_in_samples)
    )
    training = TrainingExchange(
        radio, trace, instructions, resources.measurements.record_measurement, types.record_anomaly
    )
    shared = types, delivery, instructions, training

    catch_ups = CatchUpStore(resources.state_directory / "catch-ups", progress)
    scripted_ids = {event.subnode for event in scenario.events}
    arrivals = AdmissionController(scripted_ids, registry, manager, progress, trace, catch_ups)
    script = EventScriptRunner(scenario.events, registry, joining, arrivals, radio, progress, trace)
    initializer = CellInitializer(registry, variants, joining, types, radio)
    can_catch_up = overrides_any_hook(method, "catch_up")
    attach = AttachProcedure(scenario, can_catch_up, registry, variants, joining, arrivals, *shared, progress, trace)
    join_handler = JoinHandler(
        federation.deadline_s, registry, script, joining, initializer, attach, radio, resources.revocations, trace
    )

    buffered_class = PlannedOrderReceiver if scenario.privacy.epsilon else BufferedUploadReceiver
    receiver_class = buffered_class if federation.timing == "buffered" else UploadReceiver
    uploads = receiver_class(registry, training, instructions, _create_accumulator(resources))
    planner = _create_planner(
        scenario if method.scheduled else disable_scheduling(scenario), instructions, radio, trace
    )
    period = math.lcm(federation.measure_every, federation.cell_rounds)  # A cell's interim model is not measured.
    round = Round(period, registry, planner, types, delivery, instructions, uploads)
    serves_delivered_model = not (overrides_any_hook(method, "model", "finish") or scenario.lifecycle.enabled)
    saves_subnode_models, writer = not scenario.privacy.active_setting, resources.model_writer
    finalizer = RunFinalizer(
        serves_delivered_model, saves_subnode_models, registry, variants, *shared, manager, radio, writer, progress
    )
    return Cell(registry, initializer, arrivals, script, round, finalizer, resources.is_live), join_handler


def _create_accumulator(resources: CellResources) -> Accumulator:
    scenario, joining = resources.joining.scenario, resources.joining
    accumulator: Accumulator = ListAccumulator(resources.manager, joining.progress)
    if scenario.uplink.access == "analog":
        analog_class = ClippedAnalogAccumulator if scenario.privacy.epsilon else AnalogAccumulator
        accumulator = analog_class(scenario, joining.variants, joining.radio, joining.progress)
    elif scenario.privacy.active_setting:
        accumulator = WordSumAccumulator(scenario, joining.variants, joining.progress)
    if resources.tier and scenario.privacy.active_setting:
        accumulator = DecodedSumAccumulator(accumulator, joining, resources.registry, resources.trace)
    if resources.tier:
        return TierAccumulator(
            accumulator, resources.tier, resources.manager, scenario, joining.progress, resources.trace
        )
    return accumulator


def _create_planner(
    scenario: Scenario, instructions: InstructionBuilder, radio: RadioEmulator, trace: TraceWriter
) -> RoundPlanner:
    estimator_class = DataIndependentEstimator if scenario.privacy.epsilon else CandidateEstimator
    planner_class = PoissonPlanner if is_sample_secret(instructions.scenario) else RoundPlanner
    if scenario.uplink.access == "analog":
        scenario = remove_block_limits(scenario)
        estimator_class = ClippedAnalogEstimator if scenario.privacy.epsilon else AnalogEstimator
    estimator = estimator_class(scenario, radio, instructions, instructions.variants, instructions.progress)
    return planner_class(scenario, radio, estimator, instructions.progress, trace)
