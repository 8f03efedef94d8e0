"""Browser tests of a study's outcome, progress and failures, and of comparisons across metrics."""

import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

import cellfed
from cellfed.studies.progress import PROGRESS_FILE

pytestmark = pytest.mark.thorough

SMALL_SETTINGS = {"rounds": 2, "federation.subnodes": 2, "model.hidden": [8], "training.iterations": 5}
ECHO_SETTINGS = {"rounds": 2, "model.megabytes": 0.001, "federation.subnodes": 2}
FAILING_POLICY = """
import cellfed

@cellfed.policy
def raises(candidates):
    raise ValueError("no candidate")
"""


def get_card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title))


def test_study_page_agrees_with_table_with_central_test_set_and_missing_run(page, viewer):
    url, runs_directory, _ = viewer
    features = np.random.default_rng(0).normal(size=(5, 60, 2)).astype("float32")
    rows = [(values, values.sum(axis=1) + offset) for values, offset in zip(features, (0, 0, 5, 0, 0), strict=True)]
    study = cellfed.compare(
        data={"a": rows[0], "b": rows[1]},
        test_data={"a": rows[3], "b": rows[4], "central": rows[2]},
        methods=["fedavg", "fedadam"],
        set={"rounds": 2, "training.iterations": 2},
        out=runs_directory / "central",
        **{"seeds": 2, "tune": False, "target": 100, "unit": "kg", "jobs": 1},
    )
    best = min(study.table, key=lambda row: row["mean"])
    page.goto(f"{url}?run=central")
    outcome, results = get_card(page, "Outcome"), get_card(page, "Results")

    def assert_page_matches_table():
        expect(outcome).to_contain_text(re.compile(f"{best['method']} (wins|leads): RMSE {best['mean']:.3g} kg"))
        expect(outcome).to_contain_text(f"margin over {best['versus']} is {-best['difference']:.3g} kg")
        expect(outcome).to_contain_text(f"from {-best['difference_high']:.3g} to {-best['difference_low']:.3g}")
        expect(results.locator(".best")).to_contain_text(f"{best['mean']:.3g} ±")

    assert_page_matches_table()
    expect(results.locator("thead")).to_contain_text(re.compile(r"RMSE \(kg\).*time to target \(100\)"))
    (group,) = page.request.get(f"{url}api/study?run=central").json()["groups"]
    curve_ends = [entry["bands"]["round"][-1][1] for entry in group["entries"]]
    assert curve_ends == pytest.approx([row["mean"] for row in study.table], rel=1e-5)
    lines = (
        page.get_by_label("Runs by round").get_by_label(re.compile("per subnode|pooled")).locator("path:first-of-type")
    )
    dash_patterns = lines.evaluate_all("lines => lines.map((line) => getComputedStyle(line).strokeDasharray)")
    assert len(set(dash_patterns)) == len(study.references) >= 2

    results.get_by_role("link").first.click()
    expect(page.locator(".tile b").first).to_have_text(f"{study.outcomes[0].result.mean:.3g} kg")
    page.go_back()
    shutil.rmtree(study.outcomes[0].result.path)
    expect(get_card(page, "Failures and warnings")).to_contain_text("fedavg: seed 0: its directory is missing")
    assert_page_matches_table()


def test_study_page_shows_progress_failures_and_warnings(page, viewer, tmp_path):
    url, runs_directory, _ = viewer
    (plugin := tmp_path / "failing.py").write_text(FAILING_POLICY)
    expected_texts = ["Running: 1 of 4 runs", "Running: 2 of 4 runs"]

    def check_progress(_):
        if not page.url.startswith(url):
            page.goto(f"{url}?run=failing")
        if not expected_texts:
            raise KeyboardInterrupt
        expect(get_card(page, "Outcome")).to_contain_text(expected_texts.pop(0))

    def run_sweep(note):
        settings, grid = ECHO_SETTINGS | {"plugins": [str(plugin)]}, {"selection.policy": ["all", "raises"]}
        return cellfed.sweep("echo", grid, seeds=2, set=settings, out=runs_directory / "failing", jobs=1, note=note)

    with pytest.raises(KeyboardInterrupt):
        run_sweep(check_progress)
    expect(get_card(page, "Outcome")).to_contain_text("Stopped: 2 of 4 runs")
    expect(get_card(page, "Results").locator("tr", has_text="raises")).to_contain_text("1 failed 1 pending")

    warning_path = next((runs_directory / "failing/runs").iterdir()) / "warnings.json"
    warning_path.write_text('{"format_version": 2, "warnings": ["a stored warning"]}')
    assert not (run_sweep(None).path / PROGRESS_FILE).exists()
    expect(get_card(page, "Results").locator("tr", has_text="raises")).to_contain_text("2 failed")
    problems = get_card(page, "Failures and warnings")
    expect(problems).to_contain_text("raises: failed on seed 1: ValueError: no candidate")
    expect(problems).to_contain_text("all: a stored warning")


def test_compare_separates_metrics_and_units_and_marks_runs_without_radio(page, viewer):
    url, runs_directory, _ = viewer
    events = [{"round": 2, "subnode": "ue-001", "action": "move", "surroundings": "workshop"}]
    result = cellfed.simulate("positioning", set=SMALL_SETTINGS | {"events": events}, out=runs_directory / "metres")
    cellfed.simulate("beam", set=SMALL_SETTINGS, out=runs_directory / "beams")
    scenario = result.scenario.model_copy(update={"radio": None, "events": []})
    cellfed.simulate(scenario, out=runs_directory / "wired")
    (shutil.copytree(result.path, runs_directory / "feet") / "unit.json").write_text(
        '{"format_version": 2, "unit": "ft"}'
    )

    for other, label in {"beams": "top-1 accuracy", "feet": "mean position error (ft)"}.items():
        page.goto(f"{url}?run=metres&view=compare&other={other}")
        expect(get_card(page, "Not comparable")).to_contain_text(f"{other}: {label}")
        expect(page.get_by_label("Runs by round")).to_have_count(2)
        expect(get_card(page, f"Results: {other}").locator("thead")).to_contain_text(label)
        expect(page.locator(".best")).to_have_count(0)

    page.goto(f"{url}?run=metres&view=compare&other=wired")
    expect(get_card(page, "Results").locator("tr", has_text="wired")).to_contain_text("without transfersno radio")
    expect(page.get_by_label("Runs by round").locator(".band")).to_have_count(2)
    expect(page.get_by_label("Runs by emulated_s").locator(".band")).to_have_count(1)
    settings = get_card(page, "Settings that differ")
    expect(settings).to_contain_text("round: 2, subnode: ue-001")
    expect(settings).not_to_contain_text("{")

    page.get_by_role("link", name="runs", exact=True).click()
    expected_cells = rf"adaptivemean position error {result.mean:.3g} m after 2 rounds\d+ \w+ \d{{4}}"
    expect(page.locator("tr", has_text="metres")).to_contain_text(re.compile(expected_cells))
