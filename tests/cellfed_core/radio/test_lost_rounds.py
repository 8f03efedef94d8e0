"""A round whose uploads the radio loses counts against `rounds`, with every timing and topology."""

import pytest

import cellfed
from cellfed.traces.reader import open_trace
from cellfed.traces.statistics import TraceStatistics
from tests.cluster import LINEAR, make_linear_data

ROUND_COUNT = 8
LOSSY_RADIO = {"packet_errors": True, "resource_blocks": 1, "waterfall_db": 8, "retransmissions": 0}
TWO_CELLS = {"federation.central_nodes": 2, "federation.method": "fedavg", "radio": LOSSY_RADIO | {"waterfall_db": 20}}


def simulate_lossy(overrides):
    settings = {"rounds": ROUND_COUNT, "radio": LOSSY_RADIO, "selection.policy": "random"} | overrides
    return cellfed.simulate(LINEAR, data=make_linear_data(dict.fromkeys("abcdef", 1)), set=settings)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"federation.timing": "buffered"},
        {"downlink.keep": 0.5},
        TWO_CELLS | {"backhaul.sums": False},
        TWO_CELLS | {"federation.cell_rounds": 2},
        {"privacy.secure_aggregation": True, "radio": LOSSY_RADIO | {"resource_blocks": 4, "waterfall_db": 3}},
    ],
    ids=["synchronous", "buffered", "differences", "relayed_cells", "summed_cells", "masked"],
)
def test_lost_rounds_count_against_the_budget(overrides):
    result = simulate_lossy(overrides)
    lost_rounds = [record["round"] for record in result.trace("RoundLost")]
    aggregated_rounds = {record["round"] for record in result.trace("Aggregation")}
    expected_rounds = list(range(1, ROUND_COUNT + 1))
    assert sorted([*lost_rounds, *aggregated_rounds]) == [row["round"] for row in result.rounds] == expected_rounds
    assert result.summary["lost_rounds"] == len(lost_rounds) > 0
    assert sum(row["selected"] for row in result.rounds) == sum(row["rounds_selected"] for row in result.subnodes)
    assert all(result.rounds[round_number - 1]["energy_j"] > 0 for round_number in lost_rounds)
    assert f"{len(lost_rounds)} of {ROUND_COUNT} rounds were lost" in str(result)
    counters = TraceStatistics()
    counters.read_new_records(open_trace(result.directory))
    assert max(counters.measured_stages) == ROUND_COUNT + 1


def test_a_run_without_any_aggregation_fails():
    with pytest.raises(cellfed.CellfedError, match=r"every round was lost \(8 in all\): the radio lost the uploads"):
        simulate_lossy({"radio": LOSSY_RADIO | {"waterfall_db": 100}})
