"""Crashes, stops, the end of training and the next start."""

import csv
import http.client
import json

import pytest

from tests.deploy.compose.project import NODES, UNBOUNDED_ROUNDS

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]


def fetch_viewer_page(project, path):
    connection = http.client.HTTPConnection(project.get_viewer_address())
    connection.request("GET", path)
    response = connection.getresponse()
    assert response.status == 200
    return response.read().decode()


def test_run_survives_crashes_and_compose_down_and_next_up_starts_a_new_run(project):
    project.environment["CELLFED_SUBNODES"] = "2"
    project.run_compose("up -d")
    project.wait_for_round(round=1)
    (run,) = project.list_runs()
    invitation = project.run_compose("exec central-node cellfed invite")

    for service in ("central-node", "ai-mgmt-node", "redis"):
        project.crash_service(service)
        project.wait_for_new_round(member_count=2)
    project.run_compose("down")
    project.run_compose("up -d")
    assert project.run_compose("exec central-node cellfed invite") == invitation
    project.wait_for_new_round(member_count=2)
    project.run_compose("exec central-node cellfed stop")

    assert project.wait_for_exit() == {0}
    assert project.list_runs() == [run]
    assert len(project.read_trace("--message", "Resumed")) == 3  # A Redis crash causes no replay.
    table = csv.DictReader(project.run_compose(f"exec viewer cat /runs/{run}/rounds.csv").splitlines())
    status = project.get_status()
    assert status["state"] == "finished"
    assert [int(row["round"]) for row in table] == list(range(1, status["round"] + 1))
    assert run in json.dumps(json.loads(fetch_viewer_page(project, "/api/overview")))
    assert "<title>" in fetch_viewer_page(project, "/")
    assert {
        (container["State"]["Status"], container["RestartCount"]) for container in project.inspect_containers(*NODES)
    } == {("exited", 0)}

    project.run_compose("up -d")
    assert len(project.list_runs()) == 2
    assert project.wait_for_round(round=1)["state"] != "finished"


def test_stop_ends_training_with_models_and_a_summary(project):
    project.environment |= {"CELLFED_SCENARIO": "echo", "CELLFED_SUBNODES": "2", "CELLFED_SET": UNBOUNDED_ROUNDS}
    project.run_compose("up -d")
    project.wait_for_round(round=1)
    project.run_compose("exec central-node cellfed stop")
    assert project.wait_for_exit() == {0}
    (run,) = project.list_runs()
    assert json.loads(project.run_compose(f"exec viewer cat /runs/{run}/summary.json"))["stopped_by"] == "operator"
    assert len(project.run_compose(f"exec viewer ls /runs/{run}/models").split()) == 3


def test_a_scenario_is_chosen_by_name(project):
    project.environment |= {"CELLFED_SCENARIO": "power-control", "CELLFED_SUBNODES": "2"}
    project.environment["CELLFED_SET"] = "rounds=2 federation.min_round_s=0"
    project.run_compose("up -d")
    assert project.wait_for_exit() == {0}
    (run,) = project.list_runs()
    assert run.startswith("power-control-")
    status = project.get_status()
    assert (status["state"], status["round"], len(status["subnodes"])) == ("finished", 2, 2)
