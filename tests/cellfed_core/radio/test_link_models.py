"""Capacity, outage and the NR link model."""

import numpy as np
import pytest

import cellfed
from cellfed_core.config.loading import build_scenario
from cellfed_core.config.schema.radio import Radio
from cellfed_core.errors import CellfedError
from cellfed_core.radio.link_models import LINK_MODELS
from cellfed_core.radio.link_models.transport_blocks import MCS_TABLES, compute_transport_block
from cellfed_core.radio.network import RadioNetwork
from tests.cellfed_core.radio.test_explaining import run_explain

ECHO = {"model.megabytes": 0.01, "federation.subnodes": 6, "rounds": 2}
NR = {"link_model": "nr"}


def compute_quality(sinr_db, estimate_error_db=0, direction="uplink", **settings):
    radio, sinr = Radio(**NR | settings), 10 ** (np.atleast_1d(sinr_db) / 10)
    model = LINK_MODELS[radio.link_model](radio, direction)
    return model.compute_quality(sinr, sinr, sinr * 10 ** (estimate_error_db / 10))


@pytest.mark.parametrize("estimate_error_db", [-10, 0, 3, 30])
@pytest.mark.parametrize(
    "settings",
    [{"link_model": "shannon"}, {}, {"mcs_table": 3}, {"bler_target": 0.5, "retransmissions": 0}, {"mcs_table": 1}],
)
def test_no_rate_exceeds_capacity(settings, estimate_error_db):
    for bandwidth_hz in (180e3, 18e6):
        quality = compute_quality(np.arange(-60, 50, 0.1), estimate_error_db, bandwidth_hz=bandwidth_hz, **settings)
        assert (quality.rate_bps > 0).all()
        assert (quality.rate_bps <= (1 + 1e-9) * bandwidth_hz * np.log2(1 + quality.sinr)).all()


@pytest.mark.parametrize("link_model", LINK_MODELS)
def test_subnode_in_outage_is_not_scheduled(tmp_path, link_model):
    positions = "".join(f"ue-00{index},{2400 if index == 3 else 50},0\n" for index in range(1, 7))
    (path := tmp_path / "positions.csv").write_text("subnode,x_m,y_m\n" + positions)
    radio = {"position_table": str(path), "line_of_sight": False, "shadowing": False, "fading": False}
    result = cellfed.simulate("echo", set=ECHO | {"radio": radio | {"link_model": link_model}})
    for record in result.trace("Selection"):
        assert record["fields"]["in_outage"] == ["ue-003"] and len(record["destinations"]) == 5
    assert "Its link was in outage" in run_explain(result, "ue-003", 1)


@pytest.mark.parametrize(
    ("table", "mcs", "prb_count", "expected_bits"),
    [(1, 0, 1, 32), (3, 0, 1, 24), (1, 9, 10, 2088), (2, 27, 273, 319_784), (1, 3, 106, 8064)],
)
def test_transport_block_sizes_match_sionna(table, mcs, prb_count, expected_bits):
    assert compute_transport_block(MCS_TABLES[table][mcs], prb_count, 156).bits == expected_bits


def test_throughput_matches_sionna():
    """The expected rates are those of bench/nr_reference.py on 5 PRBs."""
    expected_mbps = [0.480, 1.301, 2.148, 3.353, 4.306, 5.500, 5.500]
    assert compute_quality(np.arange(0, 31, 5)).rate_bps / 1e6 == pytest.approx(expected_mbps, rel=0.1)


@pytest.mark.parametrize("bler_target", [0.01, 0.1])
def test_link_adaptation_meets_the_bler_target(bler_target):
    quality = compute_quality(np.arange(-15, 30, 0.01), bler_target=bler_target, retransmissions=0, packet_errors=True)
    assert quality.error_rate.max() == pytest.approx(bler_target, rel=0.05)
    assert (np.diff(quality.mcs) >= 0).all() and quality.mcs[-1] == 27


def test_harq_combining_recovers_from_a_stale_estimate():
    exact, stale = compute_quality(12.5), compute_quality(10, estimate_error_db=2.5)
    assert stale.mcs == exact.mcs and stale.harq_retransmissions == pytest.approx(1, abs=0.01)
    assert stale.rate_bps == pytest.approx(exact.rate_bps * (1 + exact.harq_retransmissions) / 2, rel=0.01)


def test_doppler_causes_retransmissions():
    def compute_mean_retransmissions(speed_m_per_s):
        network = RadioNetwork(Radio(**NR, fading_model="jakes", mobility_m_per_s=speed_m_per_s), 0)
        return network.compute_channels([f"ue{index}" for index in range(300)], 2, 5).uplink_harq_retransmissions.mean()

    assert compute_mean_retransmissions(0) < 0.05 and compute_mean_retransmissions(30) > 0.2


@pytest.mark.parametrize(("direction", "fraction"), [("uplink", 1 / 5), ("downlink", (3 + 9 / 13) / 5)])
def test_tdd_pattern_divides_the_slots(direction, fraction):
    paired, unpaired = (compute_quality(20, 0, direction, tdd_pattern=pattern) for pattern in (None, "DDDSU"))
    assert unpaired.rate_bps == pytest.approx(fraction * paired.rate_bps)


def test_trace_and_explain_have_the_mcs_and_retransmissions():
    result = cellfed.simulate("echo", set=ECHO | {"radio": NR | {"tdd_pattern": "DDDSU", "sectors": 3}})
    upload = next(result.trace("LocalModelUpload"))
    assert upload["energy_j"] == pytest.approx(upload["airtime_s"] * 10**-0.7 / 5, rel=1e-4)
    selection, text = next(result.trace("Selection"))["fields"], run_explain(result, upload["source"], 1)
    assert len(selection["mcs"]) == len(selection["retransmissions"]) == len(selection["subnodes"])
    assert f"{upload['transport_blocks']} transport blocks at MCS {upload['mcs']}, and " in text
    assert "retransmissions per transport block" in text


def test_buffered_nr_run_resumes_to_the_same_time(tmp_path):
    settings = ECHO | {"rounds": 6, "federation.timing": "buffered", "radio": NR}
    cellfed.simulate("echo", set=settings | {"rounds": 3}, out=tmp_path / "run")
    resumed = cellfed.simulate("echo", set=settings, out=tmp_path / "run", resume=True)
    expected = cellfed.simulate("echo", set=settings)
    resumed_uploads, expected_uploads = (
        [(record["source"], record["mcs"], record["airtime_s"]) for record in result.trace("LocalModelUpload")]
        for result in (resumed, expected)
    )
    assert resumed_uploads == expected_uploads


@pytest.mark.parametrize(
    ("radio", "expected_message"),
    [
        ({"tdd_pattern": "DDDD"}, "with a U and a D or S"),
        ({"tdd_pattern": "DXU"}, "the letters D, S and U"),
        ({"numerology": 3}, "bandwidth_hz holds 0 PRBs"),
        ({"downlink_bandwidth_hz": 1e8}, "downlink_bandwidth_hz holds 555 PRBs"),
        ({"rate_table": "rates.csv"}, "rate_table"),
    ],
)
def test_invalid_nr_setting_is_rejected(radio, expected_message):
    with pytest.raises(CellfedError, match=expected_message):
        build_scenario({"data": {"path": "scans.csv"}, "radio": NR | radio})
