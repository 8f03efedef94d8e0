"""Browser tests of the ladder diagram, using scripted traces."""

import os
import re

import pytest
from playwright.sync_api import expect

from cellfed_core.protocol import pb
from tests.cellfed.traces.commands import read_trace_records, run_cli
from tests.cellfed.traces.scripted import MALICIOUS_NAMES, append_trace, create_scripted_run
from tests.cellfed.viewer.serving import start_viewer

pytestmark = pytest.mark.thorough


def get_center_x(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2


def test_arrows_connect_lanes_and_each_mode_has_distinct_style(page, open_run):
    run = open_run()
    expect(page.locator(".row")).to_have_count(len(read_trace_records(run)))
    expect(page.locator(".lane")).to_have_text(["ai-mgmt-node", "central-node", "s1", "s2", "s3", "s4"])
    lane_centers = [get_center_x(lane) for lane in page.locator(".lane").all()]
    multicast, upload = page.locator(".row.multicast").first, page.locator(".row", has_text="LocalModelUpload").nth(1)
    expect(multicast).to_contain_text(re.compile("S24.*FederatedModelDelivery.*multicast group 7"))
    assert [get_center_x(tip) for tip in multicast.locator(".tip.right").all()] == pytest.approx(
        lane_centers[2:5], abs=6
    )
    assert get_center_x(upload.locator(".tip.left")) == pytest.approx(lane_centers[1], abs=6)
    assert get_center_x(upload.locator(".shaft")) == pytest.approx((lane_centers[1] + lane_centers[3]) / 2, abs=6)
    for mode, border_style in {"unicast": "solid", "multicast": "double", "broadcast": "dashed"}.items():
        expect(page.locator(f".row.{mode} .shaft").first).to_have_css("border-top-style", border_style)


def test_filters_persist_in_url(page, open_run):
    open_run()
    page.get_by_label("Node").fill("s2")
    page.get_by_label("Round").fill("2-3")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("round=2-3"))
    page.get_by_role("button", name="multicast", exact=True).click()
    expect(page).to_have_url(re.compile(r"\?run=run-\d+&node=s2&round=2-3&mode=multicast$"))
    page.reload()
    expect(page.locator(".row .summary")).to_have_text(["global v2, 52.0 kB", "global v3, 52.0 kB"])
    expect(page.locator(".lane:not(.server)")).to_have_text(["s2"])
    page.go_back()
    expect(page.locator(".row", has_text="LocalModelUpload")).to_have_count(2)
    page.get_by_label("Step").fill("upload")
    page.keyboard.press("Enter")
    expect(page.locator(".ladder .note")).to_contain_text("a step is a label")


def test_row_click_shows_decoded_fields_and_reload_restores_them(page, open_run):
    open_run(round_count=10, query="?message=LocalModelUpload")
    page.locator(".row").nth(34).click()
    page.keyboard.press("ArrowDown")
    for navigate in (lambda: None, page.reload):
        navigate()
        expect(page.locator(".detail")).to_contain_text(re.compile("round9.*froms4.*sample_count103.*PART_WHOLE"))
        expect(page.locator(".row.chosen")).to_be_in_viewport()
    page.get_by_text("Explain this subnode").click()
    expect(page.locator(".verdict").last).to_have_text("Individualized, version 9.")


def test_scrolling_reaches_both_ends_with_bounded_row_count(page, open_run):
    open_run(round_count=26)
    ladder = page.locator(".ladder")
    for direction, heading in ((1, "Round 26"), (-1, "Start")):
        page.wait_for_function(
            "([ladder, way, heading]) => (ladder.scrollBy(0, way * 1e5), ladder.textContent.includes(heading))",
            arg=[ladder.element_handle(), direction, heading],
        )
        assert page.locator(".row").count() <= 600
    expect(page.locator(".row").first).to_contain_text("Started")


def test_many_lanes_collapse_into_groups_and_one_can_be_selected(page, open_run):
    subnode_ids = [f"ue-{index}" for index in range(200)]
    run = open_run(subnode_ids, round_count=1, query="?step=S24")
    expect(page.locator(".lane:not(.server)")).to_have_count(6)
    expect(page.locator(".row.multicast")).to_contain_text("199 subnodes")
    group_message = pb.GroupNumber(groups=dict.fromkeys(subnode_ids[:50], 9))
    append_trace(run.path, [], lambda script: script.record_downlink(group_message, "S501", subnode_ids, "broadcast"))
    expect(page.locator(".lane:not(.server) > *")).to_have_text(["group 7", "150 subnodes", "group 9", "50 subnodes"])
    page.locator(".lane", has_text="group 9").click()
    page.locator(".detail").get_by_text("ue-40", exact=True).click()
    expect(page.locator(".lane:not(.server)")).to_have_text(["ue-40"])
    expect(page.locator(".row")).to_have_count(2)


def test_a_live_run_is_followed_until_the_user_scrolls_back(page, open_run):
    def append_attach(subnode_id):
        def write_events(script):
            script.trace.round = 3
            script.record_attach(subnode_id)

        append_trace(run.path, [], write_events)

    run = open_run()
    with run.hold_lock():
        page.reload()
        expect(page.get_by_label("Follow")).to_be_checked()
        append_attach("newcomer")
        expect(page.locator(".lane", has_text="newcomer")).to_be_visible()
        expect(page.locator(".row", has_text="S1105")).to_be_in_viewport()
        page.locator(".ladder").evaluate("ladder => ladder.scrollTo(0, 0)")
        expect(page.get_by_label("Follow")).not_to_be_checked()
        append_attach("second")
        expect(page.locator(".lane", has_text="second")).to_be_visible()
        expect(page.locator(".row").first).to_be_in_viewport()
    expect(page.locator(".state")).to_have_text("stopped")


def test_truncated_trace_opens_with_notice(page, open_run):
    run = open_run()
    line_count = len(read_trace_records(run))
    run.trace.write_bytes(run.trace.read_bytes()[:-20])
    expect(page.locator("#notice")).to_contain_text("is truncated")
    expect(page.locator(".row")).to_have_count(line_count - 1)


def assert_no_html_injection(page):
    assert page.locator("img, body script").count() == 0
    assert page.evaluate("window.pwned") is None


def test_malicious_ids_are_escaped_in_every_view_and_report(page, open_run, tmp_path):
    run = open_run(MALICIOUS_NAMES, round_count=2)
    expect(page.locator(".lane:not(.server)")).to_have_count(len(MALICIOUS_NAMES))
    assert sorted(lane.get_attribute("title") for lane in page.locator(".lane:not(.server)").all()) == sorted(
        MALICIOUS_NAMES
    )
    page.locator(".row.broadcast").click()
    assert sorted(page.locator(".fields dd dt").all_text_contents()) == sorted(MALICIOUS_NAMES)
    assert_no_html_injection(page)
    page.locator(".lane", has_text="a->>b").click()
    expect(page.locator(".row", has_text="LocalModelUpload")).to_have_count(2)
    for view in ("rounds", "learning", "explain"):
        page.get_by_role("link", name=view, exact=True).click()
        expect(page.locator(".page")).to_contain_text("<img src")
        assert_no_html_injection(page)

    run_cli("report", run.path, "--output", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("summary bdi")).to_have_count(len(MALICIOUS_NAMES))
    assert sorted(page.locator("summary bdi").all_text_contents()) == sorted(MALICIOUS_NAMES)
    assert_no_html_injection(page)


def test_viewer_waits_for_first_run_and_switches_to_newer_runs(page, tmp_path):
    with start_viewer(env={**os.environ, "CELLFED_RUNS": str(tmp_path)}) as (url, _):
        page.goto(url)
        expect(page.locator("#notice")).to_contain_text("waiting for a run")
        assert page.request.get(f"{url}healthz").ok
        for run_name in ("first", "second"):
            create_scripted_run(tmp_path / run_name, [f"{run_name}-1", f"{run_name}-2"]).scenario.touch()
            expect(page.locator(".lane:not(.server)")).to_have_text([f"{run_name}-1", f"{run_name}-2"])
        expect(page.locator("#notice")).to_be_hidden()
