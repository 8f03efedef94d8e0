"""Writes a study's LaTeX table and figures from its CSV tables."""

from collections.abc import Callable, Mapping

from cellfed.studies.entries import read_entries
from cellfed.studies.figure_labels import FigureLabels
from cellfed.studies.latex import format_latex_table
from cellfed.studies.plot import remove_figures, write_figures
from cellfed.studies.tables import Findings
from cellfed.traces.metrics import get_metric_scale, load_task_metric
from cellfed_core.errors import escape_unprintable
from cellfed_core.storage.run_directory import write_atomically


def write_paper_outputs(
    findings: Findings, by_time: bool, custom_labels: Mapping[str, str] | None, report_progress: Callable[[str], None]
) -> None:
    """Write table.tex and the figures for `findings`, over emulated time if `by_time`, with `custom_labels`.

    Rows whose metric or unit differs from the first row's are omitted, since they cannot share an axis or a column.
    """
    remove_figures(findings.path)
    (findings.path / "table.tex").unlink(missing_ok=True)
    pairs = list(zip(findings.table, read_entries(findings.path), strict=True))
    measured_pairs = [(row, entry) for row, entry in pairs if row.get("mean") is not None]
    first_run = next((entry.runs[0].directory for _, entry in measured_pairs or pairs if entry.runs), None)
    if first_run is None:
        return
    metric, scale, labels = load_task_metric(first_run), get_metric_scale(first_run), FigureLabels(custom_labels or {})
    rows, entries = [], []
    for row, entry in pairs:
        if entry.runs and get_metric_scale(entry.runs[0].directory) != scale:
            notice = f"The figures and table.tex omit {entry.name}: its metric or unit differs from the first row's."
            report_progress(escape_unprintable(notice))
        else:
            rows.append(row if entry.has_radio else row | {"energy_j": None})
            entries.append(entry)
    references = [row | {"reference": labels.get_text(row["reference"])} for row in findings.references]
    settings = [{key: labels.format_value(value) for key, value in entry.labels.items()} for entry in entries]
    table = format_latex_table(rows, settings, metric, by_time, references, labels)
    write_atomically(findings.path / "table.tex", table.encode())
    write_figures(findings.path, [entry for entry in entries if entry.runs], metric, by_time, references, labels)
    for key in sorted(labels.custom.keys() - labels.used_keys):
        report_progress(f"The label {key!r} matches no setting, value or text in the figures and table.tex.")
