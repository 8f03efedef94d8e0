"""Builds the JSON documents for each view of one run."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from hashlib import sha256

from cellfed.traces.curves import read_round_rows
from cellfed.traces.describe import describe_delivery, describe_record
from cellfed.traces.explain import explain_subnode, read_run_settings
from cellfed.traces.filters import Filter
from cellfed.traces.metrics import Metric, load_task_metric
from cellfed.traces.reader import TraceFile, list_attackers
from cellfed.traces.records import (
    GLOBAL_METRIC,
    UNAVAILABLE_STATES,
    Record,
    get_relayed_subnode,
    list_record_names,
    list_subnode_endpoints,
)
from cellfed.traces.statistics import TraceStatistics
from cellfed.traces.timeline import build_round_timeline, list_round_lengths_s
from cellfed.traces.trace_index import TraceIndex
from cellfed.viewer import learning
from cellfed.viewer.cell_map import build_cell_map
from cellfed.viewer.learning import MAX_CHARTED_SUBNODES, Document
from cellfed_core.storage.run_directory import RunDirectory, read_document

MAX_PAGE_ROWS = 150
MAX_PAGE_SUBNODE_IDS = 100_000
"""A page also ends once its records contain this many subnode ids, since one record can list all subnodes."""
MAX_METRICS = 16
STARTUP_TIMEOUT_S = 120.0
"""A run without a trace is assumed to be loading data for this long after its directory is created."""


def get_run_state(run_directory: RunDirectory) -> str:
    """Return the state of `run_directory`: "live", "finished", "starting" or "stopped"."""
    if run_directory.is_live():
        return "live"
    if run_directory.summary.exists():
        return "finished"
    is_new = (
        run_directory.scenario.exists() and time.time() - run_directory.scenario.stat().st_mtime < STARTUP_TIMEOUT_S
    )
    return "starting" if is_new and not TraceFile(run_directory.trace).size else "stopped"


class RunView:
    """The viewer's cached index and statistics of the run in `run_directory`."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self.run_directory = run_directory
        self._reset_state()

    def _reset_state(self) -> None:
        self.trace_index = TraceIndex(self.run_directory)
        self._statistics = TraceStatistics()

    def refresh_from_disk(self) -> None:
        """Index the new trace records, or reset if the trace was replaced."""
        indexed_trace, trace = self.trace_index.trace, TraceFile(self.run_directory.trace)
        if trace.end_offset < indexed_trace.end_offset or (
            indexed_trace.first_record and trace.first_record != indexed_trace.first_record
        ):
            # the run directory now contains a different run
            self._reset_state()
        else:
            self.trace_index.index_new_records(trace)

    def build_overview(self) -> Document:
        """Return the run's state, main settings and subnodes."""
        state = get_run_state(self.run_directory)
        trace = self.trace_index.trace
        settings = read_run_settings(self.run_directory)
        members, radio = self.trace_index.find_members(), settings.get("radio")
        attacker_ids = set(list_attackers(settings))
        return {
            "identity": sha256(ascii((self.run_directory.path.resolve(), trace.first_record)).encode()).hexdigest(),
            "trace_id": str(trace.first_record["fields"].get("run", ""))[:8] if trace.first_record else "",
            "name": self.run_directory.path.resolve().name,
            "state": state,
            "end": trace.end_offset,
            "cut_short": trace.end_offset < trace.size and state != "live",
            "round": trace.read_last_round(),
            "planned_rounds": settings.get("rounds"),
            "method": settings.get("federation", {}).get("method"),
            "direct": settings.get("federation", {}).get("topology") == "direct",
            "centrals": self.trace_index.central_nodes,
            "has_map": radio is not None and not (radio.get("rate_table") or radio.get("drive_test")),
            "policy": settings.get("selection", {}).get("policy"),
            "privacy": self._read_privacy_status() if settings.get("privacy", {}).get("epsilon") else None,
            "masked": bool(settings.get("privacy", {}).get("secure_aggregation")),
            "metric": learning.build_metric_document(load_task_metric(self.run_directory)),
            "attack": settings["attack"]["kind"] if attacker_ids else None,
            "groups": sorted({group for changes in self.trace_index.group_changes.values() for _, group in changes}),
            "subnodes": [
                {
                    "id": name,
                    "group": self.trace_index.find_group(name, trace.end_offset),
                    "is_member": name in members,
                    "is_attacker": name in attacker_ids,
                }
                for name in self.trace_index.subnodes
            ],
            "names": list_record_names(),
        }

    def _read_privacy_status(self) -> Document | None:
        privacy_status: Document | None = (
            read_document(self.run_directory.status).get("privacy") if self.run_directory.status.exists() else None
        )
        return privacy_status

    def read_page_after(self, trace_filter: Filter, offset: int) -> Document:
        """Return the page of matches of `trace_filter` that starts at byte `offset`."""
        trace = self.trace_index.trace
        start = trace.find_line_start(min(offset, trace.end_offset))
        rows, next_offset = self._collect_page(trace.scan_forward(trace_filter, start))
        page_end = trace.end_offset if next_offset is None else next_offset
        return {"rows": rows, "start": start, "end": page_end, "size": trace.end_offset}

    def read_page_before(self, trace_filter: Filter, offset: int) -> Document:
        """Return the page of matches of `trace_filter` that ends at byte `offset`."""
        trace = self.trace_index.trace
        end = trace.find_line_start(min(offset, trace.end_offset))
        rows, next_offset = self._collect_page(trace.scan_backward(trace_filter, end))
        page_start = 0 if next_offset is None else rows[-1]["at"]
        return {"rows": rows[::-1], "start": page_start, "end": end, "size": trace.end_offset}

    def build_round_document(self, round_number: int | None) -> Document:
        """Return the timeline of `round_number`, by default of the last completed round."""
        timeline = build_round_timeline(self.trace_index, self._resolve_round(round_number))
        bars = [bar for bar in timeline.bars if bar.has_trained]
        # In a buffered round, the uploads that it received matter more than those still in flight.
        ranking = sorted(bars, key=lambda bar: (timeline.is_buffered and not bar.has_ended, -bar.end_s))
        charted_ids = {bar.subnode for bar in ranking[:MAX_CHARTED_SUBNODES]}
        attacker_ids = set(list_attackers(read_run_settings(self.run_directory)))
        lengths_s = list_round_lengths_s(self.trace_index)
        return vars(timeline) | {
            "straggler": timeline.straggler,
            "trained": len(bars),
            "outcome_counts": Counter(bar.outcome for bar in timeline.bars),
            "bars": [
                vars(bar) | {"is_attacker": bar.subnode in attacker_ids} for bar in bars if bar.subnode in charted_ids
            ],
            "unreported": [bar.subnode for bar in timeline.bars if not bar.has_trained],
            "unavailable": {UNAVAILABLE_STATES[state]: ids for state, ids in timeline.unavailable.items()},
            "lengths_s": [lengths_s.get(number, 0) for number in range(1, max(lengths_s, default=0) + 1)],
        }

    def build_learning_document(
        self, mixing_round: int | None, selected_id: str | None, metric: str | None, budget_s: float
    ) -> Document:
        """Return the chart of `metric`, the full history of `selected_id` and the weights of `mixing_round`.

        Reading the trace is limited to `budget_s`.
        """
        metrics = self._update_statistics(budget_s)
        charted_metric = next((candidate for candidate in metrics if candidate.name == metric), metrics[0])
        detailed_ids = [selected_id] if selected_id else []
        return self._assemble_learning_document(metrics, [charted_metric], mixing_round, selected_id, detailed_ids)

    def build_full_learning_document(self) -> Document:
        """Return all charts and histories, for a static report."""
        metrics = self._update_statistics(float("inf"))
        return self._assemble_learning_document(metrics, metrics, None, None, list(self._statistics.histories))

    def build_map_document(
        self, round_number: int | None, selected_id: str | None, budget_s: float = float("inf")
    ) -> Document:
        """Return the cell map of `round_number` (default: the last completed), with the trajectory of `selected_id`.

        The map is None until the whole trace is read; each call reads for at most `budget_s`.
        """
        round_number = self._resolve_round(round_number)
        trace = self.trace_index.trace
        trace_statistics = self._statistics
        trace_statistics.read_new_records(trace, budget_s)
        document = (
            None if trace_statistics.is_behind else build_cell_map(trace, trace_statistics, round_number, selected_id)
        )
        return {"round": round_number, "counted": trace_statistics.offset / trace.end_offset, "map": document}

    def build_explanation(self, subnode: str, round_number: int | None) -> Document:
        """Return the explanation for `subnode` in `round_number`, by default in the last round."""
        round_number = self.trace_index.require_round(round_number)
        answers = [asdict(answer) for answer in explain_subnode(self.trace_index, subnode, round_number)]
        return {"subnode": subnode, "round": round_number, "answers": answers}

    def _resolve_round(self, requested_round: int | None) -> int:
        round_number = requested_round or min(
            len(read_round_rows(self.run_directory)), self.trace_index.trace.read_last_round()
        )
        return self.trace_index.require_round(round_number or None)

    def _update_statistics(self, budget_s: float) -> list[Metric]:
        """Read the trace for at most `budget_s`, and return the metrics found so far, the primary metric first."""
        self._statistics.read_new_records(self.trace_index.trace, budget_s)
        primary_metric = load_task_metric(self.run_directory)
        other_names = sorted(
            {name for history in self._statistics.histories.values() for name in history.series} - {primary_metric.name}
        )
        other_metrics = (load_task_metric(self.run_directory, name) for name in other_names[: MAX_METRICS - 1])
        return [primary_metric, *other_metrics]

    def _assemble_learning_document(
        self,
        metrics: list[Metric],
        charted_metrics: list[Metric],
        mixing_round: int | None,
        selected_id: str | None,
        detailed_ids: list[str],
    ) -> Document:
        trace_statistics, end = self._statistics, self.trace_index.trace.end_offset
        references = [candidate for candidate in metrics if candidate.is_reference]
        mixing_rounds = sorted(trace_statistics.mixing_rounds)
        result = read_document(self.run_directory.summary)["metric"] if self.run_directory.summary.exists() else {}
        is_multicast_enabled = read_run_settings(self.run_directory).get("downlink", {}).get("multicast", True)
        rows, means = read_round_rows(self.run_directory), learning.compute_latest_means(trace_statistics, metrics)
        charts = [
            learning.build_chart(trace_statistics, candidate, references * (candidate is metrics[0]), selected_id)
            for candidate in charted_metrics
        ]
        if result.get("test_only"):
            means[0]["mean"] = result["mean"]
            if charted_metrics[0] is metrics[0]:
                learning.include_central_test_sets(charts[0], rows, result["mean"])
        single_charts = learning.build_logged_charts(rows)
        if prequential_points := learning.subsample_curve(trace_statistics.prequential_means):
            metric = replace(metrics[0], name="prequential", words=f"{metrics[0].words} on new rows")
            single_charts.insert(0, learning.build_single_curve_chart(metric, prequential_points))
        means += [chart["metric"] | {"mean": chart["mean"][-1][1]} for chart in single_charts if chart["mean"]]
        if points := learning.build_global_curve(rows):
            metric = load_task_metric(self.run_directory, GLOBAL_METRIC)
            means.insert(1, learning.build_metric_document(metric) | {"mean": points[-1][1]})
            single_charts.append(learning.build_single_curve_chart(metric, points))
            if charted_metrics[0] is metrics[0]:
                charts[0]["references"].insert(0, {"words": metric.words, "points": points})
        return {
            "counted": trace_statistics.offset / end if end else 1,
            "starts_s": [0, *(row.get("emulated_s") for row in rows)],
            "metrics": means,
            "has_central_test_set": bool(result.get("test_only")),
            "charts": charts,
            "single_charts": single_charts,
            "run_events": trace_statistics.run_events[::-1],
            "histories": learning.build_history_documents(
                trace_statistics, learning.list_charted_subnodes(trace_statistics, selected_id), set(detailed_ids)
            ),
            "traffic": trace_statistics.traffic.get_totals(),
            "saving": trace_statistics.traffic.describe_multicast_saving(is_multicast_enabled),
            "mixing_rounds": mixing_rounds,
            "mixing": learning.build_mixing_document(self.trace_index, mixing_rounds, mixing_round)
            if mixing_rounds
            else None,
        }

    def build_record_row(self, offset: int, record: Record) -> Document:
        """Return `record`, which is at byte `offset`, with its display texts and its subnodes' groups at that time."""
        subnode_ids = list_subnode_endpoints(record)
        descriptions = {
            "delivery": describe_delivery(record),
            "summary": describe_record(record),
            "passed_on_for": get_relayed_subnode(record),
            "groups": [(subnode, self.trace_index.find_group(subnode, offset)) for subnode in subnode_ids],
        }
        return {**record, "at": offset, **descriptions}

    def _collect_page(self, matches: Iterator[tuple[int, Record]]) -> tuple[list[Document], int | None]:
        """Return one page of rows from `matches`, and the offset of the first match that did not fit."""
        rows: list[Document] = []
        id_count = 0
        for offset, record in matches:
            if len(rows) == MAX_PAGE_ROWS or id_count > MAX_PAGE_SUBNODE_IDS:
                return rows, offset
            rows.append(self.build_record_row(offset, record))
            id_count += len(record["destinations"]) + len(record["fields"].get("subnodes", ()))
        return rows, None
