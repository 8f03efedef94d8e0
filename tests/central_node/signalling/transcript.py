"""Formats a run's trace as a transcript and compares it with the stored one."""

import json
from pathlib import Path

from cellfed.traces.filters import Filter

SLOPES = {"a": 1, "b": 1, "c": 1, "z": -1}
OMITTED_MESSAGES = ("Selection", "Positions", "Aggregation", "Mixing")
DETAIL_FIELDS = {
    "FederatedModelDelivery": ("type", "header.name", "header.part", "header.version", "header.base_version"),
    "TrainingInstruction": ("type", "resource_block", "from_initial", "acknowledged_round"),
    "LocalModelUpload": ("parts.name", "parts.part", "parts.base_version", "failure"),
    "TestSignalling": ("trigger", "test_global", "test_individualized", "form", "period", "deferred"),
    "InitialModel": ("blueprint.structure", "parts.part"),
    "GroupNumber": ("groups",),
    "Admission": ("type", "unicast_resource", "catch_up_iterations"),
    "TypeDecision": ("rule", "previous", "type", "capped"),
    "Left": ("reason",),
    "Rejected": ("reason",),
    "MeasurementReport": ("serving", "target"),
    "HandoverRequest": ("cause", "source", "target"),
    "HandoverAcknowledgement": ("refusal",),
    "HandoverCommand": ("cell",),
    "Handover": ("cause", "source", "target", "outcome"),
    "CellLost": ("cell",),
    "CellSum": ("samples",),
}


def get_field_by_path(fields, path):
    key, _, remaining_path = path.partition(".")
    if isinstance(fields, list):
        values = [value for element in fields if (value := get_field_by_path(element, path)) is not None]
        return "+".join(map(str, values)) or None
    value = fields.get(key)
    return get_field_by_path(value, remaining_path) if remaining_path and value is not None else value


def format_record(record):
    fields, details = record["fields"], []
    for path in DETAIL_FIELDS.get(record["message"], ()):
        if (value := get_field_by_path(fields, path)) not in (None, False) or (value == 0 and value is not False):
            text = str(value).removeprefix("MODEL_TYPE_").removeprefix("RESULT_FORM_").replace("PART_", "").lower()
            details.append(path.split(".")[-1] + ("" if value is True else f"={text}"))
    if (result := fields if record["message"] == "TestResult" else fields.get("test_result")) is not None:
        flags = [f"{key}={value}".lower() if isinstance(value, bool) else key for key, value in result.items()]
        details.append(f"result({', '.join(flags)})")
    mode = {"multicast": f" [group {record['group']}]", "broadcast": " [broadcast]"}.get(record["mode"], "")
    arrow = " -> " if record["kind"] == "message" else " : "
    route = f"{record['source']}{arrow}{','.join(record['destinations'])}{mode}{' [repair]' * record.get('repair', 0)}"
    route = route.replace("central-node", "central").replace("ai-mgmt-node", "manager")
    return f"{record['round']} {record['step']:5} {route:32} {record['message']} {' '.join(details)}".rstrip()


def involves_subnode(record, subnode):
    is_named = record["message"].startswith(("Handover", "Context")) and record["fields"].get("subnode") == subnode
    return not subnode or is_named or record["message"] == "CellLost" or Filter(nodes=[subnode]).matches_record(record)


def assert_transcript_matches(request, name, result, purpose, settings, subnode, first_round):
    transcript_lines = [
        f"# {purpose}",
        "# Subnodes: "
        f"{', '.join(f'{subnode_id} learns y = {SLOPES[subnode_id]} x' for subnode_id in result.summary['subnodes'])}.",
        "# Settings: those of LINEAR in tests/cluster.py, and",
        *(f"#   {key} = {json.dumps(value)}" for key, value in settings.items()),
        f"# Shown: {f'what concerns {subnode}' if subnode else 'everything'}, from round {first_round} on.",
        "",
    ]
    transcript_lines += [
        format_record(record)
        for record in result.trace()
        if record["round"] >= first_round
        and record["message"] not in OMITTED_MESSAGES
        and involves_subnode(record, subnode)
    ]
    path = Path(__file__).parent / "transcripts" / f"{name}.txt"
    if request.config.getoption("--update-transcripts"):
        path.write_text("\n".join(transcript_lines) + "\n")
    assert transcript_lines == path.read_text().splitlines()
