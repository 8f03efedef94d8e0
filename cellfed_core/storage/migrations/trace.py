"""Upgrades the records of a trace.

A resumed run appends records of later versions to its trace, so the first record's version is only the lowest one.
Each conversion therefore leaves a record of a later version unchanged.
"""

import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

RecordUpgrade = Callable[[dict[str, Any]], None]

REMOVED_MESSAGES = ("Mixtures",)
"""Message names that occur only in traces of version 1."""


def build_record_upgrade(format_version: int, scenario_path: Path) -> RecordUpgrade | None:
    """Return a function that upgrades a record in place, or None if a trace of `format_version` needs none."""
    if format_version > 1:
        return None
    return partial(_convert_version_1, is_local_method=_read_method(scenario_path) == "local")


def _convert_version_1(record: dict[str, Any], is_local_method: bool) -> None:
    fields = record["fields"]
    if record["message"] == "FederatedModelDelivery" and "trial" in fields:
        fields["for_test"] = True
        fields.setdefault("header", {})["name"] = fields["trial"].lower()
    if is_local_method and fields.get("type") == "MODEL_TYPE_GLOBAL":  # version 1 has no MODEL_TYPE_LOCAL
        fields["type"] = "MODEL_TYPE_LOCAL"


def _read_method(scenario_path: Path) -> object:
    """Return `federation.method`, or None if it is unreadable, since a trace also opens without its scenario."""
    try:
        return tomllib.loads(scenario_path.read_text(encoding="utf-8-sig"))["federation"]["method"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
