"""Plots a study's figures, sized for a single journal column."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cellfed.api.results import Row
from cellfed.studies.entries import StudyEntry, compute_curve_band
from cellfed.studies.figure_labels import FigureLabels
from cellfed.studies.position_errors import read_position_errors
from cellfed.studies.run_metrics import aggregate_run_metrics
from cellfed.traces.metrics import Metric

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WIDTH_IN, HEIGHT_IN, LEGEND_ROW_IN = 3.48, 2.3, 0.15
FORMATS = ("pdf", "svg", "png")
STYLE = {
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "font.size": 8,
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.0,
    "lines.markersize": 3.5,
    "lines.markeredgewidth": 0.7,
    "savefig.dpi": 300,
}
# Adjacent series also differ in lightness, line style and marker, so they remain distinguishable in greyscale.
COLOURS = ("#000000", "#e69f00", "#005a9e", "#56b4e9", "#9e2a00", "#2fb47c", "#5e3c99", "#cc79a7")
LINE_STYLES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
MARKERS = "os^DvPX*<"
REFERENCE_DASHES = ((6, 2), (1, 1.5), (6, 2, 1, 2), (3, 3), (12, 2), (6, 2, 1, 2, 1, 2))
REFERENCE_MARKERS = "x+v*d."
MAX_CURVES = 12
TRANSIENT_FRACTION = 0.2
"""The initial fraction of a run, whose values may be clipped so that they do not compress the y axis."""
MAX_LINEAR_AXIS_RATIO = 20
MIN_LOG_SPACING_GAIN = 1.4
"""A swept setting gets a log axis if that widens the smallest gap between its values by this factor."""
AXIS_WIDTH_CHARACTERS = 48


def write_figures(
    study_directory: Path,
    entries: Sequence[StudyEntry],
    metric: Metric,
    by_time: bool,
    references: Sequence[Row],
    labels: FigureLabels,
) -> None:
    """Write the figures of `entries` and `references` to `study_directory`, over emulated time if `by_time`.

    `plot` shows `metric` over a swept numeric setting, or else the learning curves, or a ranking if there are more than
    MAX_CURVES. `cdf` shows the position errors, if the runs have them.
    """
    with _open_figure(study_directory / "plot") as axes:
        if swept_key := _find_swept_numeric_key(entries):
            _plot_metric_over_setting(axes, entries, swept_key, metric, labels)
        elif len(entries) <= MAX_CURVES:
            _plot_learning_curves(axes, entries, "emulated_s" if by_time else "round", metric, labels)
            _plot_reference_lines(axes, references, "y")
        else:
            _plot_ranking(axes, entries, metric, labels)
            _plot_reference_lines(axes, references, "x")
    errors = [read_position_errors(entry.runs) for entry in entries]
    if len(entries) <= MAX_CURVES and all(map(len, errors)):
        with _open_figure(study_directory / "cdf") as axes:
            _plot_error_cdf(axes, entries, errors, metric, labels)


def remove_figures(study_directory: Path) -> None:
    """Delete all figure files in `study_directory`."""
    for name in ("plot", "cdf"):
        for file_format in FORMATS:
            (study_directory / f"{name}.{file_format}").unlink(missing_ok=True)


@contextmanager
def _open_figure(path: Path) -> Iterator["Axes"]:
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", STYLE]):
        figure = Figure(figsize=(WIDTH_IN, HEIGHT_IN), layout="constrained")
        axes = figure.subplots()
        axes.grid(color="0.88", linewidth=0.4)
        axes.set_axisbelow(True)
        yield axes
        if names := [str(line.get_label()) for line in axes.lines if line.get_gid()]:
            # Put the legend above the axes, where it covers no curve.
            column_count = max(1, min(4, 72 // (max(map(len, names)) + 8)))
            handles = [line for line in axes.lines if line.get_gid()]
            options = {"frameon": False, "columnspacing": 1, "handlelength": 2.6, "handletextpad": 0.4}
            figure.legend(handles, names, loc="outside upper center", ncols=column_count, labelspacing=0.25, **options)
            figure.set_figheight(HEIGHT_IN + LEGEND_ROW_IN * math.ceil(len(names) / column_count))
        for file_format in FORMATS:
            figure.savefig(path.with_suffix(f".{file_format}"))
            figure.set_layout_engine("none")  # reuse the first layout for all formats


def _plot_series(axes: "Axes", index: int, name: str, x: Any, y: Any, marker_indices: Any = None) -> str:
    """Plot `y` over `x` in the style of series `index`, and return its colour."""
    colour, line_style, marker = (styles[index % len(styles)] for styles in (COLOURS, LINE_STYLES, MARKERS))
    style_options = {
        "color": colour,
        "linestyle": line_style,
        "marker": marker,
        "markerfacecolor": "white",
        "markevery": marker_indices,
    }
    axes.plot(x, y, label=name, gid=f"series-{index}", **style_options)
    return str(colour)


def _plot_reference_lines(axes: "Axes", references: Sequence[Row], axis_name: str) -> None:
    """Draw `references` on axis `axis_name`. Omit those far outside its range, which would compress the curves."""
    low, high = getattr(axes, f"get_{axis_name}lim")()
    span, draw = high - low, axes.axhline if axis_name == "y" else axes.axvline
    visible_references = [row for row in references if low - span <= row["mean"] <= high + span]
    for index, row in enumerate(visible_references):
        style_options: dict[str, Any] = {"color": "0.4", "linewidth": 0.6, "dashes": REFERENCE_DASHES[index]}
        style_options |= {"marker": REFERENCE_MARKERS[index], "markersize": 4.5, "zorder": 1}
        # The markers are at the ends of the line. Staggered ends keep those of close lines apart.
        style_options[f"{'x' if axis_name == 'y' else 'y'}min"] = 0.02 + 0.025 * index
        style_options[f"{'x' if axis_name == 'y' else 'y'}max"] = 0.98 - 0.025 * index
        draw(row["mean"], label=row["reference"], gid=f"reference-{index}", **style_options)
        low, high = min(low, row["mean"] - 0.05 * span), max(high, row["mean"] + 0.05 * span)
    if visible_references and getattr(axes, f"get_{axis_name}scale")() == "linear":
        axes.set(**{f"{axis_name}lim": (low, high)})


def _stagger_markers(index: int, series_count: int, point_count: int) -> slice:
    """Return the indices of about six markers for series `index`, offset from those of the other series."""
    stride = max(1, point_count // 6)
    return slice(stride * index // series_count, None, stride)


def _plot_learning_curves(
    axes: "Axes", entries: Sequence[StudyEntry], column: str, metric: Metric, labels: FigureLabels
) -> None:
    bands = [compute_curve_band(entry.runs, column) for entry in entries]
    for index, (entry, rows) in enumerate(zip(entries, bands, strict=True)):
        marker_indices = _stagger_markers(index, len(bands), len(rows))
        colour = _plot_series(axes, index, labels.format_series(entry.labels), rows[:, 0], rows[:, 1], marker_indices)
        axes.fill_between(rows[:, 0], rows[:, 2], rows[:, 3], color=colour, alpha=0.15, linewidth=0)
    axes.set_xlabel(labels.get_text("Emulated time (s)" if column == "emulated_s" else "Round"))
    axes.set_ylabel(labels.format_metric(metric))
    axes.xaxis.get_major_locator().set_params(integer=column == "round")  # type: ignore[call-arg]
    axes.set_xlim(left=0)
    if limits := compute_steady_state_range(bands):
        low, high = limits
        if low > 0 and high / low > MAX_LINEAR_AXIS_RATIO and not metric.higher_is_better:
            _set_log_scale(axes, "y")
            axes.set_ylim(low / 1.2, high * 1.2)
        elif high > low:
            axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))


def compute_steady_state_range(bands: Sequence[NDArray[np.float64]]) -> tuple[float, float] | None:
    """Return y limits that cover `bands` after the transient, extended by at most that range for transient values."""
    finite = [rows for curve_band in bands if len(rows := curve_band[np.isfinite(curve_band).all(axis=1)])]
    if not finite:
        return None
    transient_end = TRANSIENT_FRACTION * max(rows[-1, 0] for rows in finite)
    steady_values = np.concatenate([rows[rows[:, 0] >= min(transient_end, rows[-1, 0]), 1:] for rows in finite])
    all_values = np.concatenate([rows[:, 1:] for rows in finite])
    span = np.ptp(steady_values) or np.inf
    lower_limit = float(max(all_values.min(), steady_values.min() - span))
    return lower_limit, float(min(all_values.max(), steady_values.max() + span))


def _find_swept_numeric_key(entries: Sequence[StudyEntry]) -> str | None:
    """Return the key of the numeric setting with the most values, if it has at least three."""
    values = {key: {entry.labels[key] for entry in entries} for key in entries[0].labels}
    numeric = [key for key in values if len(values[key]) >= 3 and all(map(_is_number, values[key]))]
    key = max(numeric, key=lambda key: len(values[key]), default=None)
    return key if key and len(entries) <= MAX_CURVES * len(values[key]) else None


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _plot_metric_over_setting(
    axes: "Axes", entries: Sequence[StudyEntry], key: str, metric: Metric, labels: FigureLabels
) -> None:
    lines: dict[tuple[tuple[str, str], ...], list[StudyEntry]] = {}
    for entry in sorted(entries, key=lambda entry: float(entry.labels[key])):
        lines.setdefault(tuple(item for item in entry.labels.items() if item[0] != key), []).append(entry)
    for index, (settings, series_entries) in enumerate(lines.items()):
        x = [float(entry.labels[key]) for entry in series_entries]
        (means, spreads) = _compute_final_statistics(series_entries)
        colour = _plot_series(axes, index, labels.format_series(dict(settings)), x, means)
        axes.errorbar(x, means, spreads, fmt="none", color=colour, linewidth=0.6, capsize=1.5, zorder=1)
    _set_data_ticks(axes, np.unique([float(entry.labels[key]) for entry in entries]))
    axes.set_xlabel(labels.format_setting(key, entries[0].labels))
    axes.set_ylabel(labels.format_metric(metric))


def _set_data_ticks(axes: "Axes", values: NDArray[np.float64]) -> None:
    """Put an x tick at each of the sorted `values`, and label those whose text does not overlap the previous one."""
    positions = (values - values[0]) / (np.ptp(values) or 1)
    if values[0] > 0 and len(values) > 2:
        log_positions = np.log(values / values[0]) / np.log(values[-1] / values[0])
        if np.diff(log_positions).min() > MIN_LOG_SPACING_GAIN * np.diff(positions).min():
            _set_log_scale(axes, "x")
            positions = log_positions
    texts, previous_end = [], -math.inf
    for value, position in zip(values, positions, strict=True):
        text = f"{value:g}"
        half_width = (len(text) + 1) / AXIS_WIDTH_CHARACTERS / 2
        has_room = position - half_width >= previous_end
        texts.append(text if has_room else "")
        previous_end = position + half_width if has_room else previous_end
    axes.set_xticks(values, texts)
    axes.set_xticks([], minor=True)


def _plot_ranking(axes: "Axes", entries: Sequence[StudyEntry], metric: Metric, labels: FigureLabels) -> None:
    means, spreads = _compute_final_statistics(entries)
    order = np.argsort(-means if metric.higher_is_better else means, kind="stable")
    axes.errorbar(means[order], range(len(order)), xerr=spreads[order], fmt="o", color="black", capsize=1.5)
    axes.set_yticks(range(len(order)), [labels.format_series(entries[index].labels) for index in order])
    axes.set_ylim(len(order) - 0.5, -0.5)
    axes.set_xlabel(labels.format_metric(metric))
    axes.figure.set_figheight(min(100, 0.6 + LEGEND_ROW_IN * len(order)))  # type: ignore[union-attr]


def _compute_final_statistics(entries: Sequence[StudyEntry]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    aggregates = [aggregate_run_metrics(entry.runs) for entry in entries]
    means = np.array([aggregate["mean"] for aggregate in aggregates], float)
    return means, np.array([aggregate["spread"] or 0 for aggregate in aggregates])


def _plot_error_cdf(
    axes: "Axes", entries: Sequence[StudyEntry], errors: Sequence[NDArray[Any]], metric: Metric, labels: FigureLabels
) -> None:
    probabilities = np.linspace(0, 1, 501)
    for index, (entry, entry_errors) in enumerate(zip(entries, errors, strict=True)):
        marker_indices = _stagger_markers(index, len(errors), len(probabilities))
        _plot_series(
            axes,
            index,
            labels.format_series(entry.labels),
            np.quantile(entry_errors, probabilities),
            probabilities,
            marker_indices,
        )
    # Limit the axis by the 98th percentile, since outliers would compress the rest of the distribution.
    axes.set_xlim(0, 1.1 * max(float(np.quantile(entry_errors, 0.98)) for entry_errors in errors) or None)
    axes.set_ylim(0, 1)
    axes.set_xlabel(labels.get_text(f"Position error ({metric.unit})"))
    axes.set_ylabel(labels.get_text("Cumulative probability"))


def _set_log_scale(axes: "Axes", axis_name: str) -> None:
    axes.set(**{f"{axis_name}scale": "log"})
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")
