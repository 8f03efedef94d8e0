"""Browser tests that compare the map with the trace of a run with handovers."""

import math

import pytest
from playwright.sync_api import expect

import cellfed
from cellfed.viewer.report import render_report
from tests.cellfed.viewer.serving import start_viewer
from tests.cellfed_core.radio.test_gain_map import write_map
from tests.cellfed_core.radio.test_roaming import ROAMING, SMALL_SETTINGS, read_records

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def roaming_run(tmp_path_factory):
    leave_settings = {"events": [{"round": 7, "subnode": "ue-006", "action": "leave"}]}
    result = cellfed.simulate(
        "positioning", set=ROAMING | leave_settings, out=tmp_path_factory.mktemp("runs") / "roaming"
    )
    with start_viewer(result.path) as (url, _):
        yield result, url


def get_center(shape):
    return complex(*(float(shape.get_attribute(name)) for name in ("cx", "cy")))


def test_slider_shows_positions_links_and_handovers_of_selected_round(page, roaming_run):
    result, url = roaming_run
    round_number = read_records(result, "Handover")[0]["round"]
    handovers = [line for line in read_records(result, "Handover") if line["round"] == round_number]
    (fields,) = (line["fields"] for line in read_records(result, "Positions") if line["round"] == round_number)
    page.goto(url)
    page.get_by_role("link", name="map", exact=True).click()
    expect(page.get_by_text("Cells in round 8")).to_be_visible()
    expect(page.locator(".subnode")).to_have_count(5)
    page.get_by_label("Slide over the rounds").fill(str(round_number))
    expect(page.get_by_text(f"Cells in round {round_number}")).to_be_visible()
    expect(page.locator(".site")).to_have_count(3)
    expect(page.locator(".ring")).to_have_count(len(handovers))

    links = [page.get_by_label(name, exact=True).locator(".link").first for name in fields["subnodes"]]
    dots = [get_center(page.get_by_label(name, exact=True).locator(".dot")) for name in fields["subnodes"]]
    positions = [complex(x, -y) for x, y in zip(fields["x_m"], fields["y_m"], strict=True)]
    px_per_m = abs(dots[1] - dots[0]) / abs(positions[1] - positions[0])
    sites = [0, 50 * math.sqrt(3), complex(25 * math.sqrt(3), -75)]
    for link, dot, position, cell, sinr_db in zip(
        links, dots, positions, fields["serving"], fields["sinr_db"], strict=True
    ):
        assert dot - dots[0] == pytest.approx((position - positions[0]) * px_per_m, abs=0.01)
        site = complex(*(float(link.get_attribute(name)) for name in ("x2", "y2")))
        assert site - dot == pytest.approx((sites[cell] - position) * px_per_m, abs=0.01)
        expect(link).to_have_class(f"link {'good' if sinr_db >= 13 else 'fair' if sinr_db >= 0 else 'poor'}")


def test_selected_subnode_shows_trajectory_and_links_handovers_to_explanations(page, roaming_run):
    result, url = roaming_run
    last_handover = read_records(result, "Handover")[-1]
    subnode_id, fields = last_handover["destinations"][0], last_handover["fields"]
    page.goto(f"{url}?view=map")
    dot = page.get_by_label(subnode_id, exact=True).locator(".dot")
    expect(dot).to_have_class(f"dot {result.summary['subnodes'][subnode_id]['type']}")
    dot.dispatch_event("click")
    handover_items = page.locator(".card", has_text=f"Handovers of {subnode_id}").locator("li")
    expect(handover_items).to_have_count(
        sum(line["destinations"] == [subnode_id] for line in read_records(result, "Handover"))
    )
    assert len(page.locator(".trail.picked").get_attribute("points").split()) == 8
    handover_items.first.get_by_role("link").click()
    explanation_card = page.locator(".card", has_text="event A3")
    expect(explanation_card).to_contain_text(
        f"handed over from cell {fields['source']} in round {last_handover['round']}"
    )
    expect(explanation_card).to_contain_text(f"cell {fields['target']} at {fields['target_dbm']:.1f} dBm")
    expect(explanation_card).to_contain_text(
        "offset of 2 dB plus the hysteresis of 1 dB for the time to trigger, 0.16 s"
    )


def test_playback_reaches_last_round_without_adding_history_entries(page, roaming_run):
    page.goto(f"{roaming_run[1]}?view=map&n=6")
    expect(page.get_by_text("Cells in round 6")).to_be_visible()
    history_length = page.evaluate("history.length")
    page.get_by_role("button", name="Play").click()
    expect(page.get_by_text("Cells in round 8")).to_be_visible()
    expect(page.get_by_role("button", name="Play")).to_be_visible()
    assert page.evaluate("history.length") == history_length and "n=8" in page.url


def test_static_positions_are_traced_once_and_mapped_in_report(page, tmp_path):
    result = cellfed.simulate("positioning", set=SMALL_SETTINGS | {"rounds": 2})
    assert len(read_records(result, "Positions")) == 1
    (path := tmp_path / "report.html").write_text(render_report(result.directory), encoding="utf-8")
    page.goto(path.as_uri())
    expect(page.get_by_text("Cells in round 2")).to_be_visible()
    expect(page.locator(".subnode")).to_have_count(6)


def test_a_run_without_a_radio_has_no_map(page, open_run):
    open_run()
    expect(page.locator("nav")).to_contain_text("learning")
    expect(page.locator("nav")).not_to_contain_text("map")


@pytest.mark.thorough
def test_gain_map_replaces_the_hexagons(page, tmp_path):
    radio = {"gain_map": str(write_map(tmp_path)), "cells": 2}
    result = cellfed.simulate("echo", set={"rounds": 1, "federation.subnodes": 3, "radio": radio}, out=tmp_path / "run")
    with start_viewer(result.path) as (url, _):
        page.goto(url)
        page.get_by_role("link", name="map", exact=True).click()
        expect(page.locator(".site")).to_have_count(2)
        expect(page.locator("polygon.cell")).to_have_count(0)
        expect(page.locator("g.inert > rect")).to_have_count(3 * 21)
