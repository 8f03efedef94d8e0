"""Tests that pages and links stay bound to their run, and that pages of several runs follow all of them."""

import re

import pytest
from playwright.sync_api import expect
from starlette.datastructures import QueryParams

from cellfed.viewer import view_cache
from cellfed.viewer.catalog import RunCatalog
from cellfed.viewer.server import ViewerApi
from tests.cellfed.traces.scripted import create_scripted_run


def test_identity_survives_eviction_and_restart_but_not_replacement(tmp_path, monkeypatch):
    monkeypatch.setattr(view_cache, "IDLE_TIMEOUT_S", -1)
    runs = [create_scripted_run(tmp_path / f"run-{index}", round_count=1) for index in range(6)]
    api, restarted_api = (ViewerApi(RunCatalog([run.path for run in runs])) for _ in range(2))

    def list_identities(api):
        return [api.get_overview(QueryParams(run=run.path.name))["identity"] for run in runs]

    identities = list_identities(api)
    assert len(set(identities)) == len(runs)
    assert list_identities(api) == list_identities(restarted_api) == identities
    runs[0].trace.write_bytes(runs[0].trace.read_bytes().replace(b'"scripted"', b'"replaced"'))
    assert list_identities(api)[0] != identities[0]


def test_polled_views_are_not_evicted(tmp_path):
    paths = [create_scripted_run(tmp_path / f"run-{index}", round_count=1).path for index in range(6)]
    cache = view_cache.RunViewCache()
    assert list(map(cache.get_view, paths)) == list(map(cache.get_view, paths))


@pytest.mark.thorough
def test_start_page_names_its_run_in_url_and_links_and_follows_newer_runs(page, open_run):
    first_name = open_run().path.name
    expect(page).to_have_url(re.compile(f"run={first_name}$"))
    expect(page.get_by_role("link", name="rounds")).to_have_attribute("href", f"?run={first_name}&view=rounds")
    copied_url = page.url
    expect(page).to_have_url(re.compile(f"run={open_run(query=None).path.name}$"))
    page.goto(copied_url)
    expect(page.locator("#notice")).to_contain_text("not the newest run")
    expect(page.locator("#run b")).to_have_text(first_name)


@pytest.mark.thorough
def test_runs_and_compare_update_for_a_run_that_is_not_open(page, open_run):
    other_run, run = open_run(query=None), open_run(query=None)
    for directory in (other_run, run):
        directory.scenario.write_text('data.source = "positioning"')
    other_run.rounds.write_text("round,emulated_s,mean\n1,1,0.5\n")
    page.goto(f"{open_run.url}?run={run.path.name}&view=runs")
    row = page.locator("tr", has_text=other_run.path.name)
    expect(row).to_contain_text("0.5 m after 1 round")
    with other_run.hold_lock():
        expect(row).to_contain_text("live")
        row.get_by_role("link", name="compare").click()
        curve = page.get_by_label("Runs by round").get_by_label(other_run.path.name).locator("polyline")
        expect(curve).to_have_attribute("points", re.compile(r"^\S+ \S+$"))
        other_run.rounds.write_text("round,emulated_s,mean\n1,1,0.5\n2,2,0.25\n")
        expect(curve).to_have_attribute("points", re.compile(r"^\S+ \S+ \S+$"))
