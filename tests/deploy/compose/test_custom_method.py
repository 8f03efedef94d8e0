"""Runs examples/own-method as examples/README.md describes. One of its plugins imports torch."""

import pytest

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]


def test_a_method_from_a_mounted_plugin_trains(project):
    project.environment["COMPOSE_FILE"] += ":examples/own-method/compose.yml"
    project.environment |= {"CELLFED_SUBNODES": "2", "CELLFED_SET": "rounds=3 federation.min_round_s=0"}
    project.run_compose("up -d")
    assert project.wait_for_exit() == {0}
    status = project.get_status()
    assert (status["state"], status["method"], status["round"]) == ("finished", "feddyn", 3)
    assert status["metric"]["mean"] > 0
