"""Runs examples/own-data-compose as its README describes."""

import pytest

from tests.system.hosts.waiting import wait_until

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]


def test_a_subnode_with_a_private_file_attaches_to_a_run_on_a_users_table(project):
    project.environment["COMPOSE_FILE"] += ":examples/own-data-compose/compose.yml"
    project.run_compose("up -d")
    assert project.wait_for_round(round=1)["subnodes"].keys() == {"campus", "suburb", "village", "downtown"}

    project.run_compose("up -d harbour")
    assert (
        wait_until(lambda: project.wait_for_round(member_count=5)["subnodes"]["harbour"]["metric"], "its first score")
        > 0
    )
    wait_until(
        lambda: "S1107" in project.run_compose("exec viewer cellfed trace --format ladder --node harbour"), "S1107"
    )
    mounts = [
        mount["Source"]
        for container in project.inspect_containers("central-node", "subnode")
        for mount in container["Mounts"]
    ]
    assert not any(source.endswith(("/private", "/own-data-compose")) for source in mounts)
