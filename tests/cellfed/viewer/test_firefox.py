"""Every view renders in Firefox. The test uses the Marionette protocol because Playwright cannot drive Firefox ESR."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

import cellfed
from tests.cellfed.traces.commands import run_cli as run_cellfed
from tests.cellfed.viewer.serving import start_viewer
from tests.requirements import skip_unless
from tests.system.hosts.waiting import wait_until

ENTER_KEY = "\ue007"
FIREFOX_PREFERENCES = {
    "marionette.port": 0,
    # Proxy Firefox's background requests to a closed local port. Loopback requests bypass the proxy.
    "network.proxy.type": 1,
    "network.proxy.failover_direct": False,
    **{f"network.proxy.{scheme}": "127.0.0.1" for scheme in ("http", "ssl")},
    **{f"network.proxy.{scheme}_port": 9 for scheme in ("http", "ssl")},
}


class MarionetteClient:
    def __init__(self, connection):
        self._connection, self._response_stream = connection, connection.makefile("rb")
        self._read_message()  # Discard the server's handshake message.
        self.send_command("NewSession")
        self.send_command("SetTimeouts", implicit=30_000)

    def _read_message(self):
        length = b"".join(iter(lambda: self._response_stream.read(1) or b":", b":"))
        return json.loads(self._response_stream.read(int(length)))

    def send_command(self, name, **parameters):
        request = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        self._connection.sendall(b"%d:%s" % (len(request), request))
        _, _, error, result = self._read_message()
        assert not error, error["message"]
        return result

    def find_element(self, selector):
        """Wait for the element that matches `selector` and return its ID."""
        (element,) = self.send_command("FindElement", using="css selector", value=selector)["value"].values()
        return element

    def click_element(self, selector):
        self.send_command("ElementClick", id=self.find_element(selector))

    def send_keys(self, selector, text):
        self.send_command("ElementSendKeys", id=self.find_element(selector), text=text)

    def get_text(self, selector):
        return self.send_command("GetElementText", id=self.find_element(selector))["value"]


@contextmanager
def launch_firefox(profile_directory):
    skip_unless(executable := shutil.which("firefox-esr") or shutil.which("firefox"), "needs Firefox")
    profile_directory.mkdir()
    (profile_directory / "user.js").write_text(
        "".join(f'user_pref("{key}", {json.dumps(value)});\n' for key, value in FIREFOX_PREFERENCES.items())
    )
    with subprocess.Popen(
        [executable, "--headless", "--marionette", "--no-remote", "--profile", profile_directory]
    ) as process:
        try:
            port_file = profile_directory / "MarionetteActivePort"
            port = wait_until(lambda: port_file.exists() and port_file.read_text(), "Firefox's start")
            with socket.create_connection(("127.0.0.1", int(port))) as connection:
                yield MarionetteClient(connection)
        finally:
            process.terminate()


@pytest.mark.slow
def test_each_view_renders_and_accepts_input(tmp_path):
    settings = {"rounds": 6, "federation.subnodes": 4, "tests.every": 2}
    study = cellfed.compare("positioning", methods=["adaptive", "local"], seeds=1, set=settings, out=tmp_path / "study")
    with start_viewer(study.path) as (url, _), launch_firefox(tmp_path / "profile") as page:
        page.send_command("Navigate", url=url)
        page.click_element("td a")
        page.find_element(".learning .own")
        page.send_keys(".picker", f"002{ENTER_KEY}")
        page.find_element('.picked[aria-label="ue-002"]')
        for view, selector in {
            "rounds": ".straggler",
            "explain": ".verdict",
            "compare": ".band",
            "ladder": ".row",
        }.items():
            page.click_element(f'nav a[href*="view={view}"]')
            page.find_element(selector)
        page.send_keys("input.round", f"2{ENTER_KEY}")
        page.click_element(".row")
        assert (page.get_text(".ladder .round"), page.get_text(".detail h2")) == ("Round 2", "Selection")
        page.send_command(
            "Navigate", url="file://" + run_cellfed("report", study.outcomes[0].result.path).stdout.strip()
        )
        assert page.get_text(".final") == f"{study.table[0]['mean']:.3g}"
