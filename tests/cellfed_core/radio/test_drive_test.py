"""Parsing and replay of drive-test logs in common logger formats."""

import math
import zipfile

import numpy as np
import pytest

import cellfed
from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.network import RadioNetwork
from tests.requirements import get_measured_data_path

LOG = """Timestamp,NetworkMode,RSRP,SNR,NRxRSRP,UL_bitrate
2021.03.01_23.59.58,LTE,-90,10.0,-70,0
2021.03.01_23.59.59,HSPA+,-55,-,-,0
2021.03.02_00.00.00,5G,-200,3.0,2147483647,0
2021.03.02_00.00.02,5G,-110,-,-,7
2021.03.02_00.00.06,5G,-100,0.0,-,7
"""


def build_network(path, **settings):
    return RadioNetwork(Radio(drive_test=str(path), fading=False, **settings), 0)


def test_log_replay_skips_invalid_rows_and_repeats(tmp_path):
    (tmp_path / "car.csv").write_text(LOG)
    radio = build_network(tmp_path)
    for elapsed_s, rsrp_dbm, sinr_db in ((0, -90, 10), (3.9, -90, 10), (4, -110, 10), (8, -100, 0), (12, -90, 10)):
        channels = radio.compute_channels(["car"], 1, elapsed_s)
        uplink_snr = 10 ** ((23 + rsrp_dbm - 18 + 109) / 10)
        assert channels.uplink_bps == pytest.approx([1e6 * min(math.log2(1 + uplink_snr), 7.4063)])
        assert channels.downlink_bps == pytest.approx([1e6 * math.log2(1 + 10 ** (sinr_db / 10))])


@pytest.mark.parametrize(
    "text",
    [
        "time_s,rsrp\n0,-90.5\n2,-100\n",
        "Time (ms);SS-RSRP [dBm]\n500;-90,5\n2500;-100\n",
        "timestamp,Serving Cell RSRP (dBm),Neighbour RSRP\n1700000000000,-90.5,-1\n1700000002000,-100,-1\n",
        "Date,Time,RSRP\n2024-05-13,10:00:02,-100\n2024-05-13,10:00:00,-90.5\n",
    ],
)
def test_alternative_log_formats_give_the_same_levels(tmp_path, text):
    (tmp_path / "car.csv").write_text(text)
    radio = build_network(tmp_path)
    assert [radio.drive_test.get_levels(["car"], time_s)[0][0] for time_s in (0, 1.9, 2, 4)] == [
        -90.5,
        -90.5,
        -100,
        -90.5,
    ]


@pytest.mark.parametrize("times", [(45365.4016435185, 45365.4016666667), (45365.5, 45367.5)])
def test_spreadsheet_days_are_distinguished_from_seconds(tmp_path, times):
    (tmp_path / "car.csv").write_text("Timestamp,RSRP\n{},-90\n{},-100\n".format(*times))
    radio = build_network(tmp_path)
    assert [radio.drive_test.get_levels(["car"], time_s)[0][0] for time_s in (0, 1.9, 2.1, 3.9)] == [
        -90,
        -90,
        -100,
        -100,
    ]


def test_subnodes_without_a_matching_log_start_at_random_offsets(tmp_path):
    (tmp_path / "log.csv").write_text("time_s,RSRP\n" + "".join(f"{n},{-60 - n / 10}\n" for n in range(600)))
    ids = [f"ue{index}" for index in range(50)]
    gains = build_network(tmp_path / "log.csv").compute_gains(ids, 0)
    assert len(np.unique(gains)) > 40 and build_network(tmp_path / "log.csv").compute_gains(ids[7:8], 0) == gains[7]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("time_s,level\n0,-90\n1,-91\n", "needs a column RSRP"),
        ("RSRP,CQI\n-90,1\n-91,2\n", "needs a column such as Timestamp"),
        ("time_s,RSRP\n0,-90\n1,weak\n", "line 3, column 'RSRP': 'weak' is not a number"),
        ("time_s,RSRP\n0,50\n1,51\n", "no row with an LTE or NR RSRP in dBm, from -156 to -31"),
        ("time_s,RSRP\n", "has no row"),
        ("Time,RSRP\n0.4016435,-90\n0.4016551,-91\n", "'Time' moves by only 1.2e-05 a row"),
        ("time_s,LTE RSRP,NR RSRP\n0,-90,-80\n1,-91,-81\n", "both 'LTE RSRP' and 'NR RSRP'"),
    ],
)
def test_invalid_log_is_rejected_before_the_run(tmp_path, text, expected_message):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(cellfed.CellfedError, match=f"radio.drive_test: .*{expected_message}"):
        cellfed.simulate("echo", set={"radio.drive_test": str(tmp_path / "log.csv")})


def test_published_dataset_drives_a_run_without_preprocessing(tmp_path):
    with zipfile.ZipFile(get_measured_data_path("ucc-5g/5G-production-dataset.zip")) as archive:
        archive.extractall(tmp_path)
    radio = {"drive_test": str(tmp_path), "fading": False, "packet_errors": True, "samples_per_s": 1}
    settings = {"rounds": 5, "model.megabytes": 0.001, "federation.subnodes": 4, "radio": radio}
    gains_db = np.array(
        [line["fields"]["gain_db"] for line in cellfed.simulate("echo", set=settings).trace("Selection")]
    )
    assert gains_db.min() > -145 and gains_db.max() < -65 and np.ptp(gains_db, axis=0).max() > 3
