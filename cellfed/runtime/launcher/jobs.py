"""Builds the pickled job of each launched process, including the code that the user registered in this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from ai_mgmt_node.aggregation.aggregators import aggregators
from cellfed.inference.holdout_evaluation import create_holdout_scorer
from cellfed.runtime.preflight.scenario_checks import CheckedScenario
from cellfed.runtime.services.central import Addresses
from cellfed_core.common.registry import get_entry_package
from cellfed_core.data.sources import sources
from cellfed_core.errors import PROJECT_PACKAGES, CellfedError
from cellfed_core.methods.registry import methods
from cellfed_core.models import CUSTOM_MODEL, losses, models, optimizers, schedules
from cellfed_core.models.tasks import tasks
from cellfed_core.storage.run_directory import RunDirectory
from central_node.evaluation.type_rules import type_rules
from central_node.selection import policies

# A launched subnode retries for as long as the launcher runs.
UNLIMITED_TIMEOUT_S = 1e9


@dataclass(frozen=True)
class JobBuilder:
    """Pickles a service name, its keyword arguments, the plugin paths and the registry entries it needs."""

    checked_scenario: CheckedScenario
    directory: RunDirectory

    def build_central_job(self, addresses: Addresses) -> bytes:
        """Return the job of the single central node, which uses `addresses`."""
        scenario = self.checked_scenario.scenario
        shards = self.checked_scenario.shards
        arguments = {"scenario": scenario, "directory": self.directory, "shards": shards, "addresses": addresses}
        arguments["supervised"] = self.checked_scenario.started_ids
        manager_entries = self._get_manager_entries() if scenario.federation.topology == "direct" else {}
        entries = self._get_central_entries() | manager_entries
        return self._create_leading_job("central.serve_central", arguments, entries)

    def build_cell_job(self, cell_index: int, addresses: Addresses) -> bytes:
        """Return the job of the central node of cell `cell_index`, which uses `addresses`."""
        arguments = {"cell": cell_index, "addresses": addresses, "advertised": addresses.listen}
        arguments["checkpoints"] = self.directory.checkpoint / f"cell-{cell_index}"
        return self._pickle_job("cell.serve_cell", arguments, self._get_central_entries() | self._get_manager_entries())

    def build_leader_job(self, listen: str) -> bytes:
        """Return the job of the management node that leads several cells and listens on `listen`."""
        shards = self.checked_scenario.shards
        arguments = {"scenario": self.checked_scenario.scenario, "directory": self.directory, "shards": shards}
        arguments |= {"listen": listen, "supervised": self.checked_scenario.started_ids}
        entries = self._get_central_entries() | self._get_manager_entries()
        return self._create_leading_job("leader.serve_leader", arguments, entries)

    def build_manager_job(self, listen: str) -> bytes:
        """Return the job of the management node of a single cell, which listens on `listen`."""
        arguments = {"listen": listen, "checkpoints": self.directory.checkpoint / "manager"}
        return self._pickle_job("manager.serve_manager", arguments, self._get_manager_entries())

    def build_subnodes_job(self, central: str, ids: Sequence[str], ship_source: bool) -> bytes:
        """Return the job of a host for the subnodes `ids`. With `ship_source`, it includes the data source."""
        scenario = self.checked_scenario.scenario
        arguments = {
            "central": central,
            "subnodes": [(subnode, None) for subnode in ids],
            "raise_on_rejection": False,
            "state_directory": self.directory.checkpoint / "subnodes",
            "keeps_state": True,
            "model_directory": self.directory.subnode_models,
            "source": self.checked_scenario.source if ship_source else None,
            "connect_timeout_s": UNLIMITED_TIMEOUT_S,
            "reconnect_timeout_s": UNLIMITED_TIMEOUT_S,
        }
        loss = scenario.training.loss or tasks[scenario.data.task].loss
        entry_names = {
            models: scenario.model.structure,
            losses: loss,
            optimizers: scenario.training.optimizer,
            schedules: scenario.training.schedule,
            tasks: scenario.data.task,
            sources: scenario.data.source,
        }
        return self._pickle_job("subnodes.serve_subnodes", arguments, entry_names)

    def _create_leading_job(self, service: str, arguments: dict[str, Any], entry_names: dict[Any, str]) -> bytes:
        """Return the job of the node that leads the rounds, which also scores the test-only rows."""
        scenario = self.checked_scenario.scenario
        if scorer := create_holdout_scorer(scenario, self.checked_scenario.source):
            loss = scenario.training.loss or tasks[scenario.data.task].loss
            entry_names = entry_names | {models: scenario.model.structure, losses: loss}
        return self._pickle_job(service, arguments | {"holdout_scorer": scorer}, entry_names)

    def _get_central_entries(self) -> dict[Any, str]:
        scenario = self.checked_scenario.scenario
        return {policies: scenario.selection.policy, type_rules: scenario.tests.rule, tasks: scenario.data.task}

    def _get_manager_entries(self) -> dict[Any, str]:
        scenario = self.checked_scenario.scenario
        may_probe = scenario.personalization.similarity_of == "outputs" or not methods.is_built_in(
            scenario.federation.method
        )
        probes = {models: scenario.model.structure} if may_probe else {}
        return {aggregators: scenario.federation.aggregator, **probes}

    def _pickle_job(self, service: str, arguments: dict[str, Any], entry_names: dict[Any, str]) -> bytes:
        plugins = self.checked_scenario.scenario.plugins
        importable_packages = {*PROJECT_PACKAGES, *(Path(plugin).stem for plugin in plugins)}
        entries = [
            (registry.kind, name, registry.entries[name])
            for registry, name in (entry_names | {methods: self.checked_scenario.scenario.federation.method}).items()
            if name in registry.entries
            and (name == CUSTOM_MODEL or get_entry_package(registry.entries[name]) not in importable_packages)
        ]
        try:
            return bytes(cloudpickle.dumps((f"cellfed.runtime.services.{service}", arguments, plugins, entries)))
        except (TypeError, AttributeError, cloudpickle.pickle.PicklingError) as error:
            raise CellfedError(f"your code cannot be sent to another process ({error}); make it a plugin") from None
