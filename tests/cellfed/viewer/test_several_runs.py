"""Browser tests of the study view and the comparison of two runs."""

import re

import pytest
from playwright.sync_api import expect

import cellfed
from tests.cellfed.viewer.serving import start_viewer

pytestmark = pytest.mark.thorough

SMALL_SETTINGS = {"rounds": 3, "federation.subnodes": 3, "model.hidden": [8], "training.iterations": 5}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    options = {"methods": ["fedavg", "local"], "seeds": 2, "learning_rates": [1e-6, 0.1], "jobs": 1}
    return cellfed.compare(
        "positioning", set=SMALL_SETTINGS, out=tmp_path_factory.mktemp("runs") / "methods", **options
    )


def test_study_view_shows_bands_and_tables_and_links_to_every_run(page, study):
    with start_viewer(study.path) as (url, _):
        intercepted_routes = []
        page.route("**/api/study*", lambda route: intercepted_routes.append(route), times=1)
        page.goto(url)
        expect(page.get_by_text("Loading…")).to_be_visible()
        while not intercepted_routes:
            page.wait_for_timeout(20)
        intercepted_routes[0].continue_()
        expect(page.get_by_label("Runs by round").locator(".band")).to_have_count(2)
        expect(page.get_by_text("Loading…")).to_have_count(0)
        results_card = page.locator(".card", has_text="Results")
        for row in study.table:
            expect(results_card.locator("tr", has_text=row["method"])).to_contain_text(f"{row['mean']:.3g} ±")
        for row in study.references:
            expect(results_card.locator("tr", has_text=row["reference"])).to_contain_text(f"{row['mean']:.3g} ±")
        expect(page.get_by_label("Runs by round").get_by_label("kNN")).to_have_count(2)
        expect(results_card.get_by_role("link")).to_have_count(4)
        expect(page.locator(".card", has_text="Other runs").get_by_role("link")).to_have_count(len(study.tuning))

        local_results = [outcome.result for outcome in study.outcomes if outcome.trial.labels["method"] == "local"][-2:]
        cell = page.locator(".card", has_text="By subnode").locator("tr", has_text="ue-002").get_by_role("link").last
        expect(cell).to_have_text(
            f"{sum(run.summary['subnodes']['ue-002']['metric'] for run in local_results) / 2:.3g}"
        )
        cell.click()
        expect(page.locator("#run b")).to_have_text(local_results[0].path.name)
        expect(page.locator(".picked .local").first).to_be_attached()
        page.get_by_role("link", name="study", exact=True).click()
        expect(results_card).to_be_visible()
        for key in ("methods/..", "methods/../..", str(study.path.parent)):
            assert "does not have" in page.request.get(f"{url}api/overview", params={"run": key}).json()["error"]


@pytest.mark.slow
def test_comparison_view_shows_two_runs_and_differing_settings(page, study):
    first_result, last_result = study.outcomes[0].result, study.outcomes[-1].result
    with start_viewer(first_result.path, last_result.path) as (url, _):
        page.goto(url)
        differing_rows = page.locator(".card", has_text="Settings that differ").locator("tbody tr")
        expect(differing_rows).to_have_count(3)
        assert set(differing_rows.all_text_contents()) >= {"seed01", "federation.methodfedavglocal"}
        expect(page.get_by_label("Runs by round").locator(".curve")).to_have_count(2)
        page.get_by_role("link", name="runs", exact=True).click()
        page.get_by_role("link", name=last_result.path.name).click()
        expect(page.locator("#run")).to_contain_text(re.compile("local.*finished"))
