"""Progress output: a live panel on a terminal, or plain lines in a log."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from cellfed_core.errors import escape_unprintable
from cellfed_core.models.trivial_baselines import TRIVIAL_BASELINES

if TYPE_CHECKING:
    from rich.console import RenderableType

MAX_PANEL_ROWS = 16
SMALL_TEST_SET_ROWS = 2
MIN_RELATIVE_DIFFERENCE = 0.01
EXHAUSTED_RESOURCES = {"battery": "radio.battery_j", "budget": "privacy.epsilon"}


def format_number(value: float | None) -> str:
    """Format `value` with four significant digits, or "-" for None."""
    return "-" if value is None else f"{value:.4g}"


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return `rows` as text lines with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def format_headline(status: dict[str, Any]) -> str:
    """Return a one-line summary of the run's `status`."""
    present = [subnode for subnode in status["subnodes"].values() if subnode["present"]]
    metric, segments = status["metric"], [f"round {status['round']}/{status['rounds']}"]
    if "lifecycle" in status and status["round"] >= status["rounds"]:
        segments = [f"round {status['round']}", "retraining" if status["state"] == "training" else status["state"]]
    if status["state"] == "waiting":
        return f"{segments[0]}  waiting for {status['waiting_for']}"
    # Models are measured when the next round delivers them, so the scores state the round that they refer to.
    if last_measured := status.get("last_measured"):
        score_text = f"{format_number(last_measured['mean'])} (worst {format_number(last_measured['worst'])})"
        segments.append(f"{escape_unprintable(metric['name'])} {score_text} after round {last_measured['round']}")
    if (privacy := status.get("privacy")) and privacy["epsilon"] is not None:
        segments.append(f"epsilon {privacy['epsilon']:.3g} of {privacy['budget']:g}")
    if offline_cells := [cell for cell, cell_status in status.get("cells", {}).items() if not cell_status["live"]]:
        segments.append(f"{'cells' if len(offline_cells) > 1 else 'cell'} {', '.join(offline_cells)} offline")
    individualized_count = sum(subnode["type"] == "individualized" for subnode in present)
    segments += [f"{len(present)} subnodes, {individualized_count} individualized", f"{status['wall_s']:.1f} s"]
    return "  ".join(segments)


def format_subnode_table(status: dict[str, Any], limit: int | None = None) -> list[str]:
    """Return a table of at most `limit` subnodes from `status`."""
    subnodes, location_keys = list(status["subnodes"].items()), ("cell", "group") if "cells" in status else ("group",)
    rows = [("subnode", "type", *location_keys, escape_unprintable(status["metric"]["name"]), "selected", "")]
    for name, subnode_status in subnodes[:limit]:
        state = "" if subnode_status["present"] else "away" if subnode_status["training_rows"] != 0 else "test only"
        rows.append(
            (
                escape_unprintable(name),
                subnode_status["type"],
                *(str(subnode_status[key]) for key in location_keys),
                format_number(subnode_status["metric"]),
                str(subnode_status["rounds_selected"]),
                state,
            )
        )
    return align_columns(rows) + [f"and {len(subnodes) - len(rows) + 1} more"] * (len(subnodes) >= len(rows))


def format_metric_lines(summary: dict[str, Any]) -> list[str]:
    """Return the final scores in `summary`, if any, followed by its warnings."""
    metric, warnings = summary["metric"], get_warning_lines(summary)
    if metric["name"] == "none" or metric["mean"] is None:
        return warnings
    lines = [
        f"{metric['name']} on test rows: mean {format_number(metric['mean'])}, worst {format_number(metric['worst'])}"
    ]
    if absence := _describe_absence(summary):
        lines[0] += f" ({absence})"
    if (global_mean := metric.get("global_mean")) is not None and global_mean != metric["mean"]:
        lines.append(
            f"The global model on those rows: mean {format_number(global_mean)}, "
            f"worst {format_number(metric['global_worst'])}"
        )
    lines += format_baseline_comparison(metric) if _beats_baseline(metric) else []
    if other_metrics := {name: value for name, value in metric["others"].items() if name not in TRIVIAL_BASELINES}:
        other_means = ", ".join(f"{name} {format_number(value)}" for name, value in other_metrics.items())
        lines.append("Other means: " + other_means)
    if test_only := metric.get("test_only"):
        lines.append(f"Only in the test data, and scored with the global model: {', '.join(test_only[:20])}")
    return [*format_subnode_table(summary, MAX_PANEL_ROWS), *map(escape_unprintable, lines), *warnings]


def get_warning_lines(summary: Mapping[str, Any]) -> list[str]:
    """Return the warnings that follow from `summary`. A single run and a study both print them."""
    lines = _get_metric_warnings(summary)
    if resource := EXHAUSTED_RESOURCES.get(summary.get("stopped_by", "")):
        lines.append(f"Training ended early, after {summary['rounds']} rounds, as {resource} ran out.")
    if lost_count := summary.get("lost_rounds"):
        lines.append(f"{lost_count} of {summary['rounds']} rounds were lost on the radio, and changed no model.")
    if rejected_count := summary.get("rejected_uploads"):
        subject = "1 upload was" if rejected_count == 1 else f"{rejected_count} uploads were"
        lines.append(f"{subject} rejected and not aggregated; the trace says why.")
    subnodes = summary["subnodes"].items()
    if never_accepted_ids := [
        name for name, row in subnodes if row["rounds_selected"] and row.get("last_counted_round") == 0
    ]:
        lines.append(
            f"Selected, but no upload of theirs counted; the trace says why: {', '.join(never_accepted_ids[:20])}"
        )
    # Other policies omit subnodes by design. A buffered selection is counted only once its upload has arrived.
    if summary.get("policy") == "all" and (
        never_selected_ids := [
            name for name, row in subnodes if row.get("training_rows") and row["rounds_selected"] == 0
        ]
    ):
        lines.append(
            f"Never selected, or still training; `cellfed explain` says why: {', '.join(never_selected_ids[:20])}"
        )
    return list(map(escape_unprintable, lines))


def _get_metric_warnings(summary: Mapping[str, Any]) -> list[str]:
    metric = summary["metric"]
    if metric["name"] == "none":
        return [f"It ended {absence}."] if (absence := _describe_absence(summary)) else []
    if metric["mean"] is None:
        if not any(_get_presence(summary)):
            return ["Nothing was measured, as every subnode was offline at the end."]
        if any(subnode["test_rows"] for subnode in summary["subnodes"].values()):
            return [f"No finite {metric['name']} was measured at the end."]
        return ["Nothing was measured, as no subnode has test rows. That takes two rows, and data.test_share above 0."]
    baseline_lines = [] if _beats_baseline(metric) else format_baseline_comparison(metric)
    lines = [*format_small_test_set_warning(summary), *baseline_lines]
    attacker_ids = [name for name, entry in summary["subnodes"].items() if entry.get("attacker")]
    if attacker_ids:
        lines.append(f"The results count only the honest subnodes. Attackers: {', '.join(attacker_ids[:20])}")
    excluded_ids = [name for name in metric["left_out"] if name not in attacker_ids]
    if metric.get("test_only"):  # with a central test set, members are expected to have no test rows
        excluded_ids = [name for name in excluded_ids if summary["subnodes"][name]["test_rows"]]
    if excluded_ids:
        causes = f"had no test rows or none on which {metric['name']} is defined, were offline or failed at the end"
        lines.append(f"Excluded from the mean, as they {causes}: {', '.join(excluded_ids[:20])}")
    return lines


def _get_presence(summary: Mapping[str, Any]) -> list[bool]:
    """Return whether each member was present at the end. Test-only ids are not members."""
    test_only = summary["metric"].get("test_only", ())
    return [row["present"] for name, row in summary["subnodes"].items() if name not in test_only]


def _describe_absence(summary: Mapping[str, Any]) -> str:
    presence = _get_presence(summary)
    return (
        "" if all(presence) else f"without {presence.count(False)} of the {len(presence)} subnodes, offline at the end"
    )


def find_small_test_sets(summary: Mapping[str, Any]) -> list[str]:
    """Return the subnodes in `summary` with one or two test rows, if row weighting changes the mean by over 1%."""
    metric = summary["metric"]
    mean, weighted_mean = metric["mean"], metric["weighted_mean"]
    if mean is None or weighted_mean is None or not abs(weighted_mean - mean) > MIN_RELATIVE_DIFFERENCE * abs(mean):
        return []
    small_test_set_ids = (
        name
        for name, subnode_summary in summary["subnodes"].items()
        if 0 < subnode_summary["test_rows"] <= SMALL_TEST_SET_ROWS
    )
    return [name for name in small_test_set_ids if name not in metric.get("left_out", ())]


def format_small_test_set_warning(summary: Mapping[str, Any]) -> list[str]:
    """Return a warning about the subnodes in `summary` with one or two test rows, if they affect the mean."""
    if not (small_test_set_ids := find_small_test_sets(summary)):
        return []
    subject = (
        f"{small_test_set_ids[0]} has" if len(small_test_set_ids) == 1 else f"{len(small_test_set_ids)} subnodes have"
    )
    weighted_mean = format_number(summary["metric"]["weighted_mean"])
    return [f"{subject} only one or two test rows. Weighted by test rows, the mean is {weighted_mean}."]


def get_baseline_score(metric: Mapping[str, Any]) -> tuple[str, float] | None:
    """Return the trivial baseline's description and its mean over the subnodes, from a summary's `metric`."""
    baselines = ((TRIVIAL_BASELINES[key], value) for key, value in metric["others"].items() if key in TRIVIAL_BASELINES)
    return next((pair for pair in baselines if pair[1] is not None), None)


def _beats_baseline(metric: Mapping[str, Any]) -> bool:
    if not (baseline := get_baseline_score(metric)):
        return True
    return bool(metric["mean"] > baseline[1] if metric["higher_is_better"] else metric["mean"] < baseline[1])


def format_baseline_comparison(metric: Mapping[str, Any]) -> list[str]:
    """Return a line that compares a summary's `metric` with the trivial baseline, if there is one."""
    if not (baseline := get_baseline_score(metric)):
        return []
    description, value = baseline
    if _beats_baseline(metric):
        return [f"For comparison, {description} gives {format_number(value)}."]
    return [f"The model does not beat the trivial baseline: {description} gives {format_number(value)}."]


class Display:
    """The base display, which prints log lines to stderr and ignores status updates."""

    def show_status(self, status: dict[str, Any]) -> None:
        """Display the run's current `status`."""
        pass

    def log_line(self, line: str, level: int = logging.INFO) -> None:
        """Output `line`, which has the logging `level`."""
        print(line, file=sys.stderr, flush=True)


class SilentDisplay(Display):
    """A display that forwards lines to the `cellfed` logger and prints nothing."""

    def log_line(self, line: str, level: int = logging.INFO) -> None:
        logging.getLogger("cellfed").log(level, line)


class PlainTextDisplay(Display):
    """A display that prints one line whenever the round or the wait reason changes."""

    def __init__(self) -> None:
        self._last_progress: object = None

    def show_status(self, status: dict[str, Any]) -> None:
        if self._last_progress != (progress_key := (status["round"], status["waiting_for"])) and any(progress_key):
            self._last_progress = progress_key
            print(format_headline(status), flush=True)

    def log_line(self, line: str, level: int = logging.INFO) -> None:
        print(line, flush=True)


class PanelDisplay(Display):
    """A live terminal panel with a progress bar and a subnode table."""

    def __init__(self) -> None:
        from rich.live import Live

        self.live = Live(auto_refresh=False, transient=True)

    def show_status(self, status: dict[str, Any]) -> None:
        self.live.update(self._render_status(status), refresh=True)

    def log_line(self, line: str, level: int = logging.INFO) -> None:
        self.live.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def _render_status(self, status: dict[str, Any]) -> "RenderableType":
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        table = Text("\n".join(format_subnode_table(status, max(1, min(MAX_PANEL_ROWS, self.live.console.height - 6)))))
        table.highlight_words(["individualized"], "magenta")
        bar = ProgressBar(status["rounds"], status["round"], width=60)
        return Group(Text(format_headline(status), "bold"), bar, "", table if status["subnodes"] else "")


@contextmanager
def open_progress_display(enabled: bool = True) -> Iterator[Display]:
    """Yield a panel on a terminal, plain text otherwise, or a silent display unless `enabled`."""
    if not enabled or not sys.stdout.isatty():
        yield PlainTextDisplay() if enabled else SilentDisplay()
        return
    panel = PanelDisplay()
    with panel.live:
        yield panel
