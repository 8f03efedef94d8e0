"""Reads and writes scenario files."""

import difflib
import logging
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel, ValidationError

from cellfed_core.config import Scenario
from cellfed_core.config.nesting import parse_toml, require_bounded_nesting, split_key
from cellfed_core.config.schema.learning import OPTIMIZER_SETTINGS, Training
from cellfed_core.config.schema.radio_presets import RADIO_PRESETS
from cellfed_core.config.task_defaults import remove_training_settings
from cellfed_core.errors import CellfedError, suggest_choice
from cellfed_core.storage.formats import FORMAT_VERSION, validate_format_version
from cellfed_core.storage.migrations.scenario import upgrade_scenario
from cellfed_core.storage.run_directory import RunDirectory

log = logging.getLogger("cellfed")

MAX_FILE_BYTES = 4 * 2**20


def read_scenario(path: Path, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Read the scenario file at `path` and apply `overrides`, whose keys are dotted setting names.

    Paths in the file are relative to the file; paths in `overrides` are relative to the working directory.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise CellfedError(f"{path} is larger than the {MAX_FILE_BYTES >> 20} MiB that a scenario may be")
    try:
        settings = parse_toml(path.read_text(encoding="utf-8-sig"), str(path))
    except (ValueError, RecursionError) as error:
        raise CellfedError(f"{path} is not a TOML file in UTF-8: {error}") from None
    validate_format_version(version := settings.pop("format_version", FORMAT_VERSION), path)
    run_directory = RunDirectory(path.parent)
    is_stored_by_run = path == run_directory.scenario and run_directory.trace.exists()
    settings = upgrade_scenario(settings, int(version), is_stored_by_run)
    return build_scenario(_resolve_paths(settings, path.parent), overrides)


def build_scenario(settings: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Validate the nested `settings` with the dotted `overrides` applied. Raise CellfedError if they are invalid."""
    merged = dict(settings)
    # The settings may be a dump that states every default, so a preset that is an override must replace them.
    preset = RADIO_PRESETS.get(str((overrides or {}).get("radio.preset")), {})
    for key, value in {**{f"radio.{name}": value for name, value in preset.items()}, **(overrides or {})}.items():
        merged = _replace_setting(merged, split_key(key), value)
        for option, name in OPTIMIZER_SETTINGS.items():  # the option would otherwise take precedence over the override
            if key == f"training.{name}" and option in _get_optimizer_options(merged):
                merged = _replace_setting(merged, ["training", "optimizer_options", option], value)
    require_bounded_nesting(merged, "the scenario")
    try:
        scenario = Scenario.model_validate(_resolve_paths(merged, Path.cwd()))
    except ValidationError as error:
        # A misspelt key also causes a "missing" error, so report the unknown key first.
        primary_error = min(error.errors(), key=lambda error_details: error_details["type"] != "extra_forbidden")
        raise CellfedError(_format_validation_error(primary_error)) from None
    _reject_booleans_as_numbers(merged, validated := scenario.model_dump())
    _require_64_bit_integers(validated)
    _warn_of_replaced_settings(settings)
    return scenario


def apply_overrides(scenario: Scenario, overrides: Mapping[str, Any]) -> Scenario:
    """Return a validated copy of `scenario` with the dotted `overrides` applied.

    If `scenario` has the auto-tuned defaults, they are derived again, unless `overrides` sets `training.auto_tune`.
    """
    settings = scenario.model_dump(exclude_none=True)
    if scenario.training.auto_tune and "training.auto_tune" not in overrides:
        unset = remove_training_settings(settings)
        rederived = Scenario.model_validate(unset)
        settings = unset if (rederived.model, rederived.training) == (scenario.model, scenario.training) else settings
    return build_scenario(settings, overrides)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `assignments` of the form `KEY=VALUE` into overrides. A value that is not valid TOML is a string."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, separator, text = (token.strip() for token in assignment.partition("="))
        if not separator:
            raise CellfedError(f"expected KEY=VALUE, got {assignment!r}")
        try:
            value = parse_toml(f"value = {text}", f"the value of {key:.60}")["value"]
        except (ValueError, RecursionError):
            value = text
        if overrides.get(key, value) != value:
            log.warning("%.60r is set more than once; the last value, %.60r, applies.", key, value)
        overrides[key] = value
    return overrides


def format_scenario(scenario: Scenario) -> str:
    """Return `scenario` as TOML in the current format version."""
    return tomli_w.dumps({"format_version": FORMAT_VERSION, **scenario.model_dump(exclude_none=True)})


def _get_optimizer_options(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    training = settings.get("training")
    options = training.get("optimizer_options") if isinstance(training, Mapping) else None
    return options if isinstance(options, Mapping) else {}


def _warn_of_replaced_settings(settings: Mapping[str, Any]) -> None:
    """Log a warning for each setting of `[training]` that conflicts with its key in `optimizer_options`."""
    options = _get_optimizer_options(settings)
    for option, name in OPTIMIZER_SETTINGS.items():
        default = Training.model_fields[name].default
        if option in options and settings["training"].get(name, default) not in (default, options[option]):
            log.warning("training.%s has no effect with training.optimizer_options.%s.", name, option)


def _replace_setting(settings: Any, keys: list[str], value: Any) -> dict[str, Any]:
    """Return a copy of `settings` with `value` at the path `keys`. None or "" removes the setting."""
    table = dict(settings) if isinstance(settings, Mapping) else {}
    if len(keys) > 1:
        table[keys[0]] = _replace_setting(table.get(keys[0]), keys[1:], value)
    elif value is None or value == "":
        table.pop(keys[0], None)
    else:
        table[keys[0]] = value
    return table


def _reject_booleans_as_numbers(provided: Any, validated: Any, key: str = "") -> None:
    """Raise CellfedError if a boolean in `provided` became a number in `validated`.

    pydantic coerces `tests.every = true` to 1, and its strict mode would also reject tuples and NumPy integers.
    """
    if isinstance(provided, bool) and not isinstance(validated, bool):
        raise CellfedError(f"{key} = {str(provided).lower()}: it should be a number")
    if isinstance(provided, Mapping):
        for name in filter(validated.__contains__, provided):
            _reject_booleans_as_numbers(provided[name], validated[name], f"{key}.{name}".removeprefix("."))
    elif isinstance(provided, list):
        for item, validated_item in zip(provided, validated, strict=True):
            _reject_booleans_as_numbers(item, validated_item, key)


def _require_64_bit_integers(value: Any, key: str = "") -> None:
    """Raise CellfedError if `value` contains an integer wider than 64 bits, which the JSON documents cannot store."""
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise CellfedError(f"{key} does not fit in a 64-bit integer")
    if isinstance(value, Mapping):
        for name, item in value.items():
            _require_64_bit_integers(item, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list | tuple):
        for item in value:
            _require_64_bit_integers(item, key)


def _resolve_paths(settings: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    def resolve_path(path: Any) -> Any:
        return str((base_directory / Path(path).expanduser()).resolve()) if isinstance(path, str) else path

    path_settings = {
        "model": ("start_from",),
        "data": ("path", "test_path", "scaling_from"),
        "radio": ("rate_table", "drive_test", "position_table", "gain_map"),
    }
    for section, key in ((section, key) for section, keys in path_settings.items() for key in keys):
        if isinstance(settings.get(section), Mapping) and key in settings[section]:
            settings = _replace_setting(settings, [section, key], resolve_path(settings[section][key]))
    if isinstance(settings.get("plugins"), list):
        settings = {**settings, "plugins": [resolve_path(path) for path in settings["plugins"]]}
    return settings


def collect_sections(model: type[BaseModel] = Scenario, prefix: str = "") -> dict[str, type[BaseModel]]:
    """Return the schema of `model` and of each nested table, by dotted key prefix, starting from `prefix`."""
    models_by_prefix = {prefix: model}
    for name, field in model.model_fields.items():
        for annotation in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(annotation, type) and issubclass(annotation, BaseModel):
                models_by_prefix |= collect_sections(annotation, f"{prefix}{name}.")
    return models_by_prefix


def _suggest_setting(key: str) -> str:
    """Return a hint for the unknown `key`, preferring a similar name in its table to the same name in another table."""
    tables, name = collect_sections(), key.rpartition(".")[2]
    prefix = key.removesuffix(name)
    siblings = tables[prefix].model_fields if prefix in tables else {}
    candidates = [prefix + close_match for close_match in difflib.get_close_matches(name, siblings, n=1, cutoff=0.85)]
    candidates += [table_prefix + name for table_prefix, model in tables.items() if name in model.model_fields]
    # Rank "methods" last: the key `method` usually means `federation.method`.
    candidates.sort(key=lambda candidate: candidate == "methods")
    known_keys = (
        table_prefix + candidate for table_prefix, model in tables.items() for candidate in model.model_fields
    )
    return f"did you mean {candidates[0]!r}?" if candidates else suggest_choice(key, known_keys)


def _format_validation_error(error_details: Mapping[str, Any]) -> str:
    key = ".".join(part for part in error_details["loc"] if isinstance(part, str))
    if error_details["type"] == "extra_forbidden":
        return f"unknown setting {key!r}; {_suggest_setting(key)}"
    if error_details["type"] == "missing":
        return f"the scenario needs {key!r}"
    if error_details["type"] == "value_error":
        return f"{key}: {error_details['ctx']['error']}".removeprefix(": ")
    return f"{key} = {error_details['input']!r:.80}: {error_details['msg'].replace('Input', 'it', 1)}"
