"""Builds the data for the viewer's learning charts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from operator import itemgetter
from typing import Any

from cellfed.traces.curves import MAX_POINTS, aggregate_member_metric, build_subnode_curve, subsample_stages
from cellfed.traces.filters import Filter
from cellfed.traces.history import SubnodeHistory
from cellfed.traces.metrics import Metric
from cellfed.traces.records import sort_naturally
from cellfed.traces.statistics import TraceStatistics
from cellfed.traces.trace_index import TraceIndex
from cellfed_core.storage.round_columns import ROUND_COLUMNS

Document = dict[str, Any]

MAX_CHARTED_SUBNODES = 256
MAX_SELECTED_POINTS, MAX_TOTAL_POINTS, COARSE_POINTS = 5000, 16_000, 20
MAX_GAP = 10
"""The number of measurements across which the global model's last value is carried forward."""


def list_charted_subnodes(trace_statistics: TraceStatistics, selected_id: str | None) -> list[str]:
    """Return the first MAX_CHARTED_SUBNODES participating subnodes in `trace_statistics`, plus `selected_id`."""
    subnode_ids = sort_naturally(
        subnode_id for subnode_id, history in trace_statistics.histories.items() if _has_participated(history)
    )
    return [
        subnode_id
        for index, subnode_id in enumerate(subnode_ids)
        if index < MAX_CHARTED_SUBNODES or subnode_id == selected_id
    ]


def _has_participated(history: SubnodeHistory) -> bool:
    return bool(history.types) or any(is_member for _, is_member in history.membership.entries)


def build_metric_document(metric: Metric) -> Document:
    """Return `metric` as a JSON document, with its label."""
    return asdict(metric) | {"label": metric.label}


def compute_latest_means(trace_statistics: TraceStatistics, metrics: Sequence[Metric]) -> list[Document]:
    """Return a document for each of `metrics`, with its mean in the last measured stage of `trace_statistics`."""
    last_stages = sorted(trace_statistics.measured_stages)[-1:]
    return [
        build_metric_document(metric)
        | {"mean": next((row[1] for row in aggregate_member_metric(trace_statistics, metric.name, last_stages)), None)}
        for metric in metrics
    ]


def build_chart(
    trace_statistics: TraceStatistics, metric: Metric, references: Sequence[Metric], selected_id: str | None
) -> Document:
    """Return the chart of `metric` and `references`, subsampled less for `selected_id` so that its jumps are visible.

    Until the whole trace is read, return only a coarse mean, so that charting does not delay reading.
    """
    measured_stages = sorted(trace_statistics.measured_stages)
    stages = subsample_stages(measured_stages, COARSE_POINTS if trace_statistics.is_behind else MAX_POINTS)
    subnode_ids = [] if trace_statistics.is_behind else list_charted_subnodes(trace_statistics, selected_id)
    max_points = min(MAX_POINTS, MAX_TOTAL_POINTS // max(1, len(subnode_ids)))

    def build_curve_points(subnode_id: str) -> list[Any]:
        history = trace_statistics.histories[subnode_id]
        point_limit = MAX_SELECTED_POINTS if subnode_id == selected_id else max_points
        curve_stages = subsample_stages(measured_stages, point_limit)
        membership_stages = (stage for stage, _ in history.membership.entries)
        return build_subnode_curve(history, metric.name, sorted({*curve_stages, *membership_stages}))

    aggregates = aggregate_member_metric(trace_statistics, metric.name, stages)
    worst_column = {True: 2, False: 3, None: None}[metric.higher_is_better]
    return {
        "metric": build_metric_document(metric),
        "mean": [row[:2] for row in aggregates],
        "worst": [(row[0], row[worst_column]) for row in aggregates] if worst_column else [],
        "references": [
            {
                "words": reference.words,
                "points": [row[:2] for row in aggregate_member_metric(trace_statistics, reference.name, stages)],
            }
            for reference in references
        ],
        "curves": [{"subnode": subnode_id, "points": build_curve_points(subnode_id)} for subnode_id in subnode_ids],
    }


def build_global_curve(rows: Sequence[Document]) -> list[tuple[int, float | None]]:
    """Return the global model's curve from the `rows` of rounds.csv, since no single trace record contains it.

    A value of None interrupts the curve where only the other models were measured for long.
    """
    means = {row["round"] + 1: row["global_mean"] for row in rows if row.get("global_mean") is not None}
    measured_stages = [row["round"] + 1 for row in rows if row.get("mean") is not None]
    indices = [index for index, stage in enumerate(measured_stages) if stage in means]
    gaps = [
        (measured_stages[index + 1], None) for index, next_index in pairwise(indices) if next_index - index > MAX_GAP
    ]
    return sorted([*subsample_curve(means), *gaps], key=itemgetter(0))


def include_central_test_sets(chart: Document, rows: Sequence[Document], final_mean: float | None) -> None:
    """Replace the mean in `chart` with that in the `rows` of rounds.csv, which also covers test sets of no subnode."""
    means = {row["round"] + 1: row["mean"] for row in rows if row["mean"] is not None}
    chart["references"].append({"words": "mean of the subnodes only", "points": chart["mean"]})
    chart["mean"] = subsample_curve(means if final_mean is None else means | {len(rows) + 1: final_mean})


def build_logged_charts(rows: Sequence[Document]) -> list[Document]:
    """Return a chart for each figure that the method logged in the `rows` of rounds.csv."""
    charts = []
    for name in (name for name in (rows[-1] if rows else ()) if name not in ROUND_COLUMNS):
        metric = Metric(f"logged:{name}", f"{name.replace('_', ' ')}, logged", "", None)
        points = subsample_curve({row["round"]: row[name] for row in rows if row[name] is not None})
        charts.append(build_single_curve_chart(metric, points, "logged value"))
    return charts


def subsample_curve(values_by_stage: Mapping[int, float]) -> list[tuple[int, float]]:
    """Return at most MAX_POINTS of `values_by_stage`, including the last."""
    return [(stage, values_by_stage[stage]) for stage in subsample_stages(list(values_by_stage))]


def build_single_curve_chart(
    metric: Metric, points: Sequence[tuple[int, float | None]], label: str = "mean"
) -> Document:
    """Return the chart of `metric`, which has only the `points` of one curve named `label`."""
    empty_curves: Document = {"worst": [], "references": [], "curves": []}
    return {"metric": build_metric_document(metric), "mean": points, "mean_label": label, **empty_curves}


def build_history_documents(
    trace_statistics: TraceStatistics, subnode_ids: Sequence[str], detailed_ids: Collection[str]
) -> list[Document]:
    """Return the histories of `subnode_ids`, with all key events for `detailed_ids` and only moves for the others."""
    return [
        {
            "subnode": subnode_id,
            "types": history.types,
            "membership": history.membership.entries,
            "turning_points": [
                event for event in history.key_events if subnode_id in detailed_ids or event["message"] == "Moved"
            ],
        }
        for subnode_id in subnode_ids
        for history in [trace_statistics.histories[subnode_id]]
    ]


def build_mixing_document(trace_index: TraceIndex, rounds: Sequence[int], requested_round: int | None) -> Document:
    """Return the mixing weights of the last of `rounds` up to `requested_round`, or else of the first."""
    round_number = max(
        (mixing_round for mixing_round in rounds if requested_round is None or mixing_round <= requested_round),
        default=rounds[0],
    )
    mixings = trace_index.iter_round_records(round_number, Filter(messages=["Mixing"]))
    weights = {owner: line["fields"].get("weights", {}) for _, line in mixings for owner in line["destinations"]}
    owners = sort_naturally(weights)[:MAX_CHARTED_SUBNODES]
    return {
        "round": round_number,
        "asked": requested_round,
        "sources": sort_naturally({subnode_id for owner in owners for subnode_id in (owner, *weights[owner])}),
        "mixes": [{"owner": owner, "weights": list(weights[owner].items())} for owner in owners],
    }
