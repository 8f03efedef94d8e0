"""Tests that parse each output format of `cellfed trace` as its consumer would."""

import json
import re

import pytest

from tests.cellfed.traces.commands import read_trace_records, run_cli
from tests.cellfed.traces.scripted import MALICIOUS_NAMES, MODEL_BYTES
from tests.cellfed.traces.wireshark import assert_all_messages_decoded, decode_with_tshark


def render_trace(run, output_format, *filters):
    return run_cli("trace", run.path, "--format", output_format, *filters).stdout


def test_table_has_one_row_per_trace_record(run):
    header, *rows = render_trace(run, "table").splitlines()
    assert header.split()[:3] == ["time", "round", "step"]
    assert all(line["message"] in row for line, row in zip(read_trace_records(run), rows, strict=True))
    multicast = render_trace(run, "table", "--mode", "multicast", "--round", "2").splitlines()[1]
    assert " ".join(multicast.split()[1:]) == (
        "2 S24 central-node > 3 subnodes FederatedModelDelivery multicast group 7 52.0 kB global v2"
    )


def test_the_text_ladder_draws_each_mode_and_direction_differently(run):
    ladder = render_trace(run, "ladder")
    for arrow in ("◄≈+ broadcast ≈+┤", "◄═+ multicast group 7 ═+┤", "◄─+ unicast ─+┤", "├─+ unicast ─+►", "│◄───┤"):
        assert re.search(arrow, ladder)
    assert "s1, s2, s3" in ladder


@pytest.mark.parametrize("output_format", ["table", "ladder", "jsonl", "mermaid", "perfetto"])
def test_names_cannot_inject_terminal_escapes_or_formulas(hostile_run, output_format):
    lines = render_trace(hostile_run, output_format).split("\n")
    assert all(line.isprintable() for line in lines)
    assert not any(line.lstrip().startswith(("=", "+", "@", "%%")) for line in lines)


def test_jsonl_round_trips_malicious_names(hostile_run):
    assert list(map(json.loads, render_trace(hostile_run, "jsonl").splitlines())) == read_trace_records(hostile_run)


def test_names_cannot_inject_mermaid_statements(hostile_run):
    header, *statements = render_trace(hostile_run, "mermaid").splitlines()
    text_pattern = r"(?:[\w .,()-]|#\d+;)+"
    grammar = rf"    (?:participant n\d+ as|Note over n\d+:|n\d+(?:->>|-\)|--\))n\d+:) {text_pattern}"
    assert header == "sequenceDiagram"
    assert [line for line in statements if not re.fullmatch(grammar, line)] == []
    unescaped_text = re.sub(r"#(\d+);", lambda code: chr(int(code[1])), "\n".join(statements))
    assert f" as {MALICIOUS_NAMES[0]}\n" in unescaped_text


def test_mermaid_draws_a_multicast_once(run):
    assert render_trace(run, "mermaid", "--mode", "multicast", "--round", "1").splitlines()[1:] == [
        "    participant n0 as central-node",
        "    participant n1 as multicast group 7",
        "    Note over n0: round 1",
        "    n0-)n1: S24 FederatedModelDelivery for s1, s2, s3 (global v1)",
    ]


def test_perfetto_has_an_arrow_for_each_receiver_and_a_slice_for_each_phase(run):
    events = json.loads(render_trace(run, "perfetto"))["traceEvents"]
    starts, ends = ([event["id"] for event in events if event["ph"] == phase] for phase in "sf")
    assert starts == ends
    assert len(set(starts)) == sum(
        len(line["destinations"]) for line in read_trace_records(run) if line["kind"] == "message"
    )
    (thread_id,) = (event["tid"] for event in events if event["pid"] == 2 and event["args"].get("name") == "s3")
    slices = [
        (event["name"], event["ts"], event["dur"])
        for event in events
        if event["ph"] == "X" and event["tid"] == thread_id
    ]
    assert slices[:3] == [("downlink", 0, 100_000), ("training", 100_000, 700_000), ("uplink", 800_000, 200_000)]


def test_tshark_decodes_names_and_fields_from_protobuf_schema(run, tmp_path):
    text = decode_with_tshark(run, tmp_path)
    assert_all_messages_decoded(text, run)
    assert "sample_count = 103" in text
    assert "type = MODEL_TYPE_INDIVIDUALIZED" in text


def test_packet_has_node_hostnames_and_full_message_size(run, tmp_path):
    fields = ["-e", "ip.src_host", "-e", "ip.dst_host", "-e", "frame.len", "-e", "ip.checksum.status"]
    text = decode_with_tshark(
        run, tmp_path, "-o", "ip.check_checksum:TRUE", "-Y", "ip.dst == 239.0.0.7", "-T", "fields", *fields
    )
    assert text.splitlines() == [f"central-node\tgroup-7\t{MODEL_BYTES + 28}\t1"] * 3


def test_tshark_decodes_malicious_names_as_values(hostile_run, tmp_path):
    text = decode_with_tshark(hostile_run, tmp_path)
    assert f"subnode = {MALICIOUS_NAMES[0]}" in text
    assert_all_messages_decoded(text, hostile_run)
    assert "\x1b" not in text
