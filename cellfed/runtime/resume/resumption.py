"""Compares the requested settings of a resumed run with its stored ones, and reopens its directory."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cellfed_core.config import Scenario
from cellfed_core.config.loading import (
    apply_overrides,
    build_scenario,
    collect_sections,
    format_scenario,
    read_scenario,
)
from cellfed_core.config.schema.learning import Model, Training
from cellfed_core.config.task_defaults import ARCHITECTURE_KEYS, STEP_SIZE_KEYS, apply_task_defaults
from cellfed_core.coordination.stopping import has_finished_last_round
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import RunDirectory, read_document, write_atomically, write_document

# The settings and tables on which no checkpoint depends.
CHANGEABLE_SETTINGS = (
    *("rounds", "selection", "stopping", "tests", "attach", "limits", "simulation", "downlink.multicast"),
    *(f"training.{name}" for name in ("learning_rate", "iterations", "epochs", "batch_size", "clip_norm", "device")),
    *(f"federation.{name}" for name in ("quorum", "deadline_s", "min_round_s", "measure_every")),
    *(f"lifecycle.{name}" for name in ("last_round", "interval_s", "history_rounds")),
    *(f"lifecycle.{name}_factor" for name in ("drift", "obsolete", "growth")),
    *("training.autocast", "federation.cell_capacity", "backhaul.rate_bps", "backhaul.delay_s"),
    *("federation.fedprox_mu", "federation.ditto_mu", "personalization.mu"),
)
# Under `privacy.epsilon` these must be declared, whereas a stored run may have inferred them from its rows.
DECLARED_UNDER_EPSILON = ("data.categories", "data.coordinates")
SWITCH_DEFAULTS = (
    "data.scaling",
    *(f"model.{name}" for name in ARCHITECTURE_KEYS),
    *(f"training.{name}" for name in STEP_SIZE_KEYS),
)
STOPPING_SETTINGS = {
    "target": "stopping.target",
    "plateau": "stopping.plateau_rounds",
    "movement": "stopping.movement",
    "time": "stopping.emulated_s",
    "battery": "radio.battery_j",
}


@dataclass(frozen=True)
class RunRequest:
    """The scenario, name and output directory that the user requested for a run."""

    scenario: Scenario
    name: str
    out: Path | None = None
    overridden: Collection[str] = ()
    """The keys that were set on top of the scenario's file."""
    resume: bool = False

    def save_settings(self, directory: RunDirectory) -> None:
        """Save the settings and overridden keys, to distinguish a later file edit from an omitted override."""
        settings = self.scenario.model_dump(mode="json", exclude_none=True)
        directory.checkpoint.mkdir(exist_ok=True)
        write_document(_get_request_path(directory), {"settings": settings, "overridden": list(self.overridden)})


@dataclass(frozen=True)
class Resumption:
    """The validated changes with which a stored run is resumed."""

    directory: RunDirectory
    scenario: Scenario
    """The stored settings with `changed` applied."""
    changed: Mapping[str, tuple[Any, Any]]
    request: RunRequest
    """The request, including the previous overrides that still apply."""
    is_complete: bool = False
    """True if the run has finished and the request does not extend it."""

    def reopen_run_directory(self) -> RunDirectory:
        """Write the changed settings and reopen the checkpoint. Call only after the scenario has passed every check."""
        from cellfed_core.coordination.checkpoint import reopen_run
        from cellfed_core.coordination.reports.previous_models import archive_summary

        with self.directory.hold_lock():
            if self.changed:
                write_atomically(self.directory.scenario, format_scenario(self.scenario).encode())
                self.request.save_settings(self.directory)
            if self.changed or self.directory.summary.exists():
                reopen_run(self.directory, self.changed)
                archive_summary(self.directory)
        return self.directory


def plan_resumption(request: RunRequest, log_line: Callable[[str], None]) -> Resumption:
    """Validate `request` against the stored run, whose settings persist, so that overrides need not be repeated."""
    from cellfed_core.coordination.checkpoint import read_finished_round_count

    directory = RunDirectory.find_existing(request.out)
    if directory.is_live():
        raise CellfedError(f"{directory.path} is still running")
    if inherited := read_inherited_settings(directory, request.overridden):
        request = replace(request, scenario=apply_overrides(request.scenario, inherited))
    stored, requested = read_scenario(directory.scenario), request.scenario
    if (requested.data.source, requested.data.task) != (stored.data.source, stored.data.task):
        raise CellfedError(f"{directory.path} is a run of another scenario")
    differing = diff_settings(stored, requested)
    requested_keys = [key for key in differing if _overlaps_any(key, request.overridden)]
    if has_record := _get_request_path(directory).exists():
        previous_scenario, request = _merge_previous_overrides(directory, request)
        requested_keys += [key for key in diff_settings(previous_scenario, request.scenario) if key in differing]
    changed = {key: differing[key] for key in requested_keys}
    for key, (old_value, new_value) in changed.items():
        if not _may_change(key, stored):
            old_value, new_value = _format_value(old_value), _format_value(new_value)
            raise CellfedError(
                f"{key} cannot change when a run is resumed: it is {old_value} in {directory.scenario}, not {new_value}"
            )
    new_values = {key: new_value for key, (_, new_value) in changed.items()}
    # Restating `auto_tune` keeps the stored network when an override would select another by default.
    scenario = apply_overrides(stored, {"training.auto_tune": stored.training.auto_tune} | new_values)
    if scenario.rounds < (finished_round_count := read_finished_round_count(directory)) and not scenario.is_continuous:
        raise CellfedError(
            f"{directory.path} has already finished {finished_round_count} rounds, "
            f"so rounds cannot be {scenario.rounds}"
        )
    is_complete = directory.summary.exists() and not _should_continue(directory, scenario, changed)
    if not has_record and (
        retained_keys := [key for key in differing if key not in (*requested_keys, "federation.subnodes")]
    ):
        log_line(f"The run keeps its stored {', '.join(retained_keys)}, as in {directory.scenario}.")
        request = replace(request, scenario=scenario, overridden=sorted({*request.overridden, *differing}))
    return Resumption(directory, scenario, changed, request, is_complete)


def read_inherited_settings(directory: RunDirectory, overridden: Collection[str] = ()) -> dict[str, Any]:
    """Return the stored settings that decide the run's classes and splits, and so apply before its data is read."""
    is_inherited = "data.ignore_labels" not in overridden and not read_scenario(directory.scenario).data.ignore_labels
    return {"data.ignore_labels": False} if is_inherited else {}


def _may_change(key: str, scenario: Scenario) -> bool:
    changeable = (*CHANGEABLE_SETTINGS, *(DECLARED_UNDER_EPSILON if scenario.privacy.epsilon else ()))
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in changeable)


def _should_continue(directory: RunDirectory, scenario: Scenario, changed: Collection[str]) -> bool:
    """Return whether the finished run is to be extended. Raise CellfedError if that is requested but impossible."""
    summary = read_document(directory.summary)
    if not changed and summary["stopped_by"] != "operator":
        return False
    if has_finished_last_round(scenario, summary["rounds"]):
        setting_name = "lifecycle.last_round" if scenario.is_continuous else "rounds"
        raise CellfedError(
            f"{directory.path} has finished its {summary['rounds']} rounds; raise {setting_name} to extend it"
        )
    if summary["stopped_by"] in ("rounds", "budget") and (epsilon := scenario.privacy.epsilon):
        raise CellfedError(
            f"{directory.path} has spent its privacy.epsilon of {epsilon:g}; "
            "a new run can continue with model.start_from and a larger budget for both"
        )
    if (setting := STOPPING_SETTINGS.get(summary["stopped_by"])) and setting not in changed:
        raise CellfedError(f"{directory.path} was ended by {setting}; change that too, to extend it")
    # Version 1 and separately started nodes delete the subnodes' state when training ends, and studies save none.
    if not (directory.checkpoint / "subnodes/identity").exists():
        raise CellfedError(
            f"{directory.path} has no saved subnode state to resume from; start a new run with model.start_from"
        )
    return True


def diff_settings(old: Scenario, new: Scenario) -> dict[str, tuple[Any, Any]]:
    """Return the `old` and `new` values of each setting that differs, by dotted key."""
    before, after = (_flatten_settings(scenario.model_dump(mode="json")) for scenario in (old, new))
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def _merge_previous_overrides(directory: RunDirectory, request: RunRequest) -> tuple[Scenario, RunRequest]:
    """Return the previously requested scenario, and `request` with the previous overrides that it does not repeat."""
    record = read_document(_get_request_path(directory))
    previous_scenario = build_scenario(record["settings"])
    retained_overrides = {
        key: value
        for key, value in _flatten_settings(previous_scenario.model_dump(mode="json")).items()
        if _overlaps_any(key, record["overridden"]) and not _overlaps_any(key, request.overridden)
    }
    overridden = sorted({*record["overridden"], *request.overridden})
    is_switched = any(_overlaps_any(key, overridden) for key in SWITCH_DEFAULTS)
    if is_switched or previous_scenario.training.auto_tune != request.scenario.training.auto_tune:
        old_values, new_values = (
            _flatten_settings(scenario.model_dump(mode="json")) for scenario in (previous_scenario, request.scenario)
        )
        for key, defaults in _get_switched_defaults(previous_scenario).items():
            is_default = new_values[key] in defaults and (is_switched or old_values[key] in defaults)
            if is_default and not _overlaps_any(key, request.overridden):
                retained_overrides[key] = old_values[key]
    resumed_scenario = apply_overrides(request.scenario, retained_overrides)
    return previous_scenario, replace(request, scenario=resumed_scenario, overridden=overridden)


def _get_switched_defaults(scenario: Scenario) -> dict[str, list[Any]]:
    """Return all values of each default that overriding another setting toggles; such a change is not a file edit."""
    data = {"data": {"task": scenario.data.task}}
    tuned_defaults = _flatten_settings(apply_task_defaults(data))
    manual_defaults = _flatten_settings(apply_task_defaults(data | {"training": {"iterations": 1}}))
    base_defaults = _flatten_settings({"model": Model().model_dump(), "training": Training().model_dump()})
    return {
        key: [tuned_defaults[key], manual_defaults.get(key, base_defaults[key]), base_defaults[key]]
        for key in tuned_defaults.keys() & base_defaults.keys()
    }


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        is_table = isinstance(value, Mapping) and f"{prefix}{name}." in collect_sections()
        flat |= _flatten_settings(value, f"{prefix}{name}.") if is_table else {prefix + name: value}
    return flat


def _overlaps_any(key: str, other_keys: Collection[str]) -> bool:
    """Return whether `key` equals one of `other_keys`, contains one as a table, or is contained in one."""
    return any(f"{key}.".startswith(f"{other_key}.") or other_key.startswith(f"{key}.") for other_key in other_keys)


def _format_value(value: Any) -> str:
    return "unset" if value is None else f"{value!r:.80}"


def _get_request_path(directory: RunDirectory) -> Path:
    return directory.checkpoint / "request.json"
