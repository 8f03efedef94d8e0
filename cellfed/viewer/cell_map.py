"""Builds the data for the viewer's cell map."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from cellfed.traces.cells import SubnodePosition, read_positions
from cellfed.traces.curves import subsample_stages
from cellfed.traces.reader import TraceFile
from cellfed.traces.records import sort_naturally
from cellfed.traces.statistics import TraceStatistics
from cellfed.viewer.learning import Document

MAX_MAPPED_SUBNODES = 1000
MAX_TRAILED_SUBNODES, TRAIL_ROUNDS = 64, 2
"""With at most MAX_TRAILED_SUBNODES subnodes, each is drawn with a trail over TRAIL_ROUNDS rounds."""
MAX_PATH_POINTS = 100
MAX_LISTED_HANDOVERS = 200


def build_cell_map(
    trace: TraceFile, trace_statistics: TraceStatistics, round_number: int, selected_id: str | None
) -> Document | None:
    """Return the map of `round_number`, or None if `trace` has no positions.

    If `selected_id` is set, that subnode's full trajectory is included and only its handovers are listed.
    """
    from cellfed_core.radio.geometry import compute_site_positions

    history = trace_statistics.cells
    if not history.grid:
        return None
    lost_cells = history.get_lost_cells(round_number)
    # A subnode that re-establishes after the last aggregation is a member only from the next stage.
    arrived_ids = {
        row["subnode"] for row in history.handovers if (row["round"], row["outcome"]) == (round_number, "completed")
    }
    positions = {
        subnode_id: position
        for subnode_id, position in read_positions(trace, history.get_position_offsets(round_number)).items()
        # The members of a cell lost in this round have not yet attached to another.
        if subnode_id in arrived_ids
        or trace_statistics.histories[subnode_id].is_member_in_stage(round_number - (position.cell in lost_cells))
    }
    subnode_ids = [
        subnode_id
        for index, subnode_id in enumerate(sort_naturally(positions))
        if index < MAX_MAPPED_SUBNODES or subnode_id == selected_id
    ]
    trailed_ids = subnode_ids if len(subnode_ids) <= MAX_TRAILED_SUBNODES else []
    trail_rounds = range(max(1, round_number - TRAIL_ROUNDS), round_number + 1)
    trails = _read_trajectories(trace, trace_statistics, trailed_ids, trail_rounds)
    path_stages = subsample_stages(range(1, round_number + 1), MAX_PATH_POINTS)
    trails |= _read_trajectories(trace, trace_statistics, [selected_id] if selected_id else [], path_stages)
    past_handovers = [handover for handover in history.handovers if handover["stage"] <= round_number]
    completed_handovers = {
        handover["subnode"]: handover
        for handover in past_handovers
        if handover["stage"] == round_number and handover["outcome"] == "completed"
    }
    listed_handovers = [handover for handover in past_handovers if selected_id in (None, handover["subnode"])]
    sites = [complex(*site) for site in history.layout.get("sites", ())]
    return {
        **{key: history.layout[key] for key in ("azimuths_deg", "coverage") if key in history.layout},
        "radius_m": history.grid[1],
        "bounds": history.bounds,
        "sites": _build_site_documents(sites or compute_site_positions(*history.grid).tolist(), positions, lost_cells),
        "members": len(positions),
        "subnodes": [
            {
                "id": subnode_id,
                **positions[subnode_id]._asdict(),
                "type": trace_statistics.histories[subnode_id].get_type_in_round(round_number),
                "came_from": completed_handovers[subnode_id]["source"] if subnode_id in completed_handovers else None,
                "trail": trails.get(subnode_id, []),
            }
            for subnode_id in subnode_ids
        ],
        "handovers": listed_handovers[::-1][:MAX_LISTED_HANDOVERS],
        "handover_count": len(listed_handovers),
    }


def _build_site_documents(
    points: Sequence[complex], positions: Mapping[str, SubnodePosition], lost_cells: set[int]
) -> list[Document]:
    sinrs_db: dict[int, list[float]] = defaultdict(list)
    for position in positions.values():
        sinrs_db[position.cell].append(position.sinr_db)
    return [
        {
            "cell": cell,
            "x_m": point.real,
            "y_m": point.imag,
            "is_lost": cell in lost_cells,
            "members": len(sinrs_db[cell]),
            "median_sinr_db": statistics.median(sinrs_db[cell]) if sinrs_db[cell] else None,
            "worst_sinr_db": min(sinrs_db[cell], default=None),
        }
        for cell, point in enumerate(points)
    ]


def _read_trajectories(
    trace: TraceFile, trace_statistics: TraceStatistics, subnode_ids: Sequence[str], rounds: Sequence[int]
) -> dict[str, list[tuple[float, float]]]:
    trajectories: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for offsets in dict.fromkeys(map(trace_statistics.cells.get_position_offsets, rounds)) if subnode_ids else ():
        positions = read_positions(trace, offsets)
        for subnode_id in filter(positions.__contains__, subnode_ids):
            trajectories[subnode_id].append((positions[subnode_id].x_m, positions[subnode_id].y_m))
    return trajectories
