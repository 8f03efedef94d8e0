"""Times the viewer in Chromium on a trace of a million messages, and measures its memory.

Run with `python -m bench.viewer`.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

from tests.cellfed.traces.scripted import append_trace
from tests.cellfed.viewer.serving import start_viewer

SUBNODE_COUNT, ROUND_COUNT = 200, 1250
FILTERS = {
    "one subnode": "node=ue-117",
    "a late round": f"round={ROUND_COUNT - 1}",
    "relays, with the management node left out": "message=LocalModelRelay&radio=only",
    "multicasts": "mode=multicast",
    "the last few lines": "step=S1101-S1107",
    "a subnode that came last": "node=newcomer",
    "two common values that never meet": "message=Measurement&step=S22",
}


def script_large_run(script) -> None:
    script.record_start()
    for _ in range(ROUND_COUNT):
        script.record_round()
    script.record_attach("newcomer")


def print_elapsed(label: str, start_time: float) -> None:
    print(f"{label:<52}{time.perf_counter() - start_time:6.2f} s")


def measure_views(run_directory: Path, page) -> None:
    def wait_for_element(selector: str) -> None:
        """Poll on every frame; `wait_for_selector` backs off to half a second."""
        page.wait_for_function("selector => document.querySelector(selector)", arg=selector)

    def navigate_to(query: str, ready_selector: str) -> float:
        start_time = time.perf_counter()
        page.evaluate("query => { history.pushState(null, '', query); dispatchEvent(new Event('popstate')) }", query)
        wait_for_element(ready_selector)
        return start_time

    launch_time = time.perf_counter()
    with start_viewer(run_directory) as (url, process):
        start_time = time.perf_counter()
        page.goto(url)
        wait_for_element(".row")
        print_elapsed("first view", start_time)
        print_elapsed("first view, with the server's start", launch_time)
        for label, query in FILTERS.items():
            print_elapsed(f"filter: {label}", navigate_to(f"?{query}", ".row, .ladder .note:not(:empty)"))
        print_elapsed("rounds", navigate_to("?view=rounds", ".chart"))
        print_elapsed("explain", navigate_to("?view=explain&subnode=ue-117", ".verdict"))
        start_time = navigate_to("?view=learning", ".cards .chart")
        print_elapsed("learning, first drawn", start_time)
        page.get_by_text("of the trace so far").wait_for(state="detached", timeout=300_000)
        print_elapsed("learning, every line counted", start_time)
        print(f"{'server memory':<52}{read_peak_megabytes(process):6.0f} MB")
    renderer_processes = [
        child for child in psutil.Process().children(recursive=True) if "--type=renderer" in " ".join(child.cmdline())
    ]
    print(f"{'browser tab memory':<52}{max(map(read_peak_megabytes, renderer_processes)):6.0f} MB")


def read_peak_megabytes(process: subprocess.Popen | psutil.Process) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("this needs chromium")
    with tempfile.TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        run_directory = append_trace(
            Path(temporary_directory) / "large", [f"ue-{index}" for index in range(SUBNODE_COUNT)], script_large_run
        )
        with run_directory.trace.open("rb") as lines:
            message_count = sum(line.startswith(b'{"kind":"message"') for line in lines)
        print(f"{message_count:,} messages, {run_directory.trace.stat().st_size / 1e6:.0f} MB")
        measure_views(run_directory.path, page)


if __name__ == "__main__":
    main()
