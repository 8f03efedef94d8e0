"""Rendering of radio events in the ladder diagram and in `explain`."""

import pytest

import cellfed
from tests.cellfed.traces.commands import run_cli as command

ECHO = {"model.megabytes": 0.001, "federation.subnodes": 6}


@pytest.fixture(scope="module")
def buffered_result(tmp_path_factory):
    radio = {"packet_errors": True, "resource_blocks": 4, "waterfall_db": 10, "battery_j": 50}
    settings = ECHO | {"rounds": 30, "federation.timing": "buffered", "radio": radio}
    return cellfed.simulate("echo", set=settings, out=tmp_path_factory.mktemp("buffered"))


def run_explain(result, subnode, round_number):
    return " ".join(command("explain", result.path, "--subnode", subnode, "--round", round_number).stdout.split())


def test_explain_reports_the_channel_used_by_the_policy(buffered_result):
    selection = next(buffered_result.trace("Selection"))
    granted, text = selection["fields"]["granted"], run_explain(buffered_result, selection["destinations"][0], 1)
    assert f"It was given block {granted['block'][0]} at 23 dBm: gain {granted['gain_db'][0]:.3g} dB" in text
    assert "50 J left" in text


def test_explain_reports_lost_and_stale_uploads(buffered_result):
    lost = next(buffered_result.trace("UploadLost"))
    assert "lost its upload, after 2 retransmissions" in run_explain(
        buffered_result, lost["destinations"][0], lost["round"]
    )
    line = next(record for record in buffered_result.trace("Aggregation") if record["fields"].get("staleness") == [3])
    text = run_explain(buffered_result, line["destinations"][0], line["round"])
    assert f"still executing its instruction of round {line['round'] - 3}" in text and "the weight 0.5." in text


def test_analog_sum_is_one_arrow_from_all_senders():
    result = cellfed.simulate("echo", set=ECHO | {"rounds": 1, "uplink.access": "analog", "radio": {}})
    ladder = command("trace", result.path, "--format", "ladder", "--mode", "analog", "--node", "ue-004").stdout
    assert ladder.count("AnalogSum") == 1 and "6 subnodes ├∿" in ladder and "ue-006" in ladder


def test_explain_reports_the_estimated_grant_and_that_the_median_ignores_samples():
    result = cellfed.simulate("echo", set=ECHO | {"rounds": 2, "federation.aggregator": "median", "radio.cells": 2})
    selection = next(result.trace("Selection", round=2))
    text = run_explain(result, selection["destinations"][0], 2)
    assert f"gain {selection['fields']['granted']['gain_db'][0]:.3g} dB" in text and "SINR is an estimate" in text
    assert "only mean weights the uploads" in text and "Never selected" not in str(result)


def test_result_names_a_subnode_that_is_always_in_outage(tmp_path):
    (tmp_path / "positions.csv").write_text("subnode,x_m,y_m\nue-001,30,0\nue-002,0,30\nue-003,2400,0\n")
    radio = {"position_table": str(tmp_path / "positions.csv"), "subnode_power_dbm": 0, "link_model": "nr"}
    result = cellfed.simulate("echo", set=ECHO | {"rounds": 2, "federation.subnodes": 3, "radio": radio})
    assert "Never selected, or still training; `cellfed explain` says why: ue-003" in str(result)
    assert "in outage" in run_explain(result, "ue-003", 2)
    text = run_explain(result, "ue-001", 2)
    assert "It was given block" in text and "Blocks go in turn" not in text and "is an estimate" not in text
