"""The [backhaul] section, and the defaults for multiple central nodes."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from cellfed_core.config.schema.section import Section


class Backhaul(Section):
    """The link between each of [several central nodes](cells.md) and the AI model management node."""

    sums: bool = True
    """If the method allows it, a cell sends only the mean of its uploads. False relays every upload."""
    rate_bps: float = Field(default=1e8, ge=1, le=1e15)
    """The link's bit rate. Like the delay, it applies to emulated time and therefore requires a `[radio]`."""
    delay_s: float = Field(default=0.01, ge=0, le=3600)
    """The link's one-way delay."""


def apply_multi_cell_defaults(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `values` with one radio cell per central node and, by default, mobility across cells."""
    federation, radio = values.get("federation"), values.get("radio")
    central_count = federation.get("central_nodes") if isinstance(federation, Mapping) else None
    if not (isinstance(radio, Mapping) and isinstance(central_count, int) and 1 < central_count <= 1000):
        return values
    cells = {"cells": central_count} if radio.get("cells", 1) == 1 else {}
    return {**values, "radio": {"mobility": "straight", **radio, **cells}}
