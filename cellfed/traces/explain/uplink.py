"""Explains the radio inputs of the selection policy for a subnode."""

from typing import Any

from cellfed.traces.describe import format_number
from cellfed.traces.explain.answer import ExplanationQuery
from cellfed.traces.records import Record

CHANNEL_FIELDS = ("gain_db", "sinr_db", "rate_bps", "error_rate", "mcs", "retransmissions")
INPUT_TEMPLATES = {
    "loss": "last loss {}",
    "update_norm": "last update's norm {}",
    "energy_spent_j": "{} J spent",
    "energy_left_j": "{} J left",
}


def explain_unavailability(query: ExplanationQuery, selection: Record) -> str:
    """Return why the subnode of `query` was not a candidate in the `selection` record, or "" if it is not recorded."""
    fields, subnode = selection["fields"], query.subnode
    if subnode in fields.get("busy", ()):
        selected_rounds = (record["round"] for _, record in query.iter_history("Selection"))
        return f"It was still executing its instruction of round {next(selected_rounds, 0)}."
    if subnode in fields.get("out_of_energy", ()):
        return "Its battery would not have lasted the round."
    if subnode in fields.get("in_outage", ()):
        return "Its link was in outage: too weak for the lowest modulation and coding scheme, even with repetitions."
    return "Every block was held by a subnode that was still training." * (subnode in fields.get("subnodes", ()))


def describe_radio_inputs(query: ExplanationQuery, selection: Record) -> list[str]:
    """Describe the channel state and the grant of the subnode of `query` in the `selection` record."""
    fields, reasons = selection["fields"], []
    row_index = fields["subnodes"].index(query.subnode)
    channel = {key: fields[key][row_index] for key in CHANNEL_FIELDS if key in fields}
    if channel and "free_blocks" in fields:
        best_index = max(range(len(fields["free_blocks"])), key=channel["sinr_db"].__getitem__)
        span = f"{format_number(min(channel['sinr_db']))} to {format_number(max(channel['sinr_db']))} dB"
        best_channel_text = _format_channel({key: values[best_index] for key, values in channel.items()})
        best_block = fields["free_blocks"][best_index]
        reasons.append(f"Its SINR on the blocks ran from {span}. On the best, {best_block}: {best_channel_text}.")
    elif channel:
        reasons.append(f"Its uplink: {_format_channel(channel)}.")
    input_texts = [
        text.format(format_number(fields[key][row_index]))
        for key, text in INPUT_TEMPLATES.items()
        if _has_value(fields, key, row_index)
    ]
    if _has_value(fields, "served_bps", row_index):
        input_texts.append(f"running mean rate {format_number(fields['served_bps'][row_index] / 1e6)} Mbit/s")
    reasons += [f"So far: {', '.join(input_texts)}."] if input_texts else []
    return [*reasons, *describe_grant(query, selection)]


def describe_grant(query: ExplanationQuery, selection: Record) -> list[str]:
    """Describe the block, the power and the estimated channel that `selection` grants to the subnode of `query`."""
    fields = selection["fields"]
    if query.subnode not in selection["destinations"] or "granted" not in fields:
        return []
    index = selection["destinations"].index(query.subnode)
    granted = {key: values[index] for key, values in fields["granted"].items()}
    grant_text = f"It was given block {granted['block']} at {format_number(granted['power_dbm'])} dBm"
    arrival = f", so a chance of {granted['arrival']:.1%} to arrive" * (granted["arrival"] < 1)
    reasons = [f"{grant_text}: {_format_channel(granted)}{arrival}."]
    if "gain_db" in granted and (query.get_setting("radio", "cells") or 1) > 1:
        reasons.append("That SINR is an estimate: the actual interference depends on the other cells' grants.")
    return reasons


def _has_value(fields: dict[str, Any], key: str, row_index: int) -> bool:
    return key in fields and fields[key][row_index] is not None


def _format_channel(channel_state: dict[str, Any]) -> str:
    parts = (
        [f"gain {format_number(channel_state['gain_db'])} dB, SINR {format_number(channel_state['sinr_db'])} dB"]
        if "gain_db" in channel_state
        else []
    )
    if "mcs" in channel_state:
        harq_text = f"{format_number(channel_state['retransmissions'])} retransmissions per transport block"
        parts.append(f"MCS {channel_state['mcs']:.0f} with {harq_text}")
    parts.append(f"{format_number(channel_state['rate_bps'] / 1e6)} Mbit/s")
    return ", ".join(parts + [f"error rate {channel_state['error_rate']:.1%}"] * bool(channel_state["error_rate"]))
