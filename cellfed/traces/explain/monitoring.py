"""Explains a subnode's check for drift, and why it is retrained or idle."""

from cellfed.traces.describe import format_count, format_number
from cellfed.traces.explain.answer import Answer, ExplanationQuery
from cellfed.traces.filters import Filter
from cellfed.traces.records import Record

TOPIC = "Monitoring"
RETRAINING_CAUSES = {
    "drift": "reported drift",
    "growth": "had enough new training rows (lifecycle.growth_factor)",
    "move": "took over other rows in a scripted move",
    "schedule": "was due: under privacy.epsilon, retraining follows a schedule and not the rows",
}


def explain_monitoring(query: ExplanationQuery) -> list[Answer]:
    """Return the answers on the check and the retraining of the subnode in `query`, or [] if it was not checked."""
    own_records = Filter([query.subnode], messages=["MonitoringReport", "DriftReport"])
    lines = {line[1]["message"]: line for line in query.trace_index.iter_round_records(query.round, own_records)}
    if "MonitoringReport" not in lines:
        return []
    offset, fields = lines["MonitoringReport"][0], lines["MonitoringReport"][1]["fields"]
    row_counts = (fields.get(f"{split}_rows", 0) for split in ("training", "validation", "test"))
    reasons = ["It holds {} training, {} validation and {} test rows.".format(*row_counts)]
    new_rows = format_count(int(fields.get("new_rows", 0)), "new row")
    if "DriftReport" in lines:
        offset, drift = lines["DriftReport"]
        verdict, reasons = f"Drift, with {new_rows}.", [*_describe_drift(drift), *reasons]
    elif fields.get("is_checked"):
        verdict = f"No drift, with {new_rows}."
    else:
        verdict = f"Not tested for drift, with {new_rows}."
    return [Answer(TOPIC, verdict, reasons, offset), *_explain_retraining(query)]


def describe_idleness(query: ExplanationQuery) -> Answer | None:
    """Return the answer on selection if the subnode in `query` did not train because it needs no retraining."""
    for offset, record in query.trace_index.iter_round_records(query.round, Filter(messages=["Idle"])):
        if not record["destinations"] or query.subnode in record["destinations"]:
            return Answer("Selection", "Idle.", [f"It was not a candidate, as {record['fields']['reason']}."], offset)
    return None


def _describe_drift(record: Record) -> list[str]:
    fields = record["fields"]
    rows = format_count(int(fields.get("row_count", 0)), "row")
    z_score, threshold = format_number(fields.get("z_score")), format_number(fields.get("threshold"))
    if fields.get("from_inputs"):
        shift = f" by {format_number(fields['feature_shift'])} standard deviations" if "feature_shift" in fields else ""
        return [
            f"In {rows} without labels, a feature changed{shift}: z = {z_score}, above {threshold}.",
            "Retraining waits for labelled rows.",
        ]
    losses = (
        f"{format_number(fields['loss'])} against {format_number(fields.get('reference_loss'))}"
        if "loss" in fields
        else "higher than"
    )
    reasons = [f"Its loss on {rows} before training was {losses} on earlier rows: z = {z_score}, above {threshold}."]
    return reasons + ["It no longer uses its earlier rows (lifecycle.obsolete_factor)."] * ("obsoletes_rows" in fields)


def _explain_retraining(query: ExplanationQuery) -> list[Answer]:
    if describe_idleness(query):
        return []
    latest_line, retrainings = None, Filter(messages=["Retraining"])
    for offset, record in query.trace_index.iter_records_backwards(query.round, retrainings):
        if record["round"] + record["fields"]["rounds"] <= query.round:
            break
        if cause := record["fields"]["causes"].get(query.subnode):
            return [Answer("Retraining", f"In round {record['round']} it {RETRAINING_CAUSES[cause]}.", [], offset)]
        latest_line = latest_line or (offset, record)
    if latest_line is None:
        return []
    subnode, cause = min(latest_line[1]["fields"]["causes"].items())
    reason = f"In round {latest_line[1]['round']}, {subnode} {RETRAINING_CAUSES[cause]}."
    return [Answer("Retraining", "It shares a model that is being retrained.", [reason], latest_line[0])]
