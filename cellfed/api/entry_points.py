"""The API entry points `cellfed.simulate` and `cellfed.run`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from cellfed.api.results import Result
from cellfed.api.round_callback import RoundCallback
from cellfed.cli.display import open_progress_display
from cellfed.runtime.divergence import warn_of_divergence
from cellfed.runtime.launcher.cluster import LaunchOptions
from cellfed.runtime.resume.resumption import RunRequest, read_inherited_settings
from cellfed.runtime.runner import launch_run, run_simulation
from cellfed.scenarios import ScenarioLike, get_scenario_name, load_scenario
from cellfed_core.common.registry import load_plugins, plugin_scope
from cellfed_core.config import Scenario
from cellfed_core.config.loading import apply_overrides
from cellfed_core.data.shard import Source
from cellfed_core.errors import CellfedError
from cellfed_core.models import CUSTOM_MODEL, is_built_in_structure, models
from cellfed_core.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from torch import nn

    from cellfed.inference.trained_model import ModelFactory, TrainedModel

SubnodeData: TypeAlias = Mapping[Any, Any]
"""By subnode id: a dataset, or `(features, targets)` with an optional third item of split columns."""
Model: TypeAlias = "ModelFactory | nn.Module | TrainedModel | Mapping[Any, Any]"
OptionalCallable: TypeAlias = Callable[..., Any] | None


class UserInputs(NamedTuple):
    """The arguments of `simulate` and `run` other than settings."""

    model: "Model | None" = None
    data: SubnodeData | None = None
    test_data: SubnodeData | None = None
    collate: OptionalCallable = None
    loss: OptionalCallable = None
    optimizer: OptionalCallable = None
    schedule: OptionalCallable = None


def simulate(
    scenario: ScenarioLike | None = None,
    *,
    model: "Model | None" = None,
    data: SubnodeData | None = None,
    test_data: SubnodeData | None = None,
    collate: OptionalCallable = None,
    loss: OptionalCallable = None,
    optimizer: OptionalCallable = None,
    schedule: OptionalCallable = None,
    set: Mapping[str, Any] | None = None,
    out: Path | str | None = None,
    progress: bool = False,
    on_round: RoundCallback | None = None,
    resume: bool = False,
) -> Result:
    """Train in this process, on a virtual clock.

    `scenario` is a built-in name, a TOML file or a dict, and `set` overrides its dotted keys. `model` is a torch
    module, a previous run's model, or a function that returns a module and takes nothing or a `Shape`. For a module
    per subnode, it is a dict of those by id, or a function of `(subnode_id, capability)`. `data` gives
    each subnode's id its `(features, targets)` arrays or its torch dataset. A third item, such as `{"time": t}`, holds
    the columns that `data.order_by`, `data.split_by` or `data.keep_together` name. `test_data` gives test rows in the
    same form, and `collate` makes a batch from a list of rows. `loss` takes outputs and targets, `optimizer` the
    trainable parameters, and `schedule` the optimizer. `on_round` is called with each row of rounds.csv, as soon as
    that round's models have been measured.
    """
    with _shorten_tracebacks(), open_progress_display(progress) as display:
        inputs = UserInputs(model, data, test_data, collate, loss, optimizer, schedule)
        settings, source, factory = prepare_inputs(scenario, inputs, _merge_inherited_settings(set or {}, out, resume))
        request = RunRequest(settings, get_scenario_name(scenario), Path(out) if out else None, list(set or {}), resume)
        run_directory = run_simulation(request, display, source, on_round)
    return _report_result_warnings(Result(run_directory.path.resolve(), factory))


def run(
    scenario: ScenarioLike | None = None,
    *,
    model: "Model | None" = None,
    data: SubnodeData | None = None,
    test_data: SubnodeData | None = None,
    collate: OptionalCallable = None,
    loss: OptionalCallable = None,
    optimizer: OptionalCallable = None,
    schedule: OptionalCallable = None,
    set: Mapping[str, Any] | None = None,
    out: Path | str | None = None,
    progress: bool = False,
    on_round: RoundCallback | None = None,
    port: int = 0,
    hosts: int | None = None,
    resume: bool = False,
) -> Result:
    """Train like `simulate`, but with real processes, gRPC and Redis.

    `port` is the central node's port (0 selects a free one), and `hosts` is the number of subnode host processes.
    """
    with _shorten_tracebacks(), open_progress_display(progress) as display:
        inputs = UserInputs(model, data, test_data, collate, loss, optimizer, schedule)
        settings, source, factory = prepare_inputs(scenario, inputs, _merge_inherited_settings(set or {}, out, resume))
        request = RunRequest(settings, get_scenario_name(scenario), Path(out) if out else None, list(set or {}), resume)
        run_directory = launch_run(request, display, LaunchOptions(port, hosts), source, on_round)
    return _report_result_warnings(Result(run_directory.path.resolve(), factory))


def _merge_inherited_settings(overrides: Mapping[str, Any], out: Path | str | None, resume: bool) -> Mapping[str, Any]:
    if not resume:
        return overrides
    return {**read_inherited_settings(RunDirectory.find_existing(Path(out) if out else None)), **overrides}


def _report_result_warnings(result: Result) -> Result:
    warn_of_divergence(result)
    return result


@contextmanager
def _shorten_tracebacks() -> Iterator[None]:
    """Drop the nodes' frames from a `CellfedError`; its message already names the cause and the user's source lines."""
    try:
        yield
    except CellfedError as error:
        raise CellfedError(str(error)) from None


def prepare_inputs(
    scenario: ScenarioLike | None, inputs: UserInputs, overrides: Mapping[str, Any]
) -> "tuple[Scenario, Source | None, ModelFactory | None]":
    """Load `scenario` with `overrides` and `inputs`; return the settings, the data source and the model factory."""
    if scenario is None and inputs.data is None:
        raise CellfedError("pass a scenario, or data for each subnode")
    if inputs.data is None and (inputs.test_data is not None or inputs.collate):
        raise CellfedError("test_data and collate require data; for files, set data.test_path")
    if inputs.data is not None:
        overrides = {**overrides, "data.source": "table", "data.path": None}
    # Override before loading, or the scenario would get the defaults for a built-in network and SGD.
    if inputs.model is not None:
        overrides = {**overrides, "model.structure": CUSTOM_MODEL}
    if any(argument is not None for argument in (inputs.loss, inputs.optimizer, inputs.schedule)):
        from cellfed.api.inputs.custom_training import build_training_settings

        overrides = {**overrides, **build_training_settings(inputs.loss, inputs.optimizer, inputs.schedule)}
    settings = load_scenario(scenario or {}, overrides)
    if all(argument is None for argument in inputs):
        return settings, None, None
    with plugin_scope(settings.plugins):
        load_plugins(settings.plugins)
        return _apply_user_inputs(settings, inputs)


def _apply_user_inputs(settings: Scenario, inputs: UserInputs) -> "tuple[Scenario, Source | None, ModelFactory | None]":
    from cellfed.api.inputs.custom_model import CustomModel, to_model_factory
    from cellfed.api.inputs.source import build_provided_source

    task = settings.data.task if "task" in settings.data.model_fields_set else None
    overrides, factory, model = dict[str, Any](), None, None
    if inputs.model is not None:
        models.entries[CUSTOM_MODEL] = factory = to_model_factory(inputs.model)
    if not is_built_in_structure(structure := settings.model.structure):
        model = CustomModel(models[structure])
        if settings.data.scaling == "auto" and not settings.data.scaling_from:
            overrides |= model.resolve_auto_scaling(has_provided_data=inputs.data is not None)
    settings = apply_overrides(settings, overrides)
    if inputs.data is None:
        return settings, None, factory
    return *build_provided_source(settings, inputs.data, inputs.test_data, inputs.collate, model, task), factory
