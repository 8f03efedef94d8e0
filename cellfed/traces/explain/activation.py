"""Explains which model version is active on a subnode, and why."""

from cellfed.traces.describe import format_count, format_number
from cellfed.traces.explain.answer import Answer, ExplanationQuery
from cellfed.traces.records import Record

TOPIC = "Active model"
SWITCHES = ("ACTIVATED", "FALLBACK_TO_GLOBAL", "FALLBACK_TO_EARLIER", "ROLLED_BACK", "RELEASED")


def explain_activation(query: ExplanationQuery) -> list[Answer]:
    """Return the answer on the active version for `query`, or [] if the subnode has reported no decision."""
    if not (query.get_setting("lifecycle", "enabled") or query.trace_index.run_directory.rollback_order.exists()):
        return []
    lines: list[tuple[int, Record]] = []
    for line in query.iter_history("ActivationReport"):
        is_switch = _get_outcome(line[1]) in SWITCHES
        if is_switch or not lines or line[1]["round"] == query.round:
            lines.append(line)
        if is_switch and (line[1]["round"] < query.round or _get_outcome(line[1]) != "ACTIVATED"):
            break
    if not lines:
        return []
    offset, latest = lines[0]
    version = latest["fields"].get("active_version")
    verdict = "None yet." if version is None else f"Version {version}."
    return [Answer(TOPIC, verdict, [_explain_report(record) for _, record in reversed(lines)], offset)]


def _get_outcome(record: Record) -> str:
    return str(record["fields"].get("outcome", "")).removeprefix("ACTIVATION_OUTCOME_")


def _explain_report(record: Record) -> str:
    fields = record["fields"]
    candidate, active = fields.get("version", 0), fields.get("active_version")
    decision = {
        "ACTIVATED": f"candidate {candidate} became active, since it beat the previous model",
        "REJECTED": f"candidate {candidate} was rejected, since it did not beat the active model",
        "FALLBACK_TO_GLOBAL": f"its model failed, so it fell back to the global model of version {active}",
        "FALLBACK_TO_EARLIER": f"its model failed, so it fell back to the earlier version {active}",
        "NO_FALLBACK": "its model failed, but neither the global model nor an earlier version was better",
        "ROLLED_BACK": f"an operator rolled it back to version {active}",
        "VERSION_MISSING": "an operator ordered a rollback to a version that it does not have",
        "RELEASED": "an operator released the rollback",
    }.get(_get_outcome(record), "it reported an unknown decision")
    if "previous_loss" in fields:
        rows = format_count(fields["row_count"], "validation row") if "row_count" in fields else "its training rows"
        decision += f": loss {format_number(fields['loss'])} against {format_number(fields['previous_loss'])} on {rows}"
    return f"In round {record['round']}, {decision}."
