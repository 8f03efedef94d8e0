"""Formats the output of `cellfed evaluate`."""

from collections.abc import Mapping
from typing import Any

from cellfed.cli.display import align_columns, format_baseline_comparison, format_number, format_small_test_set_warning
from cellfed_core.errors import escape_unprintable
from cellfed_core.models.trivial_baselines import TRIVIAL_BASELINES


def format_evaluation_lines(scores: Mapping[str, Any]) -> list[str]:
    """Return the text lines for `scores`, the return value of `Result.evaluate`."""
    metric, subnodes = scores["metric"], scores["subnodes"]
    metric_name, rows = metric["name"], [("subnode", "model", "rows", metric["name"], "trivial")]
    for subnode_id, subnode_scores in subnodes.items():
        baseline = next((value for key, value in subnode_scores["metrics"].items() if key in TRIVIAL_BASELINES), None)
        model = subnode_scores["type"] if subnode_scores["model"] in (None, subnode_id) else subnode_scores["model"]
        metric_text = format_number(subnode_scores["metric"])
        row_count = str(subnode_scores["test_rows"])
        rows.append((escape_unprintable(subnode_id), model, row_count, metric_text, format_number(baseline)))
    pooled_scores_text = ", ".join(
        f"{key} {format_number(value)}" for key, value in scores["all_rows"].items() if key not in TRIVIAL_BASELINES
    )
    lines = [
        f"{metric_name} over subnodes: mean {format_number(metric['mean'])}, worst {format_number(metric['worst'])}",
        *format_small_test_set_warning(scores),
        *format_baseline_comparison(metric),
        *[f"Excluded, as {metric_name} is undefined on their rows: {', '.join(metric['left_out'][:20])}"]
        * bool(metric["left_out"]),
        f"All {sum(subnode_scores['test_rows'] for subnode_scores in subnodes.values())} rows together: "
        f"{pooled_scores_text}",
    ]
    return [escape_unprintable(line) for line in (*align_columns(rows), *lines)]
