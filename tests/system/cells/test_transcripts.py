"""Handovers as transcripts, in tests/central_node/signalling/transcripts. `pytest --update-transcripts` rewrites them.

Without a radio, subnodes are assigned to the cells round-robin: a and c to cell 0, and b and z to cell 1.
"""

import asyncio

import pytest

from cellfed_core.protocol import pb
from tests.central_node.signalling.transcript import SLOPES, assert_transcript_matches
from tests.cluster import LINEAR, make_linear_data
from tests.system.cells.network import MultiCellCluster

TWO_CELLS = {"federation.central_nodes": 2}
INDIVIDUALIZED_SETTINGS = TWO_CELLS | {"federation.method": "individualized"}


@pytest.fixture
def check_transcript(tmp_path, request):
    def run_and_compare(name, purpose, settings, during=None, subnode="z", first_round=2, hidden_settings=()):
        result = MultiCellCluster(tmp_path, LINEAR, settings | dict(hidden_settings), make_linear_data(SLOPES)).run(
            during
        )
        assert_transcript_matches(request, name, result, purpose, settings, subnode, first_round)
        return result

    return run_and_compare


async def order_z_to_cell_0(cells):
    await cells.wait_for_round(2)
    await cells.nodes[0].forward_order(pb.OperatorOrder(kind=pb.ORDER_KIND_HANDOVER, subnodes=["z"], cell=0))


def test_measurement_report_triggers_handover_with_the_personalized_model(check_transcript, tmp_path):
    (table := tmp_path / "positions.csv").write_text(
        "subnode,time_s,x_m,y_m\na,0,50,0\nb,0,800,0\nc,0,0,50\nz,0,800,50\nz,1,60,50\n"
    )
    purpose = "By radio.position_table, z drives from cell 1 into cell 0. It goes on there with its own model."
    settings = INDIVIDUALIZED_SETTINGS | {
        "radio.shadowing": False,
        "radio.line_of_sight": False,
        "radio.samples_per_s": 300,
    }
    check_transcript(
        "handover", purpose, settings | {"rounds": 2}, hidden_settings={"radio.position_table": str(table)}
    )


def test_the_operator_can_order_a_handover(check_transcript):
    purpose = "During round 2 the operator orders z to cell 0."
    check_transcript("handover-ordered", purpose, INDIVIDUALIZED_SETTINGS, order_z_to_cell_0, first_round=3)


def test_a_full_cell_rejects_a_handover(check_transcript):
    purpose = "The operator orders z to cell 0, which is full, so z stays in cell 1."
    settings = INDIVIDUALIZED_SETTINGS | {"federation.cell_capacity": 2}
    check_transcript("handover-refused", purpose, settings, order_z_to_cell_0, first_round=3)


def test_a_subnode_reestablishes_when_its_central_node_dies(check_transcript):
    async def crash_cell_1(cells):
        await cells.wait_for_round(2)
        await asyncio.sleep(0.01)
        cells.crash_cell(1)

    purpose = "The central node of cell 1 dies in round 2, and takes its lines of that round with it."
    check_transcript("reestablishment", purpose, INDIVIDUALIZED_SETTINGS, crash_cell_1)


def test_cells_send_only_their_models_and_only_in_global_rounds(check_transcript):
    purpose = "Rounds 1 and 2 end in each cell, and round 2 then also at the management node."
    settings = TWO_CELLS | {"federation.method": "fedavg", "federation.cell_rounds": 2, "rounds": 2}
    check_transcript("cell-rounds", purpose, settings, subnode=None, first_round=1)
