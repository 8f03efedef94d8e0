"""Learning curves: the rows of rounds.csv, and each subnode's measurements from the trace."""

import csv
import math
import statistics
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from cellfed.traces.history import SubnodeHistory
from cellfed.traces.statistics import TraceStatistics
from cellfed_core.errors import CellfedError
from cellfed_core.storage.run_directory import RunDirectory, read_complete_lines

MAX_POINTS = 200

CurvePoint = tuple[int, float | None, str]
"""The start stage, the value (None if it is not finite) and the type of the measured model."""


class LatestValue(NamedTuple):
    """A measurement, and the stage from which it is valid."""

    start_stage: int
    value: float


def read_round_rows(run_directory: RunDirectory, after_round: int = 0) -> list[dict[str, Any]]:
    """Return the complete rows of rounds.csv in `run_directory` after `after_round`. Empty cells are None."""
    lines = read_complete_lines(run_directory.rounds)
    try:
        start = bisect_right(lines, after_round, 1, key=lambda line: int(line.partition(b",")[0])) if after_round else 1
        rows = csv.DictReader(line.decode() for line in lines[:1] + lines[start:])
        return [{key: _parse_number(text) for key, text in row.items()} for row in rows]
    except (ValueError, AttributeError, csv.Error) as error:
        raise CellfedError(f"{run_directory.rounds} is damaged: {error}") from None


def _parse_number(cell: str) -> float | None:
    return None if not cell else int(cell) if cell.isdecimal() else float(cell)


def subsample_stages(stages: Sequence[int], max_count: int = MAX_POINTS) -> list[int]:
    """Return at most `max_count` evenly spaced `stages`, including the last."""
    return list(stages[:: -math.ceil(len(stages) / max_count) or -1][::-1])


def aggregate_member_metric(
    trace_statistics: TraceStatistics, metric: str, stages: Sequence[int]
) -> list[tuple[int, float, float, float]]:
    """Return (stage, mean, min, max) of `metric` for `stages`, from each member's latest value as in rounds.csv."""
    rows = []
    for stage in stages:
        histories = trace_statistics.histories.values()
        values = [latest.value for history in histories if (latest := _find_latest_value(history, metric, stage))]
        if values and all(map(math.isfinite, values)):
            rows.append((stage, statistics.fmean(values), min(values), max(values)))
        elif values:
            rows.append((stage, math.nan, math.nan, math.nan))
    return rows


def build_subnode_curve(history: SubnodeHistory, metric: str, stages: Sequence[int]) -> list[CurvePoint]:
    """Return the step curve of `metric` in `history`, sampled at `stages`."""
    points: list[CurvePoint] = []
    for stage in stages:
        latest = _find_latest_value(history, metric, stage)
        if latest is None or not math.isfinite(latest.value):
            if points and points[-1][1] is not None:
                points.append((stage, None, ""))
        elif not points or points[-1][0] < latest.start_stage:
            type_entry = history.measured_types.get_entry(latest.start_stage)
            points.append((latest.start_stage, latest.value, type_entry[1] if type_entry else ""))
    return points


def _find_latest_value(history: SubnodeHistory, metric: str, stage: int) -> LatestValue | None:
    series, membership = history.series.get(metric), history.membership.get_entry(stage)
    if not (series and membership and membership[1] and (index := bisect_right(series.stages, stage))):
        return None
    return LatestValue(max(series.stages[index - 1], membership[0]), series.values[index - 1])
