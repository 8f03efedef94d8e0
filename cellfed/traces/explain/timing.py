"""Explains how long a subnode trained and what became of its upload, from the round's timeline."""

from cellfed.traces.describe import format_count, format_number
from cellfed.traces.explain.answer import ExplanationQuery
from cellfed.traces.filters import Filter
from cellfed.traces.records import ANALOG_SUM
from cellfed.traces.timeline import RoundTimeline, TrainingBar, build_round_timeline


def describe_training(query: ExplanationQuery) -> list[str]:
    """Describe the actual timing and the upload of the subnode in `query`, which can differ from the estimates."""
    timeline, reasons = build_round_timeline(query.trace_index, query.round), []
    if bar := timeline.find_bar(query.subnode):
        reasons = [*_describe_timing(timeline, bar), *_describe_analog_sum(query), *_describe_upload(timeline, bar)]
    if duration_s := timeline.fine_tuning_s.get(query.subnode):
        reasons.append(f"After this last round, it fine-tuned for {format_number(duration_s)} s.")
    return reasons


def _describe_timing(timeline: RoundTimeline, bar: TrainingBar) -> list[str]:
    if not (bar.has_trained and timeline.length_s) or (timeline.is_buffered and not bar.has_ended):
        return []
    end_text, length_text = format_number(bar.end_s), format_number(timeline.length_s)
    if timeline.straggler == bar.subnode:
        return [f"As it turned out, it was the straggler: it finished last, after {end_text} s."]
    return [f"It finished after {end_text} s, and the round took {length_text} s."]


def _describe_analog_sum(query: ExplanationQuery) -> list[str]:
    reasons = []
    for _, record in query.trace_index.iter_round_records(query.round, Filter([query.subnode], messages=[ANALOG_SUM])):
        fields = record["fields"]
        error = f", whose error was {format_number(fields['snr_db'])} dB under it" if "snr_db" in fields else ""
        reasons.append(f"Its update went into an analog sum of {len(record['sources'])}{error}.")
        reasons += ["Its power limit set everyone's amplitude."] * (fields.get("weakest") == query.subnode)
    return reasons


def _describe_upload(timeline: RoundTimeline, bar: TrainingBar) -> list[str]:
    reasons, retransmission_text = [], format_count(bar.retransmissions, "retransmission")
    if bar.mcs is not None:
        blocks_text = format_count(bar.transport_blocks, "transport block")
        harq_text = format_count(bar.harq_retransmissions, "HARQ retransmission")
        reasons.append(f"Its upload took {blocks_text} at MCS {bar.mcs}, and {harq_text}.")
    if bar.retransmissions and bar.outcome not in ("lost", "in_flight"):
        reasons.append(f"Its upload arrived after {retransmission_text}.")
    match bar.outcome:
        case "lost":
            cause = f"since {bar.reason}" if bar.reason else f"after {retransmission_text}"
            reasons.append(f"The radio lost its upload, {cause}, so it rolls that training back.")
        case "abandoned":
            reasons.append(f"Its upload never arrived: {bar.reason}.")
        case "in_flight" if timeline.is_complete:
            reasons.append("The round ended before its upload arrived.")
        case "arrived" if timeline.is_complete:
            reasons.append(f"Its upload arrived, but is in no aggregate: {timeline.loss_reason or 'it dropped out'}.")
        case "aggregated" if bar.staleness:
            stale_text, weight = format_count(bar.staleness, "round"), format_number((1 + bar.staleness) ** -0.5)
            reasons.append(f"Its upload arrived {stale_text} stale, and counted with the weight {weight}.")
    return reasons
