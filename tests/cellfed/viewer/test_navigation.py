"""Browser tests of controls, keyboard shortcuts, links and scroll position."""

import re

import pytest
from playwright.sync_api import expect

from cellfed_core.storage.run_directory import RunDirectory
from tests.cellfed.traces.commands import run_cli
from tests.cellfed.traces.scripted import append_trace, create_scripted_run

pytestmark = pytest.mark.thorough

MANY_SUBNODE_IDS = [f"ue-{index:03}" for index in range(1, 201)]
FEW_SUBNODE_IDS = ["s1", "s2", "s3", "s4"]
TOP_ROW_SCRIPT = """ladder => {
  const below = ladder.querySelector('.lanes').getBoundingClientRect().bottom;
  const row = [...ladder.querySelectorAll('.row')].find((row) => row.getBoundingClientRect().top >= below);
  return row && [row.previousSibling.textContent, row.textContent, row.nextSibling.textContent];
}"""
HEADING_BELOW_LANES_SCRIPT = """text => {
  const below = document.querySelector('.lanes').getBoundingClientRect().bottom;
  return document.elementFromPoint(300, below + 8).textContent == text;
}"""


def append_rounds(run, subnodes, first_round, last_round):
    def write_rounds(script):
        script.trace.round = first_round - 1
        for _ in range(first_round, last_round + 1):
            script.record_round()

    append_trace(run.path, subnodes, write_rounds)


@pytest.mark.thorough
def test_follow_survives_the_trimming_of_old_rows(page, open_run):
    run = open_run(FEW_SUBNODE_IDS, round_count=1, query=None)
    with run.hold_lock():
        page.goto(open_run.url)
        # The first batches append less than one page of lines; the last appends more, so the ladder skips ahead.
        for first_round, last_round in ((2, 6), (7, 11), (12, 16), (17, 21), (22, 26), (27, 40)):
            expect(page.locator(".round").last).to_have_text(f"Round {first_round - 1}")
            append_rounds(run, FEW_SUBNODE_IDS, first_round, last_round)
        expect(page.locator(".round").last).to_have_text("Round 40")
        expect(page.locator(".row").last).to_be_in_viewport()
        expect(page.get_by_label("Follow")).to_be_checked()
        page.locator(".ladder").hover()
        page.mouse.wheel(0, -300)
        expect(page.get_by_label("Follow")).not_to_be_checked()


def test_starting_run_shows_state_and_is_followed_once_live(page, viewer):
    url, runs_directory, _ = viewer
    run = RunDirectory(runs_directory / "starting")
    run.path.mkdir()
    run.scenario.touch()
    page.goto(url)
    expect(page.locator(".state")).to_have_text("starting")
    with run.hold_lock():
        create_scripted_run(run.path, round_count=8)
        expect(page.locator(".state")).to_have_text("live")
        expect(page.locator(".round").last).to_have_text("Round 8")
        expect(page.locator(".row").last).to_be_in_viewport()
    run.scenario.unlink()


def test_input_is_not_lost_while_filter_is_applied(page, open_run):
    open_run(MANY_SUBNODE_IDS, round_count=2)
    page.get_by_label("Round").press_sequentially("1-2")
    page.keyboard.press("Tab")
    page.keyboard.type("S22-S904", delay=20)
    page.get_by_role("button", name="unicast").click(delay=100)
    page.get_by_label("Node").press_sequentially("ue-137")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("round=1-2.*step=S22-S904.*mode=unicast.*node=ue-137"))
    expect(page.get_by_label("Node")).to_be_focused()
    expect(page.locator(".row b")).to_have_text(["TrainingInstruction", "LocalModelUpload", "LocalModelRelay"] * 2)


def test_controls_retain_focus_during_live_chart_updates(page, open_run):
    run = open_run(FEW_SUBNODE_IDS, query="?view=rounds&n=3")
    page.get_by_label("Round", exact=True).focus()
    for round_number in (2, 1):
        page.keyboard.press("ArrowDown")
        expect(page.locator("h2").first).to_have_text(f"Round {round_number}")
    page.get_by_role("link", name="learning").click()
    page.get_by_label("Round", exact=True).last.focus()
    append_rounds(run, FEW_SUBNODE_IDS, 4, 5)
    expect(page.locator("select option").last).to_have_text("5")
    expect(page.get_by_label("Type by round")).to_contain_text("in rounds 1 to 5")
    expect(page.locator("select")).to_be_focused()


def test_keyboard_shortcuts_work_regardless_of_focus(page, open_run):
    open_run(query="?round=1")
    expect(page.locator(".row").first).to_be_visible()
    page.keyboard.press("ArrowDown")
    expect(page.locator(".detail h2")).to_have_text("Selection")
    page.locator(".detail h2").click()
    page.keyboard.press("ArrowDown")
    expect(page.locator(".detail h2")).to_have_text("Mixing")
    page.locator(".brand").click()
    page.keyboard.press("Escape")
    expect(page.locator(".detail")).to_be_hidden()


def test_scroll_position_and_round_heading_persist_across_navigation(page, open_run):
    open_run(round_count=30)
    ladder = page.locator(".ladder")
    round_heading = page.locator(".round", has_text="Round 12")
    while not page.locator(".round", has_text="Round 14").count():
        ladder.evaluate("ladder => ladder.scrollBy(0, 1000)")
    round_heading.evaluate("round => round.closest('.ladder').scrollTo(0, round.nextSibling.offsetTop + 200)")
    page.wait_for_function(HEADING_BELOW_LANES_SCRIPT, arg="Round 12")
    previous_top_rows = ladder.evaluate(TOP_ROW_SCRIPT)

    page.get_by_role("button", name="Radio only").click()
    expect(page.locator(".row", has_text="Relay")).to_have_count(0)
    page.wait_for_function(HEADING_BELOW_LANES_SCRIPT, arg="Round 12")
    page.get_by_role("link", name="rounds").click()
    expect(page.get_by_label("Timeline")).to_be_visible()
    page.go_back()
    page.go_back()
    expect(page.locator(".row", has_text="Relay").first).to_be_attached()
    page.wait_for_function(HEADING_BELOW_LANES_SCRIPT, arg="Round 12")
    assert ladder.evaluate(TOP_ROW_SCRIPT) == previous_top_rows


def test_saved_url_is_bound_to_its_run(page, open_run):
    first_run = open_run(query="?round=2")
    page.locator(".row", has_text="Mixing").click()
    saved_url = page.url
    second_run = open_run(["other-1", "other-2"], query=None)
    page.goto(saved_url)
    expect(page.locator(".row.chosen")).to_contain_text("Mixing")
    expect(page.locator("#run b")).to_have_text(first_run.path.name)
    page.get_by_text("Show it").click()
    expect(page.locator("#run b")).to_have_text(second_run.path.name)

    first_run.trace.write_bytes(second_run.trace.read_bytes().replace(b'"scripted"', b'"replaced"'))
    page.goto(saved_url)
    expect(page.locator("#notice")).to_contain_text("now holds another run")
    expect(page.locator(".row").first).to_be_visible()
    expect(page.locator(".row.chosen")).to_have_count(0)
    page.goto(f"{open_run.url}?run=gone")
    expect(page.locator("#notice")).to_contain_text("this viewer does not have")


@pytest.mark.parametrize("in_report", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_grouped_lanes_show_counts_and_long_lists_expand(page, open_run, in_report):
    page.set_viewport_size({"width": 1280, "height": 800})
    run = open_run(MANY_SUBNODE_IDS, round_count=1, query=None if in_report else "?round=1")
    if in_report:
        page.goto("file://" + run_cli("report", run.path).stdout.strip())
    page.locator(".row", has_text="Selection").click()
    expect(page.locator(".lane:not(.server) bdi")).to_have_text(["34 subnodes"] * 5 + ["30 subnodes"])
    expect(page.locator(".lane small").nth(4)).to_have_text(re.compile("ue-137.ue-170"))
    page.locator(".detail").get_by_text("and 160 more").click()
    expect(page.locator(".detail")).to_contain_text("ue-200")


def test_ids_with_long_common_substrings_get_distinct_labels(page, open_run):
    subnode_ids = [
        f"operator-north-campus-site-{site}-rooftop-sector-{sector}" for site in "ab" for sector in (1, 2, 11)
    ]
    open_run(subnode_ids, round_count=1)
    labels = page.locator(".lane:not(.server) bdi")
    expect(labels).to_have_count(6)
    assert len(set(labels.all_text_contents())) == 6
    is_clipped_script = "(e) => e.scrollWidth > e.clientWidth || e.scrollHeight > e.clientHeight"
    assert not labels.evaluate_all(f"all => all.some({is_clipped_script})")
    page.get_by_role("link", name="rounds").click()
    expect(page.locator(".chart .name")).to_have_count(6)
    assert len(set(page.locator(".chart .name").all_text_contents())) == 6
