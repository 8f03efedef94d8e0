"""Explains which cell serves a subnode, and the cause of its last handover."""

from cellfed.traces.describe import format_number
from cellfed.traces.explain.answer import Answer, ExplanationQuery
from cellfed.traces.records import Record

TOPIC = "Cell"


def explain_cell(query: ExplanationQuery) -> list[Answer]:
    """Return the answer on the serving cell for `query`, or [] if the run has no handovers and only one cell."""
    completed, failed_attempts = None, []
    for line in query.iter_history("Handover"):
        if line[1]["fields"]["outcome"] == "completed":
            completed = line
            break
        failed_attempts.append(line[1])
    if not (completed or failed_attempts or len(query.trace_index.central_nodes) > 1):
        return []
    offset, configuration = next(query.iter_history("ResourceConfiguration"), (None, None))
    if configuration is None:
        return []
    cell = configuration["fields"].get("cell", 0)
    if completed and completed[1]["fields"]["target"] == cell:
        offset, handover = completed
        reasons = _explain_handover(query, handover)
    else:
        attach_reason = "as it heard that site best" if "radio" in query.settings else "which it was assigned"
        reasons = [f"It attached to cell {cell}, {attach_reason}, and has not been handed over since."]
    return [Answer(TOPIC, f"Cell {cell}.", reasons + _describe_failed_handovers(failed_attempts), offset)]


def _explain_handover(query: ExplanationQuery, handover: Record) -> list[str]:
    fields, round_text = handover["fields"], f"in round {handover['round']}"
    source, target = fields["source"], fields["target"]
    if fields["cause"] == "reestablishment":
        return [f"It lost cell {source}, and re-established in cell {target} {round_text}."]
    prefix = f"It was handed over from cell {source} {round_text}"
    if fields["cause"] == "operator":
        return [f"{prefix}, on an operator's order."]
    if fields["cause"] == "return":
        return [f"{prefix}, since its home cell was online again."]
    serving_dbm, target_dbm = fields["serving_dbm"], fields["target_dbm"]
    offset_db, hysteresis_db, time_to_trigger_s = (
        format_number(query.get_setting("radio", key)) for key in ("a3_offset_db", "hysteresis_db", "time_to_trigger_s")
    )
    return [
        f"{prefix}, on its measurement report (event A3).",
        f"It heard cell {target} at {target_dbm:.1f} dBm and cell {source} at {serving_dbm:.1f} dBm, "
        f"a lead of {target_dbm - serving_dbm:.1f} dB.",
        f"The lead had stayed above the offset of {offset_db} dB plus the hysteresis of {hysteresis_db} dB "
        f"for the time to trigger, {time_to_trigger_s} s.",
    ]


def _describe_failed_handovers(failed_attempts: list[Record]) -> list[str]:
    """Describe `failed_attempts`, which are ordered newest first."""
    if not failed_attempts:
        return []
    fields, count = failed_attempts[0]["fields"], len(failed_attempts)
    outcome_text = "was refused" if fields["outcome"] == "refused" else "failed"
    latest = (
        f"In round {failed_attempts[0]['round']}, "
        f"a handover to cell {fields['target']} {outcome_text}: {fields.get('reason')}."
    )
    return [latest, *[f"That was the last of {count} attempts."] * (count > 1)]
