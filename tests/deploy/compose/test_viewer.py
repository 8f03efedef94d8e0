"""The viewer service of `docker compose up -d`, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.cellfed.viewer.conftest import browser, page  # noqa: F401
from tests.system.hosts.waiting import TIMEOUT_S

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]


def test_viewer_follows_the_live_run_and_shows_a_newcomer(project, page):  # noqa: F811
    expect.set_options(timeout=1000 * TIMEOUT_S)
    page.set_default_timeout(1000 * TIMEOUT_S)
    project.environment["CELLFED_SUBNODES"] = "2"
    project.run_compose("up -d")
    project.wait_for_round(round=2, member_count=2)
    page.goto(f"http://{project.get_viewer_address()}/")
    expect(page.locator("#run")).to_contain_text(re.compile("2 subnodes.*live"))
    project.run_compose("up -d --no-recreate --scale subnode=3")
    project.wait_for_new_round(member_count=3)
    expect(page.locator(".lane:not(.server)")).to_have_count(3)
    expect(page.get_by_label("Follow")).to_be_checked()
    expect(page.locator(".row").last).to_be_in_viewport()
    page.get_by_role("link", name="learning").click()
    expect(page.get_by_label("Metric by round").locator(".own")).to_have_count(3)
