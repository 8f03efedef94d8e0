"""docker-compose.cells.yml, without a radio, so that subnodes change cell only when the test triggers it."""

from itertools import pairwise

import pytest

from cellfed_core.coordination.backhaul import ARRIVAL_TIMEOUT_S
from cellfed_core.transport.liveness import IDLE_TIMEOUT_S, POLL_INTERVAL_S
from tests.system.hosts.waiting import wait_until

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]

CELLS = [f"central-node-{cell}" for cell in range(3)]
MAX_STALL_S = 15


def await_cells(project, cells):
    """Wait until each subnode in `cells` has an aggregated upload in its expected cell."""
    start_round = project.wait_for_round()["round"]

    def is_served(subnode, cell):
        return subnode["present"] and subnode["cell"] == cell and (subnode["last_counted_round"] or 0) > start_round

    def are_all_served():
        subnodes = project.wait_for_round()["subnodes"]
        return all(
            subnode_id in subnodes and is_served(subnodes[subnode_id], cell) for subnode_id, cell in cells.items()
        )

    wait_until(are_all_served, f"uploads in {cells}")


def test_newcomer_handover_and_central_node_failover(project):
    project.environment |= {"COMPOSE_FILE": "docker-compose.cells.yml", "CELLFED_SCENARIO": "clusters"}
    project.environment["CELLFED_SUBNODES"] = "3"
    project.run_compose("up -d")
    await_cells(project, {"ue-001": 0, "ue-002": 1, "ue-003": 2})

    project.run_compose("up -d --no-recreate --scale subnode=4")
    await_cells(project, {"ue-004": 0})
    assert "from cell 0 to cell 2" in project.run_compose("exec central-node-1 cellfed handover ue-004 2")
    await_cells(project, {"ue-004": 2})

    # The run directory lists this central node as the address for operator commands.
    project.run_compose("stop central-node-0")
    await_cells(project, {"ue-001": 1, "ue-002": 1, "ue-003": 2, "ue-004": 2})
    project.run_compose("start central-node-0")
    await_cells(project, {"ue-001": 0, "ue-004": 0})
    project.run_compose("exec central-node-2 cellfed stop")
    assert project.wait_for_exit([*CELLS, "ai-mgmt-node", "subnode"]) == {0}

    trace = project.read_trace()
    handovers = [
        (*record["destinations"], record["fields"]["cause"]) for record in trace if record["message"] == "Handover"
    ]
    assert handovers[:2] == [("ue-004", "operator"), ("ue-001", "reestablishment")]
    assert "S1107" in {record["step"] for record in trace if record["source"] == "ue-004"}

    # The other cells wait only for failure detection and for the lost cell's subnodes. Wall times depend on load, so
    # the test bounds those two timeouts and checks that no round was replayed or waited for another reason.
    assert IDLE_TIMEOUT_S + POLL_INTERVAL_S + ARRIVAL_TIMEOUT_S < MAX_STALL_S
    (loss,) = (record for record in trace if record["message"] == "CellLost")
    assert not any(record["message"] in ("Waiting", "Resumed") for record in trace if record["time"] >= loss["time"])
    aggregations = [record for record in trace if record["message"] == "Aggregation"]
    assert [record["round"] for record in aggregations] == list(range(1, len(aggregations) + 1))
    for subnode in ("ue-002", "ue-003"):
        uploads = [record for record in trace if (record["message"], record["source"]) == ("LocalModelUpload", subnode)]
        assert {record["round"] for record in uploads} >= {record["round"] for record in aggregations}
    gaps_s = {current["round"]: current["time"] - previous["time"] for previous, current in pairwise(aggregations)}
    print(f"The longest round at the loss took {max(gaps_s[loss['round']], gaps_s[loss['round'] + 1]):.1f} s")
