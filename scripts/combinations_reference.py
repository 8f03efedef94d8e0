"""Writes docs/combinations.md from the parts' declarations. With --check, fails if that page is out of date."""

import argparse
import sys
from itertools import combinations
from pathlib import Path
from typing import Any

from cellfed.runtime.preflight.parts import list_parts
from cellfed_core.aggregation.compressors import compressors
from cellfed_core.aggregation.requirements import Capability, find_conflicts
from cellfed_core.config.loading import build_scenario

COMBINATIONS_PAGE = Path(__file__).resolve().parent.parent / "docs" / "combinations.md"
INTRODUCTION = """# Combinations

<!-- Written by scripts/combinations_reference.py from the parts in cellfed/runtime/preflight/parts.py. -->

Each part of a run declares the capabilities that it requires, and those that it withholds. A scenario is rejected
before training if one part withholds what another requires. Any number of features combine if each pair of them does.
The notes give one error message for each capability.
"""
Settings = dict[str, Any]
COLUMNS: dict[str, Settings] = {
    "[masks](privacy.md#secure-aggregation)": {"privacy.secure_aggregation": True},
    "[`epsilon`](privacy.md#differential-privacy)": {"privacy.epsilon": 50},
    "[analog sums](radio.md#analog-sums)": {"uplink.access": "analog"},
    "[buffered rounds](radio.md#buffered-rounds)": {"federation.timing": "buffered"},
    "[several cells](cells.md)": {"federation.central_nodes": 2},
    "[cell rounds](cells.md#two-tiers-and-the-backhaul)": {"federation.central_nodes": 2, "federation.cell_rounds": 2},
}
ROWS: dict[str, Settings] = COLUMNS | {
    **{
        f"`{name}` uploads": {"uplink.compression": name}
        for name in sorted(compressors.entries)
        if compressors.is_built_in(name)
    },
    "a method that [needs only the sum](methods.md#with-only-the-sum)": {"federation.method": "fedadam"},
    "any other method": {"federation.method": "scaffold"},
    "any aggregator but `mean`": {"federation.aggregator": "median"},
    "`heterofl`, or [a module for each subnode](methods.md#a-module-for-each-subnode)": {
        "federation.method": "heterofl"
    },
    "[the attacks](robustness.md) `alie` and `ipm`": {"attack.kind": "alie"},
    "`federation.quorum`": {"federation.quorum": 2},
    "the direct topology": {"federation.topology": "direct"},
    "`backhaul.sums = false`": {"backhaul.sums": False},
    "`model.alignment`": {"model.alignment": "stretch"},
    "`model.start_from`": {"model.start_from": "previous"},
    "`tests.configured`": {"tests.configured": True},
    "silent test results": {"tests.result": "silent"},
    "`tests.max_switches`": {"tests.max_switches": 1},
    "`tests.on_management_request`": {"tests.on_management_request": True},
    "a threshold rule without `tests.threshold`": {"tests.rule": "threshold"},
    "`stopping.target`": {"stopping.target": 1.0},
    "`stopping.emulated_s`": {"stopping.emulated_s": 1e6},
    "`radio.battery_j`": {"radio.battery_j": 1e6},
    "`uplink.estimate_error`": {"uplink.access": "analog", "uplink.estimate_error": 0.1},
    "`radio.packet_errors`": {"radio.packet_errors": True},
    "`radio.selective_blocks`": {"radio.selective_blocks": True, "radio.resource_blocks": 4},
    "`radio.rate_table`": {"radio.rate_table": "rates.csv"},
    "mobility across cells": {"radio.cells": 2, "radio.mobility": "straight", "radio.mobility_m_per_s": 100},
}


def find_conflict(settings: Settings) -> str:
    """Return the error message for a scenario with a radio and `settings`, or "" if it is accepted."""
    scenario = build_scenario({"data": {"source": "clusters"}, "radio": {}}, settings)
    return next(find_conflicts(list_parts(scenario)), "")


def list_pairs() -> list[tuple[str, str]]:
    """Return each unordered pair of the table once, as (column, row)."""
    return [(column, row) for column, row in combinations(ROWS, 2) if column in COLUMNS]


def format_page() -> str:
    entries, notes = dict[frozenset[str], str](), dict[Capability, str]()
    for column, row in list_pairs():
        entry = "yes"
        if conflict := find_conflict(ROWS[column] | ROWS[row]):
            capability = next(capability for capability in Capability if f" needs {capability.value} " in conflict)
            notes.setdefault(capability, f"{len(notes) + 1}. {conflict}.")
            entry = f"no ({list(notes).index(capability) + 1})"
        entries[frozenset((column, row))] = entry
    table = [["", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
    table += [[row, *(entries.get(frozenset((column, row)), "") for column in COLUMNS)] for row in ROWS]
    return "\n".join([INTRODUCTION, *(f"| {' | '.join(line)} |" for line in table), "", *notes.values(), ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        COMBINATIONS_PAGE.write_text(format_page(), encoding="utf-8")
    elif not COMBINATIONS_PAGE.is_file() or COMBINATIONS_PAGE.read_text(encoding="utf-8") != format_page():
        sys.exit(f"{COMBINATIONS_PAGE} is out of date; run python scripts/combinations_reference.py")


if __name__ == "__main__":
    main()
