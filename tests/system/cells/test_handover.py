"""The state that a handover transfers, and admission to a cell."""

import asyncio

import pytest

from cellfed.cli.display import format_subnode_table
from cellfed_core.protocol import pb
from tests.cluster import LINEAR, make_linear_data
from tests.system.cells.network import MultiCellCluster, list_handovers

TWO_CELLS = {"federation.central_nodes": 2}
STATIC_RADIO_SETTINGS = {
    "radio.shadowing": False,
    "radio.line_of_sight": False,
    "model.megabytes": 0.0004,
    "federation.subnodes": 3,
}


@pytest.fixture
def stationary_settings(tmp_path):
    """Return settings with two stationary subnodes near site 0 and one near site 1."""
    (table := tmp_path / "places.csv").write_text("subnode,x_m,y_m\nue-001,50,0\nue-002,0,50\nue-003,800,0\n")
    return TWO_CELLS | STATIC_RADIO_SETTINGS | {"radio.position_table": str(table)}


def make_handover_order(subnode, cell, round):
    async def order_handover(cells):
        await cells.wait_for_round(round)
        await cells.nodes[0].forward_order(pb.OperatorOrder(kind=pb.ORDER_KIND_HANDOVER, subnodes=[subnode], cell=cell))

    return order_handover


def test_handover_preserves_type_own_share_and_counters(tmp_path):
    settings, data = TWO_CELLS | {"rounds": 6, "tests.rounds": [2]}, make_linear_data({"a": 1, "b": 1, "c": 1, "z": -1})
    stayed = MultiCellCluster(tmp_path / "stayed", LINEAR, settings, data).run().summary["subnodes"]["z"]
    moved = (
        MultiCellCluster(tmp_path / "moved", LINEAR, settings, data)
        .run(make_handover_order("z", 0, 3))
        .summary["subnodes"]["z"]
    )

    assert (stayed["type"], stayed["cell"]) == ("individualized", 1)
    assert moved == stayed | {"cell": 0}


def test_handover_preserves_age_of_information(stationary_settings, tmp_path):
    def get_ages_in_round_3(name, during):
        settings = stationary_settings | {"rounds": 3, "selection.policy": "paoi", "radio.resource_blocks": 1}
        settings |= {"radio.min_bps_per_hz": 1e-6}  # the distant target cell would be in outage
        result = MultiCellCluster(tmp_path / name, "echo", settings).run(during)
        lines = [line for line in result.trace("Selection") if line["round"] == 3]
        return {
            subnode: (line["source"], age_s)
            for line in lines
            for subnode, age_s in zip(line["fields"]["subnodes"], line["fields"]["age_s"], strict=True)
        }

    stayed, moved = (
        get_ages_in_round_3("stayed", None),
        get_ages_in_round_3("moved", make_handover_order("ue-001", 1, 2)),
    )

    assert stayed["ue-001"][0] == "central-node-0" and stayed["ue-001"][1] != stayed["ue-003"][1]
    assert moved == stayed | {"ue-001": ("central-node-1", stayed["ue-001"][1])}


def test_ordered_handover_is_not_immediately_reversed(stationary_settings, tmp_path):
    result = MultiCellCluster(tmp_path, "echo", stationary_settings | {"rounds": 6}).run(
        make_handover_order("ue-001", 1, 2)
    )

    assert [(entry["subnode"], entry["cause"]) for entry in list_handovers(result)] == [("ue-001", "operator")]
    assert result.summary["subnodes"]["ue-001"]["cell"] == 1


def test_new_subnode_joins_the_strongest_cell_or_is_rejected_without_a_position(stationary_settings, tmp_path):
    async def attach_new_subnodes(cells):
        await cells.wait_for_round(2)
        cells.start_subnode("ue-003")
        (unknown_subnode,), _ = await asyncio.wait([cells.start_subnode("ue-004")])
        assert "lacks subnode 'ue-004'" in str(unknown_subnode.exception())

    result = MultiCellCluster(tmp_path, "echo", stationary_settings | {"rounds": 6, "federation.subnodes": 2}).run(
        attach_new_subnodes
    )

    assert {entry["id"]: entry["cell"] for entry in result.subnodes} == {"ue-001": 0, "ue-002": 0, "ue-003": 1}
    assert not list_handovers(result)


def test_a_revoked_subnode_enters_no_cell(stationary_settings, tmp_path):
    async def revoke_subnode(cells):
        await cells.wait_for_round(2)
        await cells.nodes[0].forward_order(pb.OperatorOrder(kind=pb.ORDER_KIND_REVOKE, subnodes=["ue-003"]))
        await asyncio.wait([cells.tasks["ue-003"]])
        assert "has been revoked" in str(cells.tasks["ue-003"].exception())

    result = MultiCellCluster(tmp_path, "echo", stationary_settings | {"rounds": 8}).run(revoke_subnode)

    assert [entry["present"] for entry in result.subnodes] == [True, True, False]


def test_resource_blocks_are_per_cell_and_status_lists_serving_cells(stationary_settings, tmp_path):
    settings = stationary_settings | {"rounds": 3, "radio.resource_blocks": 1, "selection.policy": "random"}
    result = MultiCellCluster(tmp_path, "echo", settings).run()

    assert {row["selected"] for row in result.rounds} == {2}
    assert [line.split()[2] for line in format_subnode_table(result.summary)] == ["cell", "0", "0", "1"]
