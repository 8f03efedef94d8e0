"""The history of subnode positions, active cells and handovers."""

from collections import defaultdict
from typing import Any, NamedTuple

from cellfed.traces.describe import describe_record
from cellfed.traces.history import ChangeLog
from cellfed.traces.reader import TraceFile
from cellfed.traces.records import Record

CELL_EVENTS = ("Positions", "Handover", "CellLost", "CellJoined")


class SubnodePosition(NamedTuple):
    """A subnode's serving cell, coordinates and link quality."""

    cell: int
    x_m: float
    y_m: float
    received_dbm: float
    sinr_db: float


class CellHistory:
    """The cell events of a trace. For Positions records, only the byte offsets are stored."""

    def __init__(self) -> None:
        self.grid: tuple[int, float] | None = None
        """The number of cells, and their radius in metres."""
        self.layout: dict[str, Any] = {}
        """With sectors or a gain map, the `sites`, and their `azimuths_deg` or `coverage`."""
        self.bounds: list[tuple[float, float]] = []
        """Two opposite corners of the bounding box of all positions read so far."""
        self.handovers: list[dict[str, Any]] = []
        self._positions: dict[str, ChangeLog[int]] = defaultdict(ChangeLog)
        self._is_live: dict[int, ChangeLog[bool]] = defaultdict(ChangeLog)

    def add_record(self, offset: int, record: Record, stage: int) -> None:
        """Add the cell event `record`, which is at byte `offset` and belongs to `stage`."""
        name, fields = record["message"], record["fields"]
        if name == "Positions":
            self.grid = fields["cells"], fields["radius_m"]
            self.layout |= {key: fields[key] for key in ("sites", "azimuths_deg", "coverage") if key in fields}
            points = [*self.bounds, *zip(fields["x_m"], fields["y_m"], strict=True)]
            self.bounds = [
                (extremum(x for x, _ in points), extremum(y for _, y in points)) for extremum in (min, max) if points
            ]
            self._positions[record["source"]].set_value(record["round"], offset)
        elif name == "Handover":
            occurrence = {"stage": stage, "round": record["round"], "subnode": record["destinations"][0]}
            details = {key: fields[key] for key in ("source", "target", "outcome")}
            self.handovers.append(occurrence | details | {"text": describe_record(record)})
        else:
            self._is_live[fields["cell"]].set_value(record["round"], name == "CellJoined")

    def discard_after(self, last_stage: int) -> None:
        """Discard all events after `last_stage`."""
        self.handovers = [handover for handover in self.handovers if handover["stage"] <= last_stage]
        change_logs: list[ChangeLog[Any]] = [*self._positions.values(), *self._is_live.values()]
        for changes in change_logs:
            changes.discard_after(last_stage)

    def get_lost_cells(self, round_number: int) -> set[int]:
        """Return the cells that are down in `round_number`."""
        entries = self._is_live.items()
        return {cell for cell, changes in entries if (entry := changes.get_entry(round_number)) and not entry[1]}

    def get_position_offsets(self, round_number: int) -> tuple[int, ...]:
        """Return the sorted offsets of each central node's last Positions record up to `round_number`."""
        positions = (entry[1] for changes in self._positions.values() if (entry := changes.get_entry(round_number)))
        return tuple(sorted(positions))


def read_positions(trace: TraceFile, offsets: tuple[int, ...]) -> dict[str, SubnodePosition]:
    """Return each subnode's position from the records of `trace` at `offsets`. Later records take precedence."""
    positions: dict[str, SubnodePosition] = {}
    for offset in offsets:
        fields = trace.read_record(offset)["fields"]
        columns = (fields[key] for key in ("serving", *SubnodePosition._fields[1:]))
        positions.update(zip(fields["subnodes"], map(SubnodePosition, *columns), strict=True))
    return positions
