import os
import shutil
from itertools import count

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cellfed.traces.scripted import create_scripted_run
from tests.cellfed.viewer.serving import start_viewer
from tests.requirements import skip_unless

expect.set_options(timeout=30_000)


# Module scope, not session scope: while Playwright runs, no other test in this thread can start an event loop.
@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    skip_unless(chromium_path, "needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path)


@pytest.fixture
def page(browser):
    """Yield a page; fail the test on a script error, a Content Security Policy violation or an external request."""
    page, errors = browser.new_page(viewport={"width": 1366, "height": 768}), []
    page.on("pageerror", errors.append)
    page.on("console", lambda entry: "Content Security Policy" in entry.text and errors.append(entry.text))
    local_url_prefixes = ("http://127.0.0.1:", "file:", "data:")
    page.on("request", lambda request: request.url.startswith(local_url_prefixes) or errors.append(request.url))
    yield page
    page.close()
    assert errors == []


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    """Start one viewer server without a RUN argument, so that it serves the newest run, which each test creates."""
    runs_directory = tmp_path_factory.mktemp("runs")
    with start_viewer(env={**os.environ, "CELLFED_RUNS": str(runs_directory)}) as (url, _):
        yield url, runs_directory, count(1)


@pytest.fixture
def open_run(viewer, page):
    """Return a function that writes a scripted run and opens it in `page` unless `query` is None."""
    url, runs_directory, run_counter = viewer

    def open_run(*arguments, query="", **options):
        run_number = next(run_counter)
        run_directory = create_scripted_run(runs_directory / f"run-{run_number}", *arguments, **options)
        run_directory.scenario.touch()
        os.utime(run_directory.scenario, (run_number, run_number))
        if query is not None:
            page.goto(url + query)
        return run_directory

    open_run.url = url
    return open_run
