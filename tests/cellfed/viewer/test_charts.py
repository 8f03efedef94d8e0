"""Browser tests of the viewer's charts, using simulated runs."""

import re

import pytest
from playwright.sync_api import expect

import cellfed
from tests.cellfed.traces.commands import run_cli as run_cellfed
from tests.cellfed.viewer.serving import start_viewer

pytestmark = pytest.mark.thorough

EVENTS = [
    {"round": 8, "subnode": "ue-002", "action": "move", "surroundings": "workshop"},
    {"round": 4, "subnode": "ue-005", "action": "leave"},
]
SETTINGS = {"rounds": 11, "federation.subnodes": 6, "tests.every": 100, "events": EVENTS}


@pytest.fixture(scope="module")
def run_result(tmp_path_factory):
    return cellfed.simulate("move", set=SETTINGS, out=tmp_path_factory.mktemp("runs") / "move")


@pytest.fixture(scope="module")
def viewer_url(run_result):
    with start_viewer(run_result.path) as (viewer_url, _):
        yield viewer_url


def test_selected_subnode_shows_move_error_jump_type_switch_and_recovery_in_order(page, viewer_url):
    page.goto(f"{viewer_url}?view=learning")
    chart = page.get_by_label("Metric by round")
    expect(chart.locator(".unit")).to_have_text(re.compile("^m . lower is better"))
    expect(chart.locator(".marker.Moved")).to_have_count(1)
    chart.get_by_label("ue-002", exact=True).locator(".target").dispatch_event("click")
    expect(page.get_by_label("Subnode")).to_have_value("ue-002")

    path_data = " ".join(chart.locator(".picked .one").evaluate_all("paths => paths.map((p) => p.getAttribute('d'))"))
    steps = sorted(
        (float(x), float(end) - float(start)) for x, start, end in re.findall(r"M(\S+?),(\S+?)V(\S+?)H", path_data)
    )
    jump_x = min(steps, key=lambda step: step[1])[0]
    recovery_x = max((step for step in steps if step[0] > jump_x), key=lambda step: step[1])[0]
    move_x, switch_x = (
        float(chart.locator(f".marker.{kind}").first.get_attribute("x1")) for kind in ("Moved", "TypeDecision")
    )
    assert move_x < jump_x < switch_x < recovery_x
    expect(page.locator(".story li").first).to_contain_text(re.compile(r"Round 8\. It moved.* m in round 8"))

    chart.get_by_role("link", name="switched to individualized").locator(".glyph").click()
    expect(page.get_by_label("Round", exact=True)).to_have_value("9")
    expect(page.locator(".answers")).to_contain_text("changed from global to individualized in round 9")


def test_type_chart_switch_links_to_its_round(page, viewer_url):
    page.goto(f"{viewer_url}?view=learning")
    page.get_by_role("link", name="ue-002: individualized in rounds 9").click()
    expect(page).to_have_url(re.compile("view=explain&subnode=ue-002&n=9"))


def test_secondary_metric_shows_mean_and_chart(page, run_result, viewer_url):
    page.goto(f"{viewer_url}?view=learning&n=2")
    tile = page.get_by_role("button", name="90th percentile")
    expect(tile).to_contain_text(f"{run_result.summary['metric']['others']['p90_distance']:.3g} m")
    tile.click()
    expect(page.locator("h2").first).to_have_text("90th percentile of the position error by round")
    mixing_card = page.locator(".card", has_text="Mixing weights")
    expect(mixing_card).to_contain_text(re.compile("No mix was sent in round 2.*sent in round 9"))


def test_report_marks_departed_subnodes_and_fits_mobile_viewport(page, run_result):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto("file://" + run_cellfed("report", run_result.path).stdout.strip())
    expect(page.locator("tr", has_text="ue-005")).to_contain_text("left")
    expect(page.locator("main")).to_contain_text("5 subnodes and 1 away")
    heights_script = "all => all.map((each) => each.getBoundingClientRect().height)"
    assert min(page.locator(".chart .tick:not(:empty)").evaluate_all(heights_script)) >= 10
    assert max(page.locator("tr").evaluate_all(heights_script)) < 30
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_label("Subnode").fill("002")
    page.keyboard.press("Enter")
    expect(page.locator(".story").first).to_contain_text("moved to workshop")
