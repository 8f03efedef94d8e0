"""Browser test of a run with differential privacy and secure aggregation."""

import pytest
from playwright.sync_api import expect

import cellfed
from tests.cellfed.viewer.serving import start_viewer
from tests.central_node.privacy.runs import MASKED, SMALL_ECHO


@pytest.mark.thorough
def test_the_spent_epsilon_and_the_stages_of_masking_are_shown(page):
    result = cellfed.simulate("echo", set=SMALL_ECHO | MASKED | {"privacy.epsilon": 2, "federation.subnodes": 3})
    with start_viewer(result.path) as (url, _):
        page.goto(url)
        expect(page.get_by_text("secure aggregation · epsilon 2 of 2 at delta 0.00001")).to_be_visible()
        expect(page.get_by_text("sum of 3, 3 shares for each secret")).to_be_attached()
