"""Radio effects in complete runs: delays, airtime, resource blocks, repairs and compression."""

import pytest

import cellfed
from tests.cluster import LINEAR, make_linear_data, read_model_bytes

RATES = """subnode,uplink_bps,downlink_bps,samples_per_s
ue-001,1000000,8000000,20
ue-002,4000000,2000000,40
"""


@pytest.fixture
def two_link_settings(tmp_path):
    (tmp_path / "rates.csv").write_text(RATES)
    return {"rounds": 3, "federation.subnodes": 2, "radio.rate_table": str(tmp_path / "rates.csv")}


def test_a_round_lasts_as_long_as_its_slowest_subnode(two_link_settings):
    """The 0.8 Mbit downlink is sent once at 2 Mbit/s. Then ue-001 trains on 20 samples in 1 s, and uploads in 0.8 s."""
    first, second, _ = cellfed.simulate("echo", set=two_link_settings).rounds
    assert second["emulated_s"] - first["emulated_s"] == pytest.approx(0.4 + 1 + 0.8, rel=0.005)
    assert second["airtime_s"] == pytest.approx(0.4 + 0.8 + 0.2, rel=0.01)


def test_without_multicast_each_copy_is_charged(two_link_settings):
    second = cellfed.simulate("echo", set=two_link_settings | {"downlink.multicast": False}).rounds[1]
    assert second["airtime_s"] == pytest.approx(0.1 + 0.4 + 0.8 + 0.2, rel=0.01)


def test_a_lost_broadcast_is_repaired_at_a_cost_and_changes_no_model(two_link_settings):
    lossless, lossy = (
        cellfed.simulate("echo", set=two_link_settings | {"radio.broadcast_loss": loss}) for loss in (0, 1)
    )
    assert lossy.rounds[1]["airtime_s"] - lossless.rounds[1]["airtime_s"] == pytest.approx(0.1 + 0.4, rel=0.01)
    assert read_model_bytes(lossy.path) == read_model_bytes(lossless.path)


@pytest.mark.parametrize("policy", ["all", "random", "deadline", "paoi", "efficiency"])
def test_every_policy_respects_the_block_limit_during_tests_and_attach(policy):
    settings = {"rounds": 12, "radio.resource_blocks": 2, "selection.policy": policy, "tests.every": 2}
    settings |= {"selection.max_wait_rounds": 4, "events": [{"round": 4, "subnode": "y", "action": "attach"}]}
    result = cellfed.simulate(
        LINEAR, data=make_linear_data({"a": 1, "b": 1, "c": 1, "d": 1, "y": -1, "z": -1}), set=settings
    )
    for round_number in range(1, 13):
        trace = list(result.trace(round=round_number))
        (selected,) = [line["destinations"] for line in trace if line["message"] == "Selection"]
        grants = [line for line in trace if line["kind"] == "message" and "resource_block" in line["fields"]]
        assert sorted(line["destinations"][0] for line in grants) == selected
        assert sorted(line["fields"]["resource_block"] for line in grants) in ([0], [0, 1])
    assert result.summary["subnodes"]["y"]["rounds_selected"] > 0
    assert result.summary["metric"]["worst"] < 0.5


def test_selection_is_extended_to_the_quorum():
    settings = {"rounds": 4, "federation.quorum": 3, "selection.policy": "random", "selection.fraction": 0.1}
    assert [row["selected"] for row in cellfed.simulate("echo", set=settings).rounds] == [3] * 4


@pytest.mark.parametrize(("compression", "min_ratio"), [("float16", 1.9), ("int8", 3.4), ("topk", 8)])
def test_compression_saves_bytes_in_both_directions_and_still_learns(compression, min_ratio):
    settings = {"rounds": 12, "model.structure": "mlp", "training.learning_rate": 0.05}
    compressed = {"uplink.compression": compression, "downlink.compression": compression}
    data = make_linear_data({"a": 1, "b": 1})
    plain, compressed_result = (
        cellfed.simulate(LINEAR, data=data, set=settings | overrides) for overrides in ({}, compressed)
    )
    for direction in ("uplink_bytes", "downlink_bytes"):
        assert plain.rounds[5][direction] > min_ratio * compressed_result.rounds[5][direction]
    assert compressed_result.summary["metric"]["mean"] < 1.2 * plain.summary["metric"]["mean"]
