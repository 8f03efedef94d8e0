"""Tests of the viewer, the report and the exports, using runs of the real nodes."""

import json
import re
import signal

import pytest
from playwright.sync_api import expect

from cellfed.traces import Filter
from cellfed.traces.reader import TraceFile, follow_trace
from cellfed_core.storage.run_directory import RunDirectory
from tests.cellfed.traces.commands import read_trace_records, run_cli, spawn_cli, wait_for_address
from tests.cellfed.traces.wireshark import assert_all_messages_decoded, decode_with_tshark
from tests.cellfed.viewer.serving import start_viewer

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run_directory = RunDirectory(tmp_path_factory.mktemp("real") / "positioning")
    settings = ["rounds=6", "federation.subnodes=6", "radio.resource_blocks=4", "tests.every=2"]
    run_cli("simulate", "positioning", "--out", run_directory.path, *(f"--set={setting}" for setting in settings))
    return run_directory


@pytest.fixture(scope="module")
def url(run):
    with start_viewer(run.path) as (url, _):
        yield url


def test_timeline_marks_straggler_and_links_to_explain_output(page, run, url):
    def compute_busy_time_s(line):
        return sum(line["fields"][f"{phase}_s"] for phase in ("downlink", "training", "uplink"))

    training_records = [
        line for line in read_trace_records(run) if line["message"] == "LocalTraining" and line["round"] == 5
    ]
    straggler = max(training_records, key=compute_busy_time_s)["source"]
    page.goto(f"{url}?view=rounds&n=5")
    bars = page.get_by_label("Timeline").get_by_role("link")
    expect(bars).to_have_count(len(training_records))
    expect(bars.filter(has_text="straggler")).to_contain_text(re.compile(rf"{straggler}.*block \d", re.DOTALL))
    bars.filter(has_text="straggler").click()

    expect(page.locator(".verdict").first).to_have_text("Selected.")
    explain_output = run_cli("explain", run.path, "--subnode", straggler, "--round", 5).stdout
    displayed_sentences = page.locator(".verdict, .reason").all_text_contents()
    assert [sentence for sentence in displayed_sentences if sentence not in explain_output] == []
    page.get_by_text("Show in the ladder").first.click()
    expect(page.locator(".row.chosen")).to_contain_text("Selection")
    expect(page.locator(".detail")).to_contain_text("round5")


def test_learning_view_matches_run_summary(page, run, url):
    summary = json.loads(run.summary.read_text())
    learning_data = page.request.get(f"{url}api/learning").json()

    page.goto(f"{url}?view=learning")
    expect(page.locator(".final")).to_have_count(2)
    assert float(page.locator(".final").first.text_content()) == pytest.approx(summary["metric"]["mean"], rel=0.005)
    expect(page.get_by_label("Metric by round").locator(".own")).to_have_count(6)
    cells = page.get_by_label("Mixing weights", exact=True).locator("rect.individualized")
    expect(cells).to_have_count(sum(len(mix["weights"]) for mix in learning_data["mixing"]["mixes"]))
    assert cells.count() > 0


def test_the_report_is_one_file_that_needs_no_server(page, run, tmp_path):
    run_cli("report", run.path)
    moved_report = (run.path / "report.html").rename(tmp_path / "sent to a colleague.html")
    page.context.set_offline(True)
    page.goto(moved_report.as_uri())
    expect(page.locator(".card", has_text="rounds selected").locator("tbody tr")).to_have_count(6)
    expect(page.locator(".chart")).to_have_count(7)
    page.locator(".row", has_text="LocalModelUpload").first.click()
    expect(page.locator(".detail")).to_contain_text("sample_count")


def test_tshark_decodes_every_message_of_a_real_run(run, tmp_path):
    assert_all_messages_decoded(decode_with_tshark(run, tmp_path), run)


def test_live_attach_is_shown_and_suspended_viewer_does_not_block_rounds(page, tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFED_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("CELLFED_RUNS", str(tmp_path / "runs"))
    run_directory = RunDirectory(tmp_path / "runs" / "live")
    settings = ["--set=rounds=100000", "--set=federation.subnodes=2", "--set=federation.min_round_s=0.2"]
    with start_viewer() as (url, viewer), spawn_cli("run", "echo", "--out", run_directory.path, *settings) as cluster:
        address = wait_for_address(run_directory, cluster)
        page.goto(f"{url}?step=S1101-S1107&message=JoinRequest,TestResult,Admission,LocalModelUpload")
        expect(page.locator("#run")).to_contain_text(re.compile("round [1-9].*2 subnodes.*live"))
        with spawn_cli("subnode", "--central", address):
            expect(page.locator(".lane:not(.server)")).to_have_count(3)
            expect(page.locator(".row .step").last).to_have_text("S1107")
        assert page.locator(".row .step").all_text_contents()[-4:] == ["S1101", "S1104", "S1105", "S1107"]

        viewer.send_signal(signal.SIGSTOP)
        try:
            target_round = TraceFile(run_directory.trace).read_last_round() + 2
            assert (
                next(follow_trace(run_directory, Filter.parse_options(rounds=f"{target_round}-"), lambda: None))[
                    "round"
                ]
                == target_round
            )
        finally:
            viewer.send_signal(signal.SIGCONT)

    trace = run_directory.trace.read_text()
    keys = json.loads((tmp_path / "state/keys/central/keys.json").read_text())
    secrets = [secret for name, secret in keys.items() if name.endswith(("_token", "_password"))]
    assert len(secrets) >= 3
    assert [substring for substring in (*secrets, "credential", "redis://") if substring in trace] == []
    assert max(map(len, trace.splitlines())) < 1000, "a model of 100 kB cannot be in any line"


@pytest.mark.slow
def test_follow_stays_on_through_a_real_run_and_shows_a_late_attach(page, tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFED_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("CELLFED_RUNS", str(tmp_path / "runs"))
    run_directory = RunDirectory(tmp_path / "runs" / "move")
    with start_viewer() as (url, _):
        page.goto(url)
        with spawn_cli("run", "move", "--out", run_directory.path, "--set=federation.min_round_s=3") as cluster:
            address = wait_for_address(run_directory, cluster)
            expect(page.locator("#run")).to_contain_text(re.compile(r"round (9|\d\d) "), timeout=120_000)
            with spawn_cli("subnode", "--central", address):
                expect(page.locator(".row", has_text="from ue-017").first).to_be_attached(timeout=120_000)
                expect(page.get_by_label("Follow")).to_be_checked()
                expect(page.locator(".row").last).to_be_in_viewport()
