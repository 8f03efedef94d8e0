"""Tests of the publication figures and the LaTeX table that a study writes."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import cellfed
from cellfed.studies.entries import format_labels, read_entries
from cellfed.studies.latex import format_latex_table
from cellfed.studies.plot import compute_steady_state_range
from cellfed.studies.position_errors import read_position_errors
from cellfed.traces.metrics import build_metric

pytestmark = pytest.mark.thorough

MOVE_EVENTS = [{"round": 2, "subnode": "ue-002", "action": "move", "surroundings": "workshop"}]
SMALL_SETTINGS = {
    "rounds": 3,
    "federation.subnodes": 3,
    "model.hidden": [8],
    "training.iterations": 5,
    "events": MOVE_EVENTS,
}
ERROR_METRIC = build_metric("mean_distance", "mean_distance", False, {"data": {"source": "positioning"}})
ROWS = [
    {"mean": 12.345, "spread": 0.26, "worst": 20.0, "uplink_bytes": 2.5e6, "downlink_bytes": 0},
    {"mean": 9.87, "spread": 0.04, "worst": 11.11, "uplink_bytes": 1e6, "downlink_bytes": 0},
    {},
]
LABELS = [{"method": "from_flower"}, {"method": r"[\input{x} & 50% ~#$^"}, {"method": "failed"}]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("study")
    return cellfed.compare(
        "positioning", methods=["adaptive", "ditto"], seeds=1, set=SMALL_SETTINGS, out=output_directory, jobs=1
    )


def extract_svg_texts(svg_path):
    """Return the text labels in `svg_path`. Matplotlib writes each as an XML comment before its glyph paths."""
    return re.findall(r"<!-- (.*?) -->", svg_path.read_text())


def test_the_figures_fit_a_column_and_have_units_a_legend_and_no_type_3_font(study):
    assert {"Mean position error (m)", "Round", "adaptive", "ditto"} <= set(extract_svg_texts(study.path / "plot.svg"))
    assert {"Position error (m)", "Cumulative probability", "ditto"} <= set(extract_svg_texts(study.path / "cdf.svg"))
    for name in ("plot.pdf", "cdf.pdf"):
        content = (study.path / name).read_bytes()
        assert re.search(rb"/MediaBox \[ ?0 0 250\.56 ", content) and b"/Type3" not in content
    assert "ditto & " in (study.path / "table.tex").read_text()


def test_error_distribution_mean_matches_the_summary_metric(study):
    for entry in read_entries(study.path):
        assert read_position_errors(entry.runs).mean() == pytest.approx(
            entry.runs[0].summary["metric"]["weighted_mean"], 1e-5
        )


def test_a_sweep_over_a_number_plots_the_metric_against_it_in_the_given_unit(tmp_path):
    grid = {"training.learning_rate": [0.001, 0.01, 0.1], "federation.method": ["fedavg", "local"]}
    settings = {"rounds": 1, "federation.subnodes": 2, "training.iterations": 1}
    cellfed.sweep("clusters", grid, set=settings, unit="$dB$", labels={"local": "Local only"}, out=tmp_path, jobs=1)
    assert {"Learning rate", "RMSE ($dB$)", "Local only", "0.01"} <= set(extract_svg_texts(tmp_path / "plot.svg"))
    assert not (tmp_path / "cdf.pdf").exists()


def test_axis_range_may_exclude_early_outliers():
    def make_band(values):
        return np.array([(round_number, value, value, value) for round_number, value in enumerate(values, 1)], float)

    assert compute_steady_state_range([make_band([100, 4, 3, 2, 2, 2, 2, 2, 2, 2])]) == (2, 6)
    assert compute_steady_state_range([make_band([5, 4, 3, 2, 2, 2, 2, 2, 2, 2])]) == (2, 5)
    assert compute_steady_state_range([make_band([np.nan])]) is None


def test_row_name_lists_the_distinguishing_settings():
    assert format_labels({"federation.method": "ditto", "uplink.compression": "int8"}) == "ditto, compression=int8"
    assert format_labels({"uplink.form": "a", "downlink.form": "b"}) == "uplink.form=a, downlink.form=b"


def test_latex_table_aligns_decimals_bolds_the_best_value_and_escapes_names():
    lines = format_latex_table(ROWS, LABELS, ERROR_METRIC, by_time=False).splitlines()
    assert r"Mean position error (m) $\downarrow$" in lines[4]
    assert lines[7:10] == [
        r"from\_flower & $12.3$ $\pm$ $0.3$ & $20.0$ & $2.50$ & $0$ \\",
        r"{[}\textbackslash{}input\{x\} \& 50\% \textasciitilde{}\#\$\textasciicircum{} & "
        r"$\mathbf{9.9}$ $\pm$ $0.0$ & $11.1$ & $1.00$ & $0$ \\",
        r"failed & -- & -- & -- & -- \\",
    ]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_latex_typesets_the_table_and_the_figure_within_a_column(study, tmp_path):
    (tmp_path / "odd.tex").write_text(format_latex_table(ROWS, LABELS, ERROR_METRIC, by_time=False))
    body = rf"\noindent\input{{{study.path}/table}}\par\noindent\includegraphics{{{study.path}/plot.pdf}}"
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\setlength{\textwidth}{252pt}"
    (tmp_path / "paper.tex").write_text(
        rf"{preamble}\begin{{document}}{body}\setbox0\hbox{{\input{{odd}}}}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"]
    assert "Overfull" not in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
