"""The coordinator's interface to the cells."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from cellfed_core.coordination.backhaul import Report
from cellfed_core.protocol import pb

WaitingCallback = Callable[[str], None]
"""Receives a description of what the run is waiting for."""
Cohort = Mapping[str, int]
"""The cell of each subnode in a set, by subnode id."""


class CellClient(Protocol):
    """Reaches the cells of a run, by local calls or over the backhaul."""

    @property
    def measurement_failures(self) -> Mapping[str, str]:
        """The reason why the latest measurement failed, by subnode id."""

    async def start_federation(self, report_waiting: WaitingCallback) -> bool:
        """Initialize a new federation and return True, or wait for a resumed one's members and return False."""

    async def open_round(self) -> None:
        """Apply the round's membership events. Called once per round, regardless of repeats."""

    async def await_quorum(self, quorum: int, report_waiting: WaitingCallback) -> bool:
        """Admit ready subnodes until `quorum` are active. Return False if the operator stops the run first."""

    async def run_step(
        self,
        step: pb.CellStep.ValueType,
        *,
        fields_by_cell: Mapping[int, Mapping[str, Any]] | None = None,
        **fields: Any,
    ) -> dict[int, Report]:
        """Run `step` with the CellCommand `fields` in every cell, and return the connected cells' reports."""

    async def end_rounds(self) -> None: ...

    async def close(self) -> None: ...


def split_by_cell(cohort: Cohort) -> dict[int, list[str]]:
    """Return the subnode ids of `cohort` by cell."""
    ids_by_cell = defaultdict[int, list[str]](list)
    for subnode, cell in cohort.items():
        ids_by_cell[cell].append(subnode)
    return ids_by_cell


def select_switches(priorities: Mapping[str, float], max_count: int | None) -> list[str]:
    """Return the `max_count` subnode ids with the highest `priorities`, or all of them if it is None."""
    return sorted(priorities, key=lambda subnode: (-priorities[subnode], subnode))[:max_count]


def format_quorum_shortfall(missing_count: int, quorum: int) -> str:
    """Return the waiting message for `missing_count` subnodes fewer than `quorum`."""
    return f"{missing_count} more of the {quorum} subnodes that a round needs (federation.quorum)"
