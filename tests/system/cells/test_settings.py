"""Settings that several central nodes do not support are rejected by name before the run."""

import pytest

import cellfed
from cellfed.scenarios import load_scenario
from cellfed_core.errors import CellfedError


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"federation.topology": "direct"}, 'central_nodes above 1 needs a management node.*"direct"'),
        ({"radio.cells": 7}, "radio.cells is 7, but federation.central_nodes is 3"),
        ({"federation.cell_rounds": 2, "federation.central_nodes": 1}, "needs federation.central_nodes above 1"),
        ({"federation.cell_rounds": 2, "backhaul.sums": False}, "backhaul.sums = false relays every upload"),
        ({"federation.cell_rounds": 2, "federation.method": "scaffold"}, "'scaffold' needs individual uploads"),
    ],
)
def test_unsupported_combination_is_rejected(settings, message, tmp_path):
    with pytest.raises(CellfedError, match=message):
        cellfed.simulate("handover", set=settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_radio_has_a_cell_for_each_central_node_and_subnodes_cross_them():
    radio = load_scenario("positioning", {"federation.central_nodes": 7}).radio
    assert (radio.cells, radio.mobility) == (7, "straight")


def test_initial_subnode_missing_from_the_position_table_is_rejected(tmp_path):
    (table := tmp_path / "tracks.csv").write_text("subnode,x_m,y_m\nue-001,0,50\n")
    with pytest.raises(CellfedError, match="lacks subnode 'ue-002'"):
        cellfed.simulate("handover", set={"radio.position_table": str(table)}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
