"""The Prometheus endpoints need no token, so under [privacy] they serve no figure that depends on rows or samples."""

import urllib.request
from contextlib import suppress

import pytest

from cellfed.runtime.services.metrics import expose_metrics
from cellfed_core.transport.addresses import require_free_port
from tests.cellfed.runtime.commands import LONG_RUN_SETTINGS, CommandProcess, format_set_options


def fetch_metrics(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), opener.open(f"http://{address}/metrics") as response:
        samples = (line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line[0] != "#")
        return {name: float(value) for name, value in samples}
    return {}


def find_free_address():
    return f"127.0.0.1:{require_free_port('127.0.0.1', 0)}"


@pytest.mark.parametrize("is_private", [False, True])
def test_only_listed_metrics_are_served_under_privacy(is_private):
    address, readings = find_free_address(), {"members": ("Members", 3), "added_later": ("Unlisted", 7)}
    with expose_metrics(address, lambda: readings, lambda: is_private):
        metrics = fetch_metrics(address)
    if is_private:
        assert metrics == {"cellfed_members": 3}
    else:
        assert metrics["cellfed_added_later"] == 7


@pytest.mark.thorough
@pytest.mark.parametrize("privacy", [{"privacy.epsilon": 8, "rounds": 500}, {"privacy.secure_aggregation": "true"}])
def test_the_nodes_of_a_private_run_serve_only_public_metrics(tmp_path, privacy):
    central_address, manager_address, central_metrics, manager_metrics = (find_free_address() for _ in range(4))
    central_options = ["--listen", central_address, "--manager", manager_address, "--metrics", central_metrics]
    central_options += [*format_set_options(LONG_RUN_SETTINGS | privacy), "--out", tmp_path / "run"]
    with (
        CommandProcess("ai-mgmt-node", "--listen", manager_address, "--metrics", manager_metrics),
        CommandProcess("central-node", "echo", *central_options) as central,
        CommandProcess("subnode", "--central", central_address, "--count", 3, "--wait", 60),
    ):
        central.wait_until(lambda: fetch_metrics(central_metrics).get("cellfed_rounds_total", 0) >= 2, "round 2", 0.2)
        assert fetch_metrics(central_metrics).keys() == {"cellfed_rounds_total", "cellfed_members", "cellfed_waiting"}
        assert fetch_metrics(manager_metrics).keys() == {"cellfed_model_version"}
