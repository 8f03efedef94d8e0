"""Packet errors, selective blocks, power control and batteries, checked against closed forms and in complete runs."""

import asyncio
import json
import math
from collections import Counter

import numpy as np
import pytest

import cellfed
from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.network import RadioNetwork
from cellfed_core.storage.run_directory import RunDirectory
from tests.cluster import LINEAR, Cluster, make_linear_data, read_model_bytes

SUBNODE_IDS = [f"ue{index}" for index in range(20_000)]
# Within 10 m of the site every subnode has the same path loss.
EQUAL_PATH_LOSS = {"radius_m": 1, "line_of_sight": False, "shadowing": False, "subnode_power_dbm": -20}
LOSSY_RADIO = {"radio": {"packet_errors": True, "resource_blocks": 3, "waterfall_db": 14, "retransmissions": 1}}
ECHO = {"model.megabytes": 0.001, "federation.subnodes": 6}


def assert_fraction(is_counted, probability):
    assert is_counted.mean() == pytest.approx(
        probability, abs=4 * math.sqrt(probability * (1 - probability) / len(is_counted))
    )


def sample_failures_and_snr(**settings):
    radio = RadioNetwork(Radio(**EQUAL_PATH_LOSS, packet_errors=True, waterfall_db=3, **settings), 0)
    snr = 1e-5 * radio.compute_gains(SUBNODE_IDS[:1], 0)[0, 0] / (1e6 * 10 ** ((-174 + 5 - 30) / 10))
    return radio.compute_channels(SUBNODE_IDS, 1, 0, dict.fromkeys(SUBNODE_IDS, 0)).failed_tries, snr


def test_attempts_fail_independently_at_the_sinr_error_rate():
    failures, snr = sample_failures_and_snr(fading=False)
    rate = 1 - math.exp(-(10**0.3) / snr)
    assert 0.1 < rate < 0.8
    for attempt_count in (1, 2, 3):
        assert_fraction(failures >= attempt_count, rate**attempt_count)


def test_fading_is_not_applied_on_top_of_the_error_formula():
    failures, snr = sample_failures_and_snr(fading_branches=1, resource_blocks=4, block_interference_db=0)
    assert_fraction(failures >= 1, 1 - math.exp(-(10**0.3) / snr))


def test_granted_block_rate_matches_the_policy_estimate():
    radio, ids = RadioNetwork(Radio(resource_blocks=8, packet_errors=True, power_control=True), 1), SUBNODE_IDS[:4]
    uplinks = radio.estimate_uplinks(ids, 3, 0, [1, 4, 6, 7])
    granted = radio.compute_channels(ids, 3, 0, dict(zip(ids, [6, 1, 7, 4], strict=True)))
    assert granted.uplink_bps == pytest.approx(
        uplinks.compute_quality(uplinks.transmit_w).rate_bps[range(4), [2, 0, 3, 1]]
    )


def test_blocks_fade_independently_and_share_interference_within_a_cell():
    uplinks = RadioNetwork(Radio(**EQUAL_PATH_LOSS, resource_blocks=200, selective_blocks=True), 0).estimate_uplinks(
        SUBNODE_IDS[:999], 1, 0, range(200)
    )
    assert abs(np.corrcoef(uplinks.gain[:, :2].T)[0, 1]) < 0.12
    rise_db = 10 * np.log10(uplinks.interference_and_noise_w * 1e3) + 109
    assert (rise_db == rise_db[0]).all() and 0 < rise_db.min() < 0.5 and 9.5 < rise_db.max() < 10


def test_power_control_follows_path_loss_and_avoids_indoor_rate_saturation():
    full, controlled = (
        RadioNetwork(Radio(environment="inh", power_control=is_enabled, p0_dbm=-90), 0) for is_enabled in (False, True)
    )
    max_rate_bps = 1e6 * full.settings.max_bps_per_hz
    assert (full.compute_channels(SUBNODE_IDS, 1, 0).uplink_bps == max_rate_bps).mean() > 0.98
    channels, loss_db = (
        controlled.compute_channels(SUBNODE_IDS, 1, 0),
        -10 * np.log10(controlled.compute_gains(SUBNODE_IDS, 0)[:, 0]),
    )
    assert (channels.uplink_bps == max_rate_bps).mean() < 0.05
    assert 10 * np.log10(channels.transmit_w) + 30 == pytest.approx(
        np.minimum(-90 + 10 * math.log10(1e6 / 180e3) + 0.8 * loss_db, 23)
    )


def test_every_attempt_is_charged_and_only_received_uploads_are_aggregated():
    result = cellfed.simulate("echo", set=ECHO | LOSSY_RADIO | {"rounds": 30})
    attempts, losses = list(result.trace("LocalModelUpload")), list(result.trace("UploadLost"))
    arrived = [(record["round"], record["source"]) for record in attempts if not record.get("lost")]
    assert sorted(arrived) == [
        (record["round"], subnode_id) for record in result.trace("Aggregation") for subnode_id in record["destinations"]
    ]
    assert len(losses) == sum(record.get("lost", 0) and record.get("retransmission", 0) for record in attempts) > 5
    assert max(record.get("retransmission", 0) for record in attempts) == 1
    totals = result.summary["totals"]
    assert sum(record.get("airtime_s", 0) for record in result.trace()) == pytest.approx(totals["airtime_s"])
    expected = [
        1 - arrival_probability
        for record in result.trace("Selection")
        for arrival_probability in record["fields"]["granted"]["arrival"]
    ]
    assert len(losses) == pytest.approx(
        sum(expected), abs=4 * math.sqrt(sum(probability * (1 - probability) for probability in expected))
    )


def test_a_lost_upload_is_rolled_back_on_its_subnode():
    observations = []

    @cellfed.method
    class Counting(cellfed.Method):
        def train(self, local, received):
            observations.append((local.id, local.round, local.state.get("uploads", 0)))
            local.state["uploads"] = observations[-1][2] + 1
            return super().train(local, received)

    result = cellfed.simulate("echo", set=ECHO | LOSSY_RADIO | {"rounds": 15, "federation.method": "counting"})
    del cellfed.method.entries["counting"]
    counted = [
        (subnode_id, record["round"]) for record in result.trace("Aggregation") for subnode_id in record["destinations"]
    ]
    assert len(observations) > len(counted)
    for subnode, round, uploads in observations:
        assert uploads == sum(subnode_id == subnode and counted_round < round for subnode_id, counted_round in counted)


def test_lost_round_counts_towards_rounds_and_resumes_identically(tmp_path):
    settings = {
        "rounds": 8,
        "radio": LOSSY_RADIO["radio"] | {"resource_blocks": 1, "waterfall_db": 4},
        "selection.policy": "random",
    }
    data = make_linear_data({"a": 1, "b": 1, "c": 2})
    baseline = Cluster(tmp_path / "calm", LINEAR, settings, data).run()
    assert len(list(baseline.trace("Selection"))) == 8 == len(baseline.rounds)
    assert 0 < baseline.summary["lost_rounds"] == 8 - len(list(baseline.trace("Aggregation")))

    async def crash_central_node(cluster):
        await asyncio.sleep(baseline.summary["emulated_s"] / 2)
        await cluster.crash_node("central")
        cluster.start_central()

    resumed = Cluster(tmp_path / "resumed", LINEAR, settings, data).run(crash_central_node)
    assert read_model_bytes(resumed.path) == read_model_bytes(baseline.path)
    assert resumed.summary["lost_rounds"] == baseline.summary["lost_rounds"]


def test_total_packet_loss_fails_the_run_with_the_cause():
    with pytest.raises(cellfed.CellfedError, match="100 consecutive rounds were lost: the radio lost the uploads"):
        cellfed.simulate(
            "echo", set=ECHO | {"radio": LOSSY_RADIO["radio"] | {"waterfall_db": 100, "resource_blocks": 1}}
        )


@pytest.mark.parametrize(("timing", "subnodes"), [("synchronous", 4), ("synchronous", 5), ("buffered", 4)])
def test_round_robin_selection_continues_through_lost_rounds(tmp_path, monkeypatch, timing, subnodes):
    monkeypatch.setattr("cellfed_core.coordination.loop.MAX_LOST_ROUNDS", 10)
    radio = LOSSY_RADIO["radio"] | {"waterfall_db": 100, "resource_blocks": 2}
    settings = ECHO | {"radio": radio, "federation.timing": timing, "federation.subnodes": subnodes}
    with pytest.raises(cellfed.CellfedError, match="10 consecutive rounds"):
        cellfed.simulate("echo", set=settings, out=tmp_path / "run")
    trace = map(json.loads, RunDirectory(tmp_path / "run").trace.read_text().splitlines())
    selection_counts = Counter(
        subnode_id for record in trace if record["message"] == "Selection" for subnode_id in record["destinations"]
    )
    assert list(selection_counts.values()) == [20 // subnodes] * subnodes


@pytest.mark.parametrize("timing", ["synchronous", "buffered"])
def test_battery_error_names_packet_loss_as_the_cause(timing):
    radio = LOSSY_RADIO["radio"] | {"waterfall_db": 100, "battery_j": 0.2}
    with pytest.raises(
        cellfed.CellfedError, match=r"\d+ failed attempts at the first aggregation drained .*: the radio lost"
    ):
        cellfed.simulate("echo", set=ECHO | {"radio": radio, "federation.timing": timing})


@pytest.mark.parametrize("timing", ["synchronous", "buffered"])
def test_depleted_batteries_exclude_subnodes_and_stop_the_run(timing):
    settings = ECHO | {"rounds": 500, "federation.timing": timing, "radio": {"battery_j": 0.5}}
    result = cellfed.simulate("echo", set=settings)
    selections = [record["fields"] for record in result.trace("Selection")]
    assert result.summary["stopped_by"] == "battery" and len(result.rounds) == result.summary["rounds"] < 500
    assert f"after {len(result.rounds)} rounds, as radio.battery_j ran out" in str(result)
    assert any(0 < len(fields.get("out_of_energy", ())) < 6 for fields in selections)
    assert 0.5 * 6 / 2 < result.summary["totals"]["energy_j"] < 0.5 * 6 * 1.01
    with pytest.raises(cellfed.CellfedError, match="battery_j does not last"):
        cellfed.simulate("echo", set=settings | {"radio": {"battery_j": 1e-9}})
