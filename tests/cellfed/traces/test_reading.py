"""Tests of trace reading and filtering, compared with a linear scan of the file."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from cellfed.traces import Filter, read_trace
from cellfed.traces.reader import BLOCK_BYTES, TraceFile, follow_trace
from cellfed.traces.trace_index import TraceIndex
from cellfed_core.errors import CellfedError
from tests.cellfed.traces.commands import read_trace_records, run_cli
from tests.cellfed.traces.scripted import append_trace, create_scripted_run


@pytest.fixture(scope="module")
def replayed_run(tmp_path_factory):
    """Return a run whose trace spans several blocks: rounds 1 to 40, then 31 to 35 replayed with a new subnode."""

    def write_records(script):
        script.record_start()
        for _ in range(40):
            script.record_round()
        script.record_resume(30)
        script.record_attach("s")
        for _ in range(5):
            script.record_round()

    run_directory = append_trace(
        tmp_path_factory.mktemp("replayed"), [f"s{index}" for index in range(1, 13)], write_records
    )
    assert run_directory.trace.stat().st_size > 3 * BLOCK_BYTES
    return run_directory


def involves_node(line, node):
    return node in (line["source"], *line["destinations"], line["fields"].get("subnode"))


@pytest.mark.parametrize(
    ("filter_options", "predicate"),
    [
        ({}, lambda line: True),
        ({"nodes": ["s1"]}, lambda line: involves_node(line, "s1")),
        ({"nodes": ["s", "s12"]}, lambda line: involves_node(line, "s") or involves_node(line, "s12")),
        ({"radio_only": True}, lambda line: not involves_node(line, "ai-mgmt-node")),
        ({"rounds": "33"}, lambda line: line["round"] == 33),
        ({"rounds": "38-"}, lambda line: line["round"] >= 38),
        ({"messages": ["mixing,SELECTION"]}, lambda line: line["message"] in ("Mixing", "Selection")),
        ({"modes": ["Multicast", "broadcast"]}, lambda line: line["mode"] in ("multicast", "broadcast")),
        ({"steps": ["s1101-1107"]}, lambda line: line["step"] in ("S1101", "S1105")),
        ({"steps": ["S23-S904"]}, lambda line: line["step"] in ("S23", "S24", "S501")),
        (
            {"steps": ["S22"], "nodes": ["s2"], "rounds": "2-3"},
            lambda line: line["step"] == "S22" and involves_node(line, "s2") and line["round"] in (2, 3),
        ),
    ],
)
def test_filter_matches_same_records_forwards_and_backwards(replayed_run, filter_options, predicate):
    trace, trace_filter = TraceFile(replayed_run.trace), Filter.parse_options(**filter_options)
    matches = list(trace.scan_forward(trace_filter))
    assert [line for _, line in matches] == list(filter(predicate, read_trace_records(replayed_run))) != []
    assert list(trace.scan_backward(trace_filter)) == matches[::-1]
    assert all(trace.read_record(offset) == line for offset, line in matches[::50])


def test_replayed_round_uses_latest_records(replayed_run):
    outline, selection_filter = TraceIndex(replayed_run), Filter(messages=["Selection"])
    selected_counts = {
        round_number: [
            len(line["destinations"]) for _, line in outline.iter_round_records(round_number, selection_filter)
        ]
        for round_number in (1, 31, 35)
    }
    assert selected_counts == {1: [12], 31: [13], 35: [13]}
    assert [line["round"] for _, line in outline.iter_records_backwards(33, selection_filter)] == list(range(33, 0, -1))
    assert outline.require_round(None) == 35


def test_trace_with_truncated_last_line_is_readable(run):
    all_records, content = read_trace_records(run), run.trace.read_bytes()
    for truncated_bytes in range(1, len(content.splitlines()[-1]) + 1, 7):
        run.trace.write_bytes(content[:-truncated_bytes])
        assert list(read_trace(run)) == all_records[:-1]
    assert "is truncated" in run_cli("trace", run.path).stderr


def test_corrupt_line_error_reports_byte_offset(run):
    first_line, *remaining_lines = run.trace.read_bytes().splitlines(keepends=True)
    run.trace.write_bytes(b"".join([first_line, b"[1, 2]\n", *remaining_lines]))
    with pytest.raises(CellfedError, match=f"the line at byte {len(first_line)} is not a trace record"):
        run_cli("trace", run.path)


def test_newer_format_version_is_rejected(run):
    run.trace.write_bytes(run.trace.read_bytes().replace(b'"format_version":1', b'"format_version":9'))
    with pytest.raises(CellfedError, match=r"format version 9; .* up to 3"):
        run_cli("trace", run.path)


def test_follow_trace_continues_until_run_lock_is_released(run):
    idle_event = Event()
    with ThreadPoolExecutor() as pool, run.hold_lock():
        follow_future = pool.submit(lambda: list(follow_trace(run, Filter(), idle_event.set)))
        assert idle_event.wait(30)
        append_trace(run.path, [], lambda script: script.record_attach("late"))
    assert follow_future.result() == read_trace_records(run)
    assert follow_future.result()[-1]["destinations"] == ["late"]


def test_trace_command_defaults_to_newest_run(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFED_RUNS", str(tmp_path))
    with pytest.raises(CellfedError, match="there is no run"):
        run_cli("trace")
    run_directory = create_scripted_run(tmp_path / "only")
    run_directory.scenario.touch()
    assert list(map(json.loads, run_cli("trace", "--format", "jsonl").stdout.splitlines())) == read_trace_records(
        run_directory
    )


@pytest.mark.parametrize(
    ("option", "value", "expected_error"),
    [
        ("--round", "7-3", "a rising range"),
        ("--mode", "multicsat", "did you mean 'multicast'"),
        ("--message", "LocalModelUplod", "did you mean 'LocalModelUpload'"),
        ("--step", "upload", "such as S22"),
        ("--format", "pcap", "did you mean 'pcapng'"),
    ],
)
def test_invalid_option_error_reports_cause(run, option, value, expected_error):
    with pytest.raises(CellfedError, match=expected_error):
        run_cli("trace", run.path, option, value)


@pytest.mark.parametrize(
    ("option", "value", "expected_hint"),
    [
        ("--node", "s44", "did you mean 's4'"),
        ("--message", "Moved", "nothing matches"),
        ("--round", "9", "0 to 3"),
    ],
)
def test_filter_without_matches_prints_hint(run, option, value, expected_hint):
    assert expected_hint in run_cli("trace", run.path, option, value).stderr


@pytest.mark.parametrize("command", ["trace", "report"])
def test_output_never_overwrites_the_trace(run, command):
    original_content = run.trace.read_bytes()
    with pytest.raises(CellfedError, match="is a file of the run"):
        run_cli(command, run.path, "--output", run.trace)
    assert run.trace.read_bytes() == original_content


def test_unpadded_subnode_id_suggests_zero_padded_id(tmp_path):
    run_directory = create_scripted_run(tmp_path, ["ue-003", "ue-013", "ue-030"], round_count=1)
    assert "did you mean 'ue-003'" in run_cli("trace", run_directory.path, "--node", "ue-3").stderr


def test_trace_path_is_accepted_as_run_argument(run):
    assert run_cli("trace", run.trace).stdout == run_cli("trace", run.path).stdout
