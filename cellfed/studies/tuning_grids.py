"""The hyperparameter grids with which a method is tuned in a comparison."""

from collections.abc import Collection
from functools import reduce

from cellfed.studies.tuning import Grids
from cellfed_core.config import Scenario
from cellfed_core.config.loading import apply_overrides, build_scenario
from cellfed_core.errors import CellfedError
from cellfed_core.methods.registry import build_method, methods

MOMENTUM_KEY = "federation.server_momentum"


def build_tuning_grids(scenario: Scenario, overridden_keys: Collection[str]) -> Grids:
    """Return the candidate values for the method of `scenario`, by dotted key.

    Settings in `overridden_keys`, and those that differ from their defaults, are not tuned.
    """
    name, method = scenario.federation.method, build_method(scenario)
    grids = {key if "." in key else f"methods.{name}.{key}": values for key, values in method.tuned.items()}
    if method.model_type != "local" and MOMENTUM_KEY not in grids:
        default_momentum = methods["adaptive"].server_momentum
        # Momentum is unverified for a custom method, so 0 is also evaluated.
        grids[MOMENTUM_KEY] = (
            [default_momentum] if methods.is_built_in(name) else list({0.0, default_momentum, method.server_momentum})
        )
    for key, values in grids.items():
        if not isinstance(values, tuple | list) or not values or not all(isinstance(v, int | float) for v in values):
            raise CellfedError(f"`tuned` of method {name!r} needs a list of numbers for {key}")
        for value in values:
            build_method(apply_overrides(scenario, {key: value}))
    return {
        key: sorted(set(values))
        for key, values in grids.items()
        if not _is_user_specified(key, scenario, overridden_keys)
    }


def _is_user_specified(key: str, scenario: Scenario, overridden_keys: Collection[str]) -> bool:
    def get_setting_value(settings: Scenario) -> object:
        return reduce(lambda table, name: (table or {}).get(name, {}), key.split("."), settings.model_dump())

    return key in overridden_keys or get_setting_value(scenario) != get_setting_value(build_scenario({"data": {}}))
