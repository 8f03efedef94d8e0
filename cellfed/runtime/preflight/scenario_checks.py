"""Validates a scenario before any node starts, and determines the initial subnodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from ai_mgmt_node.aggregation.aggregators import aggregators
from cellfed.runtime.preflight.architecture_checks import require_modules, resolve_architectures
from cellfed.runtime.preflight.attack_checks import check_attack, derive_attack_settings
from cellfed.runtime.preflight.parts import check_requirements
from cellfed.runtime.preflight.privacy_checks import derive_privacy_settings, require_privacy_budget
from cellfed.runtime.preflight.size_checks import (
    require_accountable_rounds,
    require_bounded_settings,
    require_generated_rows_fit,
    require_solvable_selection,
)
from cellfed_core.common.portability import IS_CASE_INSENSITIVE
from cellfed_core.common.registry import load_plugins
from cellfed_core.config import Scenario
from cellfed_core.config.loading import apply_overrides
from cellfed_core.config.schema.federation import ALL_SUBNODES, LinkDirection
from cellfed_core.config.schema.learning import Model, StructureParameters
from cellfed_core.coordination.member import find_id_error
from cellfed_core.coordination.stopping import has_finished_last_round
from cellfed_core.coordination.variants.registry import find_well_known_structure
from cellfed_core.coordination.variants.warm_start import PreviousRun
from cellfed_core.data.datasets.generators import GeneratedSource
from cellfed_core.data.partition_source import InMemorySource
from cellfed_core.data.shard import Source
from cellfed_core.data.sources import open_source
from cellfed_core.errors import CellfedError, require_torch, suggest_choice
from cellfed_core.methods.registry import build_method, configure_method, validate_method_definition
from cellfed_core.models import (
    BUILT_IN_LOSSES,
    BUILT_IN_STRUCTURES,
    CUSTOM_MODEL,
    PRESET_STRUCTURES,
    is_built_in_structure,
    losses,
    models,
)
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import build_upload_form
from cellfed_core.radio.fading import fading_models
from cellfed_core.radio.network import RadioNetwork
from cellfed_core.storage.model_files import read_model_spec
from cellfed_core.storage.run_directory import encode_file_name
from central_node.evaluation.type_rules import type_rules
from central_node.membership.scripted_events import list_scripted_newcomers
from central_node.selection import policies


@dataclass(frozen=True)
class CheckedScenario:
    """A validated scenario with its data source and subnode ids."""

    scenario: Scenario
    """The scenario with `federation.subnodes` resolved."""
    source: Source
    shards: Sequence[str]
    """Shard ids in lease order: initial subnodes, scripted late joiners, then the rest."""
    initial_count: int
    started_ids: Sequence[str]
    """The subnodes that `run` and `simulate` start."""


def check_scenario(scenario: Scenario, source: Source | None = None, live: bool = True) -> CheckedScenario:
    """Validate `scenario`, opening its data unless `source` is provided. `live` is False for a simulation."""
    load_plugins(scenario.plugins)
    _check_names(scenario)
    require_bounded_settings(scenario)
    scenario = resolve_architectures(scenario)
    check_attack(scenario, live)
    check_requirements(scenario)
    if live and build_method(scenario).pools_rows:
        raise CellfedError(
            f"`{scenario.federation.method}` pools all rows on one subnode, so it is only for `cellfed simulate`"
        )
    if scenario.is_continuous and build_method(scenario).pools_rows:
        raise CellfedError(
            f"`{scenario.federation.method}` pools the rows once, so it excludes lifecycle.enabled and data.replay_by"
        )
    _check_structure(scenario)
    for event in scenario.events:
        if has_finished_last_round(scenario, event.round - 1):
            round_count = scenario.lifecycle.last_round if scenario.is_continuous else scenario.rounds
            raise CellfedError(f"an event is due in round {event.round}, but there are {round_count} rounds")
    _check_reinforcement(scenario)
    scenario = _inherit_structure(scenario)
    _check_start_from(scenario)
    scenario = _resolve_plugin_scaling(scenario)
    source = source or open_source(scenario.get_loading_settings(), scenario.seed)
    if isinstance(source, GeneratedSource):
        subnode_count = min(
            scenario.federation.subnodes or source.get_default_subnode_count(), scenario.limits.subnodes
        )
        if not live:
            require_generated_rows_fit(source, subnode_count)
        source.ensure_shard_count(subnode_count)
    if isinstance(source, InMemorySource) and source.test_only_partitions:
        require_torch("scoring the subnodes that have only test rows")
    late_ids, shard_ids = list_scripted_newcomers(scenario), source.list_shard_ids()
    early_ids = [shard for shard in shard_ids if shard not in late_ids]
    initial_count = scenario.federation.subnodes or min(source.get_default_subnode_count(), len(early_ids))
    if not initial_count:
        raise CellfedError("set data.path or, if every subnode provides a private file, federation.subnodes")
    if initial_count > scenario.limits.subnodes:
        raise CellfedError(f"{initial_count} initial subnodes exceed limits.subnodes = {scenario.limits.subnodes}")
    if (shard_ids and initial_count > len(early_ids)) or not (shard_ids or live):
        raise CellfedError(f"federation.subnodes is {initial_count}, but the data has only {len(early_ids)} subnodes")
    if scenario.federation.quorum > initial_count:
        raise CellfedError(
            f"federation.quorum is {scenario.federation.quorum}, but only {initial_count} subnodes start"
        )
    if scenario.federation.timing == "buffered" and (scenario.federation.buffer or 0) > initial_count + len(late_ids):
        raise CellfedError(
            f"federation.buffer is {scenario.federation.buffer}, but only {initial_count} subnodes start"
        )
    started_ids = [*early_ids[:initial_count], *(subnode for subnode in late_ids if subnode in shard_ids)]
    if shard_ids:
        _check_subnodes(scenario, source, started_ids)
        require_modules(scenario, started_ids)
    resolved = apply_overrides(
        scenario,
        {"federation.subnodes": initial_count}
        | derive_privacy_settings(scenario, initial_count)
        | derive_attack_settings(scenario, started_ids),
    )
    _check_scripted_quorum(resolved, initial_count)
    require_accountable_rounds(resolved)
    require_solvable_selection(resolved, initial_count)
    require_privacy_budget(resolved)
    return CheckedScenario(resolved, source, [*started_ids, *early_ids[initial_count:]], initial_count, started_ids)


def _inherit_structure(scenario: Scenario) -> Scenario:
    """If `model.start_from` has a task's default network and `scenario` the plain default, adopt the former."""
    model = scenario.model
    if not model.start_from or (model.structure, model.hidden) != (Model().structure, Model().hidden):
        return scenario
    previous_spec = read_model_spec(PreviousRun(Path(model.start_from)).reference_model_path)
    if previous_spec.structure not in ("periodic", "places"):
        return scenario
    hidden = StructureParameters.model_validate_json(previous_spec.parameters_json).hidden
    return apply_overrides(scenario, {"model.structure": previous_spec.structure, "model.hidden": hidden})


def _resolve_plugin_scaling(scenario: Scenario) -> Scenario:
    """Resolve `data.scaling = "auto"` for a plugin's model: one that loads pretrained weights gets unscaled rows.

    The Python API has already resolved it for a module that was passed as an argument.
    """
    structure, data = scenario.model.structure, scenario.data
    is_undecided = data.scaling == "auto" and not (
        data.scaling_from or scenario.model.start_from or scenario.reinforcement
    )
    if not is_undecided or is_built_in_structure(structure) or structure == CUSTOM_MODEL:
        return scenario
    require_torch("choosing data.scaling for a plugin's model")
    from cellfed.api.inputs.custom_model import CustomModel

    return apply_overrides(scenario, CustomModel(models[structure]).resolve_auto_scaling(has_provided_data=False))


def _check_names(scenario: Scenario) -> None:
    task = tasks[scenario.data.task]
    for name, table in scenario.methods.items():
        configure_method(name, table)
    validate_method_definition(scenario.federation.method, scenario)
    _ = (
        policies[scenario.selection.policy],
        type_rules[scenario.tests.rule],
        scenario.radio and fading_models[scenario.radio.fading_model],
        aggregators[scenario.federation.aggregator],
    )
    for name in {scenario.uplink.compression, scenario.downlink.compression, scenario.tests.trial_compression} - {
        "none"
    }:
        build_upload_form(LinkDirection(compression=name), pb.PART_WHOLE)
    # Built-in entries are checked by name only, since loading them imports torch.
    for registry, name, built_in in (
        (models, scenario.model.structure, (*BUILT_IN_STRUCTURES, *PRESET_STRUCTURES)),
        (losses, scenario.training.loss or task.loss, BUILT_IN_LOSSES),
    ):
        if name not in (choices := [*built_in, *registry.entries]):
            raise CellfedError(f"unknown {registry.kind} {name!r}; {suggest_choice(name, dict.fromkeys(choices))}")
    loss = scenario.training.loss
    if loss in BUILT_IN_LOSSES and task.labels != (loss in ("cross_entropy", "hinge")):
        raise CellfedError(f"training.loss {loss!r} does not suit the task {scenario.data.task!r}")


def _check_structure(scenario: Scenario) -> None:
    model = scenario.model
    if (scenario.data.task == "echo") != (model.structure == "echo"):
        raise CellfedError("the echo task and the echo structure must be used together")
    if model.structure == "echo" and model.megabytes * 1e6 > scenario.limits.payload_bytes:
        raise CellfedError(f"model.megabytes exceeds limits.model_megabytes = {scenario.limits.model_megabytes:g}")
    if (
        model.signalling == "name"
        and model.structure in BUILT_IN_STRUCTURES
        and not find_well_known_structure(scenario)
    ):
        raise CellfedError(
            f"model.signalling 'name' needs a custom model or a well-known one: {', '.join(PRESET_STRUCTURES)}"
        )


def _check_scripted_quorum(scenario: Scenario, initial_count: int) -> None:
    """Reject scripted events that leave fewer subnodes than the quorum; a later attach cannot unblock a round."""
    late_ids, quorum, is_attached = list_scripted_newcomers(scenario), scenario.federation.quorum, dict[str, bool]()
    events = sorted((event for event in scenario.events if event.action != "move"), key=lambda event: event.round)
    for round_number, round_events in groupby(events, key=lambda event: event.round):
        is_attached |= {event.subnode: event.action == "attach" for event in round_events}
        member_change = sum(attached - (subnode not in late_ids) for subnode, attached in is_attached.items())
        if (member_count := initial_count + member_change) < quorum:
            raise CellfedError(
                f"the events leave {member_count} subnodes in round {round_number}, and federation.quorum is {quorum}"
            )


def _check_start_from(scenario: Scenario) -> None:
    """Validate `model.start_from`. The structure is compared later, once the model has been built."""
    if not (path := scenario.model.start_from):
        return
    if scenario.model.signalling == "seed":
        raise CellfedError("model.start_from needs weights to be sent, which model.signalling 'seed' does not do")
    if (task := read_model_spec(PreviousRun(Path(path)).reference_model_path).task) != scenario.data.task:
        raise CellfedError(f"{path} was trained for the task {task!r}, not {scenario.data.task!r}")


def _check_reinforcement(scenario: Scenario) -> None:
    """Validate the reinforcement settings. Spaces are checked on attach, when the subnode creates its environment."""
    data, structure = scenario.data, scenario.model.structure
    requirements = {
        'data.source = "reinforcement"': data.source == "reinforcement",
        'data.task = "reinforcement"': data.task == "reinforcement",
        "reinforcement.environments": scenario.reinforcement is not None,
    }
    if not any(requirements.values()) and structure != "policy" and scenario.training.loss != "negated_return":
        return
    is_custom_structure = structure not in (*BUILT_IN_STRUCTURES, *PRESET_STRUCTURES)
    requirements['model.structure = "policy"'] = structure == "policy" or is_custom_structure
    if not scenario.reinforcement or not all(requirements.values()):
        unmet = [requirement for requirement, is_met in requirements.items() if not is_met]
        raise CellfedError(f"reinforcement learning needs {', '.join(unmet)}")
    if scenario.training.loss not in (None, "negated_return"):
        raise CellfedError("a policy's loss is its negated return, so training.loss does not apply")
    from cellfed_core.environments import require_registered

    for environment in scenario.reinforcement.environments:
        require_registered(environment)


def _check_file_names(subnodes: Sequence[str]) -> None:
    """Reject ids whose file names collide: Windows and macOS ignore case, and Windows ignores a trailing dot."""
    id_by_file_name: dict[str, str] = {}
    for subnode in subnodes:
        if (other_id := id_by_file_name.setdefault(encode_file_name(subnode).lower().rstrip("."), subnode)) != subnode:
            raise CellfedError(f"the ids {other_id!r} and {subnode!r} would share a file on this system; rename one")


def _check_subnodes(scenario: Scenario, source: Source, started_ids: Sequence[str]) -> None:
    shard_ids = source.list_shard_ids()
    for subnode in shard_ids:
        if id_error := find_id_error(subnode):
            raise CellfedError(id_error)
    if IS_CASE_INSENSITIVE:
        _check_file_names(shard_ids)
    for subnode in scenario.selection.weights.keys() - set(shard_ids):
        raise CellfedError(
            f"selection.weights names {subnode!r}, which the data lacks; {suggest_choice(subnode, shard_ids)}"
        )
    for event in scenario.events:
        if event.subnode not in (*started_ids, ALL_SUBNODES):
            hint = suggest_choice(event.subnode, started_ids)
            raise CellfedError(f"an event names subnode {event.subnode!r}, which does not take part; {hint}")
        if event.action == "leave" and event.subnode == started_ids[0] and build_method(scenario).pools_rows:
            raise CellfedError(
                f"{event.subnode!r} holds all rows under `{scenario.federation.method}`, "
                f"so it cannot leave in round {event.round}"
            )
        if event.action == "move":
            source.load(started_ids[0] if event.subnode == ALL_SUBNODES else event.subnode, event.surroundings)
    if scenario.radio:
        RadioNetwork(scenario.radio, scenario.seed).validate_subnodes(started_ids, shard_ids)
