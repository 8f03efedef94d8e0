"""Runs examples/own-policy as examples/README.md describes."""

import pytest

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]


def test_a_policy_from_a_mounted_plugin_selects(project):
    project.environment["COMPOSE_FILE"] += ":examples/own-policy/compose.yml"
    project.run_compose("up -d")
    project.wait_for_round(round=3, member_count=6)
    selections = [record["destinations"] for record in project.read_trace() if record["message"] == "Selection"]
    assert selections[:3] == [["ue-001", "ue-002"], ["ue-003", "ue-004"], ["ue-005", "ue-006"]]
