"""The emulated radio costs match the computation and traffic that actually occurred."""

import pytest
from pytest import approx

import cellfed
from tests.cellfed.methods.closed_form import make_rows, simulate_method

DATA = {"a": make_rows(4, 10), "b": make_rows(8, 10)}
RADIO = {"samples_per_s": 10, "speed_spread": 1, "fading": False}


def get_training_times_s(result):
    return [record["fields"]["training_s"] for record in result.trace("LocalTraining") if record["source"] == "a"]


@pytest.mark.parametrize("radio", [RADIO, None], ids=["radio", "none"])
@pytest.mark.parametrize(
    ("method", "expected"), [("fedavg", [1]), ("ditto", [2]), ("ifca", [1 + 1 / 3]), ("finetune", [1, 10])]
)
def test_every_training_step_is_charged(method, expected, radio):
    result = simulate_method(method, DATA, radio=radio)
    assert get_training_times_s(result) == approx(
        [duration_s * (1 if radio else 0.01) for duration_s in expected], rel=1e-3
    )


def test_selection_estimates_time_from_the_previous_round():
    first, second = (
        record["fields"]["time_s"]
        for record in simulate_method("ditto", DATA, rounds=2, radio=RADIO).trace("Selection")
    )
    assert (first, second) == (approx([1, 1], abs=0.01), approx([2, 2], abs=0.01))


def test_unicasts_queue_for_the_downlink_and_a_multicast_does_not():
    def measure_downlink_times_s(multicast):
        radio = {"min_bps_per_hz": 1, "max_bps_per_hz": 1}  # 1 Mbit/s for every subnode
        settings = {"rounds": 2, "federation.subnodes": 4, "model.megabytes": 1, "downlink.multicast": multicast}
        training_records = cellfed.simulate("echo", set=settings | {"radio": radio}).trace("LocalTraining", round=2)
        return sorted(record["fields"]["downlink_s"] for record in training_records)

    assert measure_downlink_times_s(multicast=True) == approx([8, 8, 8, 8], rel=0.01)
    assert measure_downlink_times_s(multicast=False) == approx([8, 16, 24, 32], rel=0.01)


def test_local_method_uses_no_resource_block_and_sends_no_model():
    settings = {"rounds": 3, "federation.method": "local", "radio.resource_blocks": 2}
    result = cellfed.simulate("positioning", set=settings)
    assert {row["rounds_selected"] for row in result.subnodes} == {3}
    model_bytes = result.directory.get_model_path("ue-001").stat().st_size
    assert result.rounds[-1]["uplink_bytes"] + result.rounds[-1]["downlink_bytes"] < model_bytes / 4
