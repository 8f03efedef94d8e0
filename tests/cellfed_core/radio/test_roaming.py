"""Subnodes that change cell under one central node."""

import pytest

import cellfed
from cellfed.traces import Filter, read_trace

SMALL_SETTINGS = {"rounds": 8, "federation.subnodes": 6, "model.hidden": [8], "training.iterations": 5}
RADIO = {"radio.cells": 3, "radio.radius_m": 50, "radio.mobility": "waypoints", "radio.mobility_m_per_s": 100}
ROAMING = SMALL_SETTINGS | RADIO | {"federation.groups": "cell", "selection.policy": "all", "radio.time_scale": 0}
ROAMING |= {"radio.samples_per_s": 1000, "radio.min_bps_per_hz": 1e-6}  # no outage, so that all subnodes train


def read_records(result, *names):
    return list(read_trace(result.directory, Filter(messages=names)))


@pytest.fixture(scope="module")
def roaming_result(tmp_path_factory):
    return cellfed.simulate("positioning", set=ROAMING, out=tmp_path_factory.mktemp("runs") / "roaming")


def test_a_subnodes_links_and_multicasts_follow_its_handovers(roaming_result):
    cells, handover_count = {}, 0
    for record in read_records(
        roaming_result, "ResourceConfiguration", "Handover", "Positions", "FederatedModelDelivery"
    ):
        fields = record["fields"]
        if record["message"] == "ResourceConfiguration":
            assert cells.setdefault(fields["subnode"], fields.get("cell", 0)) == fields.get("cell", 0)
        elif record["message"] == "Handover":
            assert cells[record["destinations"][0]] == fields["source"]
            assert fields["target_dbm"] > fields["serving_dbm"] + 3
            cells[record["destinations"][0]], handover_count = fields["target"], handover_count + 1
        elif record["message"] == "Positions":
            assert dict(zip(fields["subnodes"], fields["serving"], strict=True)) == cells
        elif record["mode"] == "multicast":
            assert {1 + cells[subnode] for subnode in record["destinations"]} == {record["group"]}
    assert handover_count >= 3


def test_handovers_change_no_model(roaming_result):
    within_cell_result = cellfed.simulate("positioning", set=ROAMING | {"radio.mobility": "within_cell"})
    assert [row["metric"] for row in roaming_result.subnodes] == [row["metric"] for row in within_cell_result.subnodes]


@pytest.mark.slow
def test_a_real_run_that_is_resumed_hands_over_like_the_simulation(roaming_result, tmp_path):
    def list_handovers(result):
        return [
            (record["round"], record["destinations"], record["fields"]) for record in read_records(result, "Handover")
        ]

    split_round = list_handovers(roaming_result)[-1][0] - 1
    cellfed.run("positioning", set=ROAMING | {"rounds": split_round}, out=tmp_path / "run")
    resumed = cellfed.run("positioning", set=ROAMING, out=tmp_path / "run", resume=True)
    assert list_handovers(resumed) == list_handovers(roaming_result)
