"""One-line summaries of trace records, shared by all views."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from cellfed.traces.records import UNAVAILABLE_STATES, Record, format_enum_value, sort_naturally

Fields = dict[str, Any]
HANDOVER_CAUSES = {
    "a3": "event A3",
    "operator": "ordered by an operator",
    "reestablishment": "re-establishment",
    "return": "its home cell is online again",
}
MASKING_STAGES = {
    **dict.fromkeys(("KeyRequest", "PublicKeys"), "stage 1, advertise keys"),
    **dict.fromkeys(("NeighbourKeys", "SecretShares"), "stage 2, share keys"),
    "NeighbourShares": "stage 3, masked input",
    **dict.fromkeys(("UnmaskRequest", "UnmaskShares"), "stage 4, unmasking"),
}
"""The stages of SecAgg+, by message."""


def format_byte_count(byte_count: float) -> str:
    """Format `byte_count` in B, kB, MB or GB."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            return f"{byte_count / scale:.1f} {unit}"
    return f"{byte_count:.0f} B"


def format_number(value: object) -> str:
    """Format `value` compactly. None denotes a number that is not finite."""
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "not finite" if value is None else str(value)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_truncated_list(names: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `names`, followed by the number omitted."""
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def describe_delivery(record: Record) -> str:
    """Return the delivery mode of `record`, such as `unicast` or `multicast group 3`, or "" for an event."""
    if record.get("repair"):
        return "unicast repair"
    if record.get("lost"):
        return "unicast, lost"
    return f"multicast group {record['group']}" if record["mode"] == "multicast" else record["mode"] or ""


def sort_by_weight(weights: dict[str, float]) -> list[tuple[str, float]]:
    """Return the items of `weights` in descending order of weight."""
    return sorted(weights.items(), key=lambda entry: -entry[1])


def describe_record(record: Record) -> str:
    """Summarize the main fields of `record`. The caller must escape the result, which contains raw names."""
    parts = _DESCRIBERS.get(record["message"], _describe_scalars)(record["fields"])
    if record["message"] == "Selection":
        parts.append(f"{len(record['destinations'])} selected")
    if "mcs" in record:
        parts.append(f"MCS {record['mcs']}")
    if masking_stage := MASKING_STAGES.get(record["message"]):
        parts[0] = f"{masking_stage}: {parts[0]}"
    if record.get("harq_retransmissions"):
        parts.append(format_count(record["harq_retransmissions"], "HARQ retransmission"))
    if retransmission_count := record.get("retransmission"):
        parts.insert(0, f"retransmission {retransmission_count}")
    if record.get("counted") is False:
        parts.append("for the saved model, and not counted")
    if owner := record.get("owner"):
        parts[0] += f" for {owner}"
    return ", ".join(part for part in parts if part)


def _describe_scalars(fields: Fields, *keys: str) -> list[str]:
    def format_field(key: str, value: object) -> str:
        name = key.replace("_", " ")
        if isinstance(value, bool):
            return name if value else f"not {name}"
        if key in ("type", "reason"):
            return format_enum_value(value) if key == "type" else str(value)
        return (
            f"{name.removesuffix(' s')} {format_number(value)} s"
            if key.endswith("_s")
            else f"{name} {format_number(value)}"
        )

    items = ((key, fields.get(key)) for key in keys or fields)
    return [format_field(key, value) for key, value in items if value != "" and isinstance(value, str | int | float)]


def _build_scalar_describer(*keys: str) -> Callable[[Fields], list[str]]:
    return lambda fields: _describe_scalars(fields, *keys)


def _describe_activation(fields: Fields) -> list[str]:
    outcome = str(fields.get("outcome", "")).removeprefix("ACTIVATION_OUTCOME_").replace("_", " ").lower()
    is_candidate = outcome in ("activated", "rejected")
    decision = f"v{fields.get('version', 0)} {outcome}" if is_candidate else outcome
    return [decision, *_describe_scalars(fields, "active_version", "loss", "previous_loss")]


def _describe_model_header(header: Fields) -> list[str]:
    return [
        "" if header.get("part", "PART_WHOLE") == "PART_WHOLE" else format_enum_value(header["part"]),
        f"difference from v{header['base_version']}" if "base_version" in header else "",
        header.get("compressor", {}).get("name") or format_enum_value(header.get("compression", "")),
    ]


def _format_bundle_name(name: str) -> str:
    if name.startswith("trial_"):
        return f"trial ({name.removeprefix('trial_')})"
    return "individualized" if name == "own" else name


def _describe_model_delivery(fields: Fields) -> list[str]:
    header = fields.get("header", {})
    name = header.get("name")
    kind = _format_bundle_name(name) if name else format_enum_value(fields.get("type", "model"))
    return [f"{kind} v{header.get('version', 0)}", *_describe_model_header(header)]


def _describe_upload(fields: Fields) -> list[str]:
    if failure := fields.get("failure"):
        return [f"failed: {failure}"]
    headers = fields.get("parts", [])
    names = dict.fromkeys(_format_bundle_name(header.get("name") or "model") for header in headers)
    return [
        format_count(fields["sample_count"], "sample") if "sample_count" in fields else "",
        format_count(fields["steps"], "step") if "steps" in fields else "",
        "" if names.keys() <= {"model"} else " + ".join(names),
        *dict.fromkeys(part for header in headers for part in _describe_model_header(header)),
        *_describe_scalars(fields, "validation_loss"),
    ]


def _describe_instruction(fields: Fields) -> list[str]:
    iterations = fields.get("parameters", {}).get("iterations")
    training_text = format_count(iterations, "iteration") if iterations else "no training"
    return [
        f"{format_enum_value(fields.get('type', 'model'))} v{fields.get('version', 0)}",
        training_text,
        "to catch up" if fields.get("catch_up") else "",
        *_describe_scalars(fields, "resource_block"),
        f"acknowledges round {fields['acknowledged_round']}" if fields.get("acknowledged_round") else "",
    ]


def _describe_groups(fields: Fields) -> list[str]:
    members: dict[int, list[str]] = {}
    for subnode, group in fields.get("groups", {}).items():
        members.setdefault(group, []).append(subnode)
    return [
        f"group {group} = {format_truncated_list(sort_naturally(ids), 12)}" for group, ids in sorted(members.items())
    ]


def _describe_test(fields: Fields) -> list[str]:
    tested = [kind for kind in ("global", "individualized") if fields.get(f"test_{kind}")]
    return [fields.get("trigger", ""), " and ".join(tested), *_describe_scalars(fields, "threshold", "period")]


def _describe_test_result(fields: Fields) -> list[str]:
    flagged = [model for model in ("global", "individualized") if f"{model}_above" in fields]
    return _describe_scalars(fields, "global_loss", "individualized_loss", "gain") or [
        f"{model} {'above' if fields[f'{model}_above'] else 'within'} the threshold" for model in flagged
    ]


def _describe_type_decision(fields: Fields) -> list[str]:
    previous_type, new_type = format_enum_value(fields.get("previous") or ""), format_enum_value(fields.get("type"))
    change = f"stays {new_type}" if previous_type == new_type else f"becomes {new_type}"
    return [change, *_describe_scalars(fields, "rule"), "capped" if fields.get("capped") else ""]


def _describe_mixing(fields: Fields) -> list[str]:
    weights = sort_by_weight(fields.get("weights", {}))
    return [format_truncated_list([f"{weight:.0%} {name}" for name, weight in weights], 3)]


def _describe_analog_sum(fields: Fields) -> list[str]:
    return [
        format_count(fields.get("values", 0), "value"),
        f"sent {fields['repetitions']} times" if fields.get("repetitions", 1) > 1 else "",
        f"error {format_number(fields['snr_db'])} dB under the sum" if "snr_db" in fields else "no error",
        f"{fields.get('cut_off', 0):.1%} cut off",
        "discarded" if fields.get("discarded") else "",
    ]


def _describe_aggregation(fields: Fields) -> list[str]:
    max_staleness = max(fields.get("staleness", [0]))
    return [*_describe_scalars(fields), f"up to {format_count(max_staleness, 'round')} stale" if max_staleness else ""]


def _describe_selection(fields: Fields) -> list[str]:
    return _describe_scalars(fields, "policy", "resource_blocks", "sampling_rate") + [
        f"{len(fields[key])} {state}" for key, state in UNAVAILABLE_STATES.items() if key in fields
    ]


def _describe_unmasking(fields: Fields) -> list[str]:
    return [
        f"sum of {fields.get('terms', 0)}",
        f"{fields['dropped']} dropped out" if fields.get("dropped") else "",
        f"{fields.get('shares', 0)} shares for each secret",
        "with secret weights" if fields.get("repeated") else "",
    ]


def _describe_retraining(fields: Fields) -> list[str]:
    cause_counts = Counter(fields.get("causes", {}).values())
    causes = [f"{cause} in {format_count(count, 'subnode')}" for cause, count in sorted(cause_counts.items())]
    return [*causes, f"for {format_count(fields.get('rounds', 0), 'round')}"]


def _describe_handover(fields: Fields) -> list[str]:
    outcome = fields.get("outcome", "completed")
    return [
        f"cell {fields.get('source', 0)} to cell {fields.get('target', 0)}",
        HANDOVER_CAUSES.get(fields.get("cause", ""), ""),
        "" if outcome == "completed" else f"{outcome}: {fields.get('reason')}",
    ]


def _describe_subnode(fields: Fields) -> list[str]:
    return [fields.get("subnode", "")]


def _describe_acknowledgement(fields: Fields) -> list[str]:
    return [*_describe_subnode(fields), f"refused: {fields['refusal']}" if "refusal" in fields else "admitted"]


def _describe_measurement_report(fields: Fields) -> list[str]:
    return [f"cell {fields.get(role, 0)} at {fields.get(f'{role}_dbm', 0):.1f} dBm" for role in ("serving", "target")]


def _describe_cell(fields: Fields) -> list[str]:
    """Describe a cell. Cell 0 is the protobuf default and is therefore absent from `fields`."""
    return [f"cell {fields.get('cell', 0)}", *_describe_scalars(fields, "surroundings", "reason")]


def _build_constant_describer(text: str) -> Callable[[Fields], list[str]]:
    """Return a describer that always yields `text`, for messages whose fields are all redacted."""
    return lambda _: [text]


_DESCRIBERS: dict[str, Callable[[Fields], list[str]]] = {
    "ActivationReport": _describe_activation,
    "FederatedModelDelivery": _describe_model_delivery,
    "LocalModelUpload": _describe_upload,
    "TrainingInstruction": _describe_instruction,
    "GroupNumber": _describe_groups,
    "TestSignalling": _describe_test,
    "TypeDecision": _describe_type_decision,
    "Mixing": _describe_mixing,
    "InitialModel": lambda fields: _describe_scalars(fields.get("blueprint", {}), "structure", "task"),
    "Measurement": lambda fields: [
        *_describe_scalars(fields.get("metrics", {})),
        *_describe_scalars(fields, "global_metric"),
    ],
    "LocalModelRelay": lambda fields: [f"from {fields.get('subnode', '')}", *_describe_scalars(fields, "staleness")],
    "TestResult": _describe_test_result,
    "LocalTraining": _build_scalar_describer("type", "iterations", "training_s", "resource_block"),
    "ResourceConfiguration": _describe_cell,
    "MeasurementReport": _describe_measurement_report,
    "HandoverRequest": lambda fields: [*_describe_subnode(fields), *_describe_handover(fields)],
    "HandoverAcknowledgement": _describe_acknowledgement,
    "HandoverComplete": _describe_subnode,
    "ContextRelease": _describe_subnode,
    "CellSum": lambda fields: [format_count(int(fields.get("samples", 0)), "sample")],
    "HandoverCommand": _describe_cell,
    "Handover": _describe_handover,
    "CellLost": _describe_cell,
    "CellsCombined": lambda fields: [
        f"cells {format_truncated_list([str(cell) for cell in fields.get('cells', ())], 12)}"
    ],
    "DataProfile": _build_scalar_describer("training_rows", "validation_rows", "test_rows"),
    "JoinRequest": _build_scalar_describer("private_data", "capability"),
    "Admission": _build_scalar_describer("type", "catch_up_iterations"),
    "Selection": _describe_selection,
    "Positions": lambda fields: [f"of {format_count(len(fields.get('subnodes', ())), 'subnode')}"],
    "AnalogSum": _describe_analog_sum,
    "Attack": lambda fields: [str(fields.get("attack", ""))],
    "Aggregation": _describe_aggregation,
    "Tuning": lambda fields: [
        str(fields.get("reason", "")),
        *_describe_scalars(fields, "restored_round", "learning_rate", "iterations", "weight_decay"),
    ],
    "RoundLost": lambda fields: [str(fields.get("reason", ""))],
    "UploadLost": lambda fields: [f"after {format_count(fields.get('tries', 1) - 1, 'retransmission')}"],
    "KeyRequest": _build_constant_describer("a masked sum begins"),
    "PublicKeys": _build_constant_describer("for its channels and its masks"),
    "NeighbourKeys": lambda fields: [f"index {fields.get('place', 0)} in the ring"],
    "SecretShares": _build_constant_describer("sealed for its neighbours"),
    "NeighbourShares": _build_constant_describer("sealed by its neighbours"),
    "UnmaskRequest": _build_constant_describer("which neighbours are in the sum"),
    "UnmaskShares": _build_constant_describer("one share for each neighbour"),
    "Unmasking": _describe_unmasking,
    "StatisticsRequest": lambda fields: [format_enum_value(fields.get("statistic", ""))],
    "StatisticsUpload": _build_constant_describer("its term of the sum"),
    "Noise": _build_scalar_describer("noise_multiplier", "sampling_rate", "epsilon"),
    "SummedUpdate": _build_constant_describer("the mean of the uploads"),
    "JoinRefused": lambda fields: [fields.get("subnode", ""), fields.get("reason", "")],
    "Retraining": _describe_retraining,
    "Finished": _build_scalar_describer("reason"),
    "Started": _build_scalar_describer("run", "metric"),
    "Resumed": lambda fields: [
        *_describe_scalars(fields, "finished_rounds"),
        *(f"{key} {old} to {new}" for key, (old, new) in fields.get("changed", {}).items()),
    ],
}
