"""Browser tests of a run with three central nodes."""

import pytest
from playwright.sync_api import expect

from tests.cellfed.traces.three_cells import simulate_three_cells
from tests.cellfed.viewer.serving import start_viewer

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with start_viewer(simulate_three_cells(tmp_path_factory.mktemp("cells")).path) as (url, _):
        yield url


def get_center_x(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2


def test_each_arrow_ends_on_lane_of_destination_central_node(page, url):
    page.goto(f"{url}?round=2&node=ue-001")
    lanes = page.locator(".lane")
    expect(lanes).to_have_text(["ai-mgmt-node", "cell 0", "cell 1", "cell 2", "ue-001"])
    for message, lane_index in (
        ("MeasurementReport", 1),
        ("HandoverRequest", 2),
        ("ContextRelease", 1),
        ("JoinRequest", 2),
    ):
        tip = page.locator(".row", has_text=message).last.locator(".tip")
        assert get_center_x(tip) == pytest.approx(get_center_x(lanes.nth(lane_index)), abs=6), message
    page.goto(f"{url}?round=2")
    lanes.get_by_text("cell 2").click()
    expect(page.locator(".chip")).to_contain_text("central-node-2")
    expect(page.locator(".row", has_text="LocalModelUpload")).to_have_count(1)


def test_map_shows_rejected_handover_and_lost_cell(page, url):
    page.goto(f"{url}?view=map&n=2")
    expect(page.locator(".handovers li", has_text="ue-002")).to_contain_text("cell 0 to cell 1, event A3, refused")
    expect(page.locator(".ring")).to_have_count(1)
    expect(page.get_by_label("ue-002", exact=True).locator(".link")).to_have_class("link poor")
    expect(page.locator(".site.lost")).to_have_count(0)
    page.get_by_role("button", name="Latest").click()
    expect(page.locator(".site.lost")).to_have_text("cell 2 (lost)")
    expect(page.locator(".card", has_text="median SINR").locator("td:nth-child(2)")).to_have_text(["2", "2", "0"])
