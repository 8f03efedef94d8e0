"""The method registry, and construction of a method from its scenario settings."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from types import MappingProxyType
from typing import Any, ClassVar, get_origin, get_type_hints

from pydantic import ValidationError, create_model

from cellfed_core.common.registry import Registry
from cellfed_core.config import Scenario, SubnodeSettings
from cellfed_core.config.schema.section import Section
from cellfed_core.errors import CellfedError, suggest_choice
from cellfed_core.methods.method import Method, TestedMethod
from cellfed_core.protocol.model_types import MODEL_TYPES_BY_NAME

HOOKS = (
    "send", "train", "aggregate", "model", "finish", "catch_up", "kept_layers", "check", "candidate", "send_trials",
    "choose_sizes",
)  # fmt: skip
FLOWER_HOOKS = {"fit": "train", "configure_fit": "send", "aggregate_fit": "aggregate", "aggregate_train": "aggregate"}

methods: Registry[type[Method]] = Registry("method", normalize_name=str.lower, package="cellfed.methods")


def build_method(settings: SubnodeSettings) -> Method:
    """Build the method that `settings` names, or its summed form if only the sum of uploads is available."""
    table = settings.methods.get(name := settings.federation.method, {})
    method = configure_method(name, table)
    if not settings.sum_only_setting:
        return method
    summed_class = _get_summed_form(type(method))
    summed_fields = _build_settings_schema(summed_class).model_fields  # type: ignore[arg-type]
    return _instantiate_method(summed_class, name, {key: value for key, value in table.items() if key in summed_fields})


def configure_method(name: str, table: Mapping[str, Any]) -> Method:
    """Build method `name` with the settings in `table`, ignoring those that only its summed form reads."""
    method_class = methods[name]
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise CellfedError(f"method {name!r} must be a subclass of cellfed.Method")
    summed_class = _get_summed_form(method_class)
    summed_only_fields = (
        _build_settings_schema(summed_class).model_fields.keys()  # type: ignore[arg-type]
        - _build_settings_schema(method_class).model_fields.keys()  # type: ignore[arg-type]
    )
    method_options = {key: value for key, value in table.items() if key not in summed_only_fields}
    return _instantiate_method(method_class, name, method_options)


def _get_summed_form(method_class: type[Method]) -> type[Method]:
    """Return the `summed_form` of `method_class` itself, or else `method_class`; a parent's would lack its changes."""
    return vars(method_class).get("summed_form") or method_class


def _instantiate_method(method_class: type[Method], name: str, table: Mapping[str, Any]) -> Method:
    schema = _build_settings_schema(method_class)  # type: ignore[arg-type]
    for key in table.keys() - schema.model_fields.keys():
        if schema.model_fields:
            hint = suggest_choice(key, schema.model_fields)
        else:
            hint = "it has none there; see docs/methods.md"
        raise CellfedError(f"unknown setting 'methods.{name}.{key}'; {hint}")
    try:
        values = schema.model_validate(table, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = "it must be set" if problem["type"] == "missing" else problem["msg"].replace("Input", "it", 1)
        raise CellfedError(f"methods.{name}.{problem['loc'][0]}: {cause}") from None
    method = method_class()
    vars(method).update({name: _freeze_value(value) for name, value in values})
    return method


def validate_method_definition(name: str, scenario: Scenario) -> None:
    """Raise CellfedError for mistakes in method `name`, such as a misspelt hook that would silently run FedAvg."""
    method_class = type(method := build_method(scenario))
    default_hooks = [
        hook
        for hook in HOOKS
        if getattr(method_class, hook, None) is getattr(TestedMethod, hook) or not hasattr(method_class, hook)
    ]
    for attribute in (
        member for member in dir(method_class) if not hasattr(TestedMethod, member) and not member.startswith("_")
    ):
        similar_hooks = (
            [FLOWER_HOOKS[attribute]] if attribute in FLOWER_HOOKS else get_close_matches(attribute, HOOKS, 1, 0.8)
        )
        if similar_hooks and similar_hooks[0] in default_hooks and callable(getattr(method_class, attribute)):
            raise CellfedError(
                f"method {name!r} has `{attribute}`, which nothing calls; did you mean `{similar_hooks[0]}`?"
            )
    if method.model_type not in MODEL_TYPES_BY_NAME:
        raise CellfedError(
            f"method {name!r} has model_type {method.model_type!r}; choose from {', '.join(MODEL_TYPES_BY_NAME)}"
        )
    if isinstance(method.kept_layers(scenario), str):
        raise CellfedError(f"`kept_layers` of method {name!r} must return a list of names")
    method.check(scenario)


def _freeze_value(value: object) -> object:
    if isinstance(value, dict):
        return MappingProxyType(value)
    return tuple(value) if isinstance(value, list) else frozenset(value) if isinstance(value, set) else value


@lru_cache(maxsize=32)
def _build_settings_schema(method_class: type[Method]) -> type[Section]:
    """Build a settings model from the annotated, numeric and string attributes of `method_class`."""
    hints = get_type_hints(method_class, include_extras=True)
    constants = {name: getattr(method_class, name) for name in dir(method_class) if name not in hints}
    hints |= {name: type(value) for name, value in constants.items() if isinstance(value, int | float | str)}
    fields: dict[str, Any] = {
        name: (hint, getattr(method_class, name, ...))
        for name, hint in hints.items()
        if not (name.startswith("_") or hasattr(TestedMethod, name) or get_origin(hint) is ClassVar)
    }
    return create_model(method_class.__name__, __base__=Section, **fields)
