"""`cellfed check`: runs the simulator's start-up in a temporary directory, up to the first training instruction."""

import asyncio
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from cellfed.runtime.output_directories import create_run_directory
from cellfed.runtime.preflight.scenario_checks import CheckedScenario, check_scenario
from cellfed.runtime.simulator import simulate_until
from cellfed_core.config import Scenario
from cellfed_core.config.loading import apply_overrides
from cellfed_core.coordination.variants.model_memory import require_models_fit
from cellfed_core.data.datasets.generators import GeneratedSource
from cellfed_core.privacy.masks import MIN_TERM_COUNT
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from subnode.client.connection import Connection
from subnode.client.host import Host
from subnode.client.node import Subnode

# Generated subnodes all have the same dimensions, so a sample of them builds the same model.
MAX_SAMPLE_SUBNODES, MAX_SAMPLE_ROWS = 64, 200_000


class _NonTrainingSubnode(Subnode):
    """Appends its initial model to `models`. On a training instruction, sets `instructed` and blocks."""

    def __init__(self, instructed: asyncio.Event, models: list[pb.InitialModel], host: Host, id: str) -> None:
        super().__init__(host, id)
        self._instructed, self._models = instructed, models

    async def _handle_message(self, connection: Connection, message: FramedMessage) -> None:
        if isinstance(message.body, pb.InitialModel):
            self._models.append(message.body)
        if isinstance(message.body, pb.TrainingInstruction):
            self._instructed.set()
            await asyncio.Future[None]()
        await super()._handle_message(connection, message)


def check_start_up(scenario: Scenario) -> CheckedScenario:
    """Raise the CellfedError that `simulate` would raise before it trains.

    Only the settings are checked if subnodes bring private files, or if torch is not installed.
    """
    has_private_files = scenario.data.source == "table" and scenario.data.path is None
    checked_scenario = check_scenario(scenario, live=has_private_files)
    if not has_private_files and (scenario.data.task == "echo" or find_spec("torch")):
        sample = _sample_initial_subnodes(checked_scenario)
        instructed = asyncio.Event()
        models = list[pb.InitialModel]()
        with TemporaryDirectory(prefix="cellfed-check-") as directory:
            run_directory = create_run_directory(sample.scenario, "", Path(directory))
            simulate_until(instructed, run_directory, sample, partial(_NonTrainingSubnode, instructed, models))
        if models:  # the sample may have fewer initial subnodes than the scenario
            require_models_fit(checked_scenario.scenario, models[0])
    return checked_scenario


def _sample_initial_subnodes(checked_scenario: CheckedScenario) -> CheckedScenario:
    if not isinstance(checked_scenario.source, GeneratedSource):
        return checked_scenario
    subnode_count = max(MIN_TERM_COUNT, min(MAX_SAMPLE_SUBNODES, MAX_SAMPLE_ROWS // checked_scenario.source.row_count))
    if checked_scenario.initial_count <= subnode_count:
        return checked_scenario
    scenario, federation = checked_scenario.scenario, checked_scenario.scenario.federation
    overrides: dict[str, object] = {
        "federation.subnodes": subnode_count,
        "federation.quorum": min(federation.quorum, subnode_count),
        "federation.buffer": federation.buffer and min(federation.buffer, subnode_count),
        "events": [],
    }
    if scenario.radio:  # `radio.battery_j` may suffice for a round only on subnodes outside the sample
        overrides["radio.battery_j"] = None
    return replace(
        checked_scenario,
        scenario=apply_overrides(scenario, overrides),
        initial_count=subnode_count,
        started_ids=checked_scenario.started_ids[:subnode_count],
    )
