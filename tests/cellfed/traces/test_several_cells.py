"""Tests of the trace readers on a real trace of three central nodes."""

import json
import re

import pytest

from cellfed.traces.explain import explain_subnode
from cellfed.traces.trace_index import TraceIndex
from tests.cellfed.traces.commands import run_cli
from tests.cellfed.traces.three_cells import simulate_three_cells
from tests.cellfed.traces.wireshark import assert_all_messages_decoded, decode_with_tshark


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return simulate_three_cells(tmp_path_factory.mktemp("cells")).directory


def run_trace_command(run, *options):
    return run_cli("trace", run.path, *options).stdout


def test_subnode_ladder_shows_handover_on_both_cell_lanes(run):
    ladder = run_trace_command(run, "--format", "ladder", "--node", "ue-001", "--round", 2).splitlines()
    assert ladder[0].endswith("central-node 0    1    2    ai-mgmt-node")
    rows = (re.search(r"[│├●].*[│┤●] (?:Handover\w*|MeasurementReport|ContextRelease)", line) for line in ladder)
    assert [row[0] for row in rows if row] == [
        "├────── unicast ──────►│    │    │    │ MeasurementReport",
        "│                      ├─────────────►│ HandoverRequest",
        "│                      │    │◄────────┤ HandoverRequest",
        "│                      │    ├────────►│ HandoverAcknowledgement",
        "│                      │◄─────────────┤ HandoverAcknowledgement",
        "│◄────── unicast ──────┤    │    │    │ HandoverCommand",
        "│                      │    ├────────►│ HandoverComplete",
        "│                      │◄─────────────┤ ContextRelease",
        "│                      │    │    │    ● Handover",
    ]


def test_mermaid_and_perfetto_use_separate_lanes_per_cell(run):
    participants = re.findall(r"participant \w+ as (.*)", run_trace_command(run, "--format", "mermaid"))
    assert {"central-node-0", "central-node-2", "cell 0 multicast group 1", "cell 2 broadcast"} <= set(participants)
    events = json.loads(run_trace_command(run, "--format", "perfetto"))["traceEvents"]
    thread_names = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {name for name in thread_names if "central" in name} == {f"central-node-{cell}" for cell in range(3)}


def test_wireshark_decodes_backhaul_and_distinguishes_central_nodes(run, tmp_path):
    text = decode_with_tshark(run, tmp_path)
    assert_all_messages_decoded(text, run)
    assert "central-node-2 (10.0.1.2)" in text


def test_central_node_filter_without_cell_index_prints_hint(run):
    assert "central-node-" in run_cli("trace", run.path, "--node", "central-node").stderr


@pytest.mark.parametrize(
    ("subnode", "round_number", "topic", "expected_pattern"),
    [
        ("ue-001", 1, "Cell", "Cell 0. It attached to cell 0, as it heard that site best"),
        ("ue-001", 2, "Cell", "Cell 1. It was handed over from cell 0 in round 2, on its measurement report"),
        ("ue-001", 2, "Selection", "Selected. In cell 1, policy all chose 2 of 2 subnodes."),
        ("ue-002", 3, "Cell", "In round 3, a handover to cell 1 was refused: .*the last of 2 attempts"),
        ("ue-004", 6, "Cell", "Cell 0. It lost cell 2, and re-established in cell 0 in round [56]."),
        ("ue-001", 2, "Model", "It aggregates round 1's 1 upload in cell 1 by mean."),
        ("ue-001", 3, "Model", "It combines the models of 3 cells after round 2."),
    ],
)
def test_explanations_cover_cell_membership_selection_and_aggregation(
    run, subnode, round_number, topic, expected_pattern
):
    (answer,) = (
        candidate for candidate in explain_subnode(TraceIndex(run), subnode, round_number) if candidate.topic == topic
    )
    assert re.search(expected_pattern, " ".join([answer.verdict, *answer.reasons]))
    assert answer.evidence is not None
