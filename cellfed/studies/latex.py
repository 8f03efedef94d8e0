"""Formats a study's table as LaTeX, with few enough columns to fit a single journal column."""

import math
import statistics
from collections.abc import Mapping, Sequence

from cellfed.api.results import Row
from cellfed.studies.figure_labels import FigureLabels
from cellfed.traces.metrics import Metric
from cellfed_core.errors import escape_unprintable

COST_COLUMNS = {
    "uplink_bytes": ("Uplink", "MB", 1e6),
    "downlink_bytes": ("Downlink", "MB", 1e6),
    "time_to_target_s": ("To target", "s", 1),
    "energy_j": ("Energy", "J", 1),
}
ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        character: f"{{{character}}}" for character in "[]*"
    }  # after a row terminator, LaTeX would parse "[", "]" and "*" as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def format_latex_table(
    rows: Sequence[Row],
    labels: Sequence[Mapping[str, str]],
    metric: Metric,
    by_time: bool,
    references: Sequence[Row] = (),
    figure_labels: FigureLabels | None = None,
) -> str:
    """Return a LaTeX table of `rows` and `references`, with the best mean of `metric` in bold.

    `labels` has the settings that identify each row. `by_time` selects time and energy columns instead of traffic.
    """
    cost_keys = ("time_to_target_s", "energy_j") if by_time else ("uplink_bytes", "downlink_bytes")
    keys, figure_labels = list(labels[0]), figure_labels or FigureLabels()
    means = [row.get("mean") for row in rows]
    all_means = [*means, *(row.get("mean") for row in references)]
    best = (max if metric.higher_is_better else min)((mean for mean in all_means if mean is not None), default=None)
    decimals = _choose_decimal_count(means)

    def format_mean_cell(row: Row) -> str:
        mean = _format_number(row.get("mean"), decimals, is_bold=row.get("mean") == best)
        return mean if row.get("spread") is None else rf"{mean} $\pm$ {_format_number(row['spread'], decimals)}"

    names = [figure_labels.format_setting(key, keys) for key in keys]
    columns = [
        [_escape_latex(name), *(_escape_latex(row_labels[key]) for row_labels in labels)]
        for name, key in zip(names, keys, strict=True)
    ]
    arrow = r" $\uparrow$" if metric.higher_is_better else r" $\downarrow$"
    columns.append(["Mean", *map(format_mean_cell, rows)])
    columns.append(["Worst", *(_format_number(row.get("worst"), decimals) for row in rows)])
    for key in cost_keys:
        _, unit, scale = COST_COLUMNS[key]
        values = [None if row.get(key) is None else row[key] / scale for row in rows]
        columns.append([f"({unit})", *(_format_number(value, _choose_decimal_count(values)) for value in values)])
    title = _escape_latex(figure_labels.format_metric(metric)) + arrow
    cost_headings = (COST_COLUMNS[key][0] for key in cost_keys)
    group_heading = [*[""] * len(keys), rf"\multicolumn{{2}}{{c}}{{{title}}}", *cost_headings]
    heading, *body = zip(*columns, strict=True)
    reference_rows = [
        [
            rf"\multicolumn{{{len(keys)}}}{{@{{}}l}}{{{_escape_latex(row['reference'])}}}",
            *(format_mean_cell(row), _format_number(row["worst"], decimals), *[""] * len(cost_keys)),
        ]
        for row in references
    ]
    lines = [
        r"% Needs \usepackage{booktabs}. Means over seeds, with their standard deviation.",
        r"{\footnotesize\setlength{\tabcolsep}{3pt}%",
        rf"\begin{{tabular}}{{@{{}}{'l' * len(keys)}rrrr@{{}}}}",
        r"\toprule",
        *map(_format_row, (group_heading, heading)),
        r"\midrule",
        *map(_format_row, body),
        *[r"\midrule"] * bool(reference_rows),
        *map(_format_row, reference_rows),
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    return "\n".join(lines) + "\n"


def _format_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _escape_latex(text: str) -> str:
    return escape_unprintable(text).translate(ESCAPES)


def _choose_decimal_count(values: Sequence[float | None]) -> int:
    """Return the decimal count that gives the median of `values` three significant digits, so that a column aligns."""
    magnitudes = [abs(value) for value in values if value]
    return max(0, 2 - math.floor(math.log10(statistics.median(magnitudes)))) if magnitudes else 0


def _format_number(value: float | None, decimals: int, is_bold: bool = False) -> str:
    if value is None:
        return "--"
    text = f"{value:.{decimals}f}"
    return rf"$\mathbf{{{text}}}$" if is_bold else f"${text}$"
