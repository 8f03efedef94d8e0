"""Upgrades a scenario file, so that its settings have the same effect as in the version that it states."""

from typing import Any

# In version 1, all other methods ignored federation.server_momentum.
_VERSION_1_MOMENTUM_METHODS = ("adaptive", "individualized", "fedavgm")
# In version 1, these policies had no default for selection.max_wait_rounds.
_VERSION_1_UNBOUNDED_WAIT_POLICIES = ("deadline", "efficiency")
# In version 1, the value 0 meant that these settings of [training] were unset.
_VERSION_1_ZERO_AS_UNSET = ("momentum", "weight_decay")
_VERSION_1_DATA_DEFAULTS = {"scaling": "pooled", "split": "random", "coordinates": "plain", "exact_names": True}


def upgrade_scenario(settings: dict[str, Any], format_version: int, is_stored_by_run: bool) -> dict[str, Any]:
    """Convert the parsed `settings` from `format_version` to the current format in place, and return them.

    `is_stored_by_run` is True for the copy in a run directory, and False for a file that a user wrote.
    """
    if format_version < 2:
        _convert_version_1(settings)
    if format_version < 3 and is_stored_by_run and isinstance(settings.get("data"), dict):
        # These runs treated every label as a class. A user's file starts a new run, and gets the current default.
        settings["data"].setdefault("ignore_labels", False)
    federation = settings.get("federation")
    is_trimmed = isinstance(federation, dict) and federation.get("aggregator") == "trimmed_mean"
    if format_version < 3 and is_stored_by_run and is_trimmed:
        settings["federation"].setdefault("trim_fraction", 0.1)  # the fixed fraction of these runs
    return settings


def _convert_version_1(settings: dict[str, Any]) -> None:
    federation, selection = settings.get("federation"), settings.get("selection")
    if isinstance(federation, dict) and federation.get("method", "adaptive") not in _VERSION_1_MOMENTUM_METHODS:
        federation.pop("server_momentum", None)
    if isinstance(settings.get("data"), dict):
        settings["data"] = _VERSION_1_DATA_DEFAULTS | settings["data"]
    if isinstance(selection, dict) and selection.get("policy") in _VERSION_1_UNBOUNDED_WAIT_POLICIES:
        selection["max_wait_rounds"] = selection.get("max_wait_rounds") or 0
    if isinstance(training := settings.get("training"), dict):
        settings["training"] = {
            key: value for key, value in training.items() if value or key not in _VERSION_1_ZERO_AS_UNSET
        }
    if isinstance(tests := settings.get("tests"), dict):
        settings["tests"] = {"min_rounds": 0, "prior_rows": 0} | tests
