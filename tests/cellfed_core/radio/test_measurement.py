import numpy as np
import pytest

from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.measurement import collect_a3_reports, evaluate_a3_condition, find_best_cells
from cellfed_core.radio.network import RadioNetwork

IDS = [f"ue{index}" for index in range(200)]


def find_target_cells(get_levels, now_s, excluded_cells=(), **settings):
    """Evaluate event A3 for one subnode in cell 0. By default a neighbour must be over 3 dB stronger for 0.16 s."""

    def measure_levels(rows, time_s):
        return np.array([get_levels(time_s)], float)[rows]

    return evaluate_a3_condition(Radio(**settings), measure_levels, np.array([0]), now_s, excluded_cells)[1].tolist()


def test_neighbour_must_exceed_offset_and_hysteresis():
    assert find_target_cells(lambda _: [-80, -77], 1) == []
    assert find_target_cells(lambda _: [-80, -76.9], 1) == [1]
    assert find_target_cells(lambda _: [-80, -76.9], 1, hysteresis_db=2) == []
    assert find_target_cells(lambda _: [-80, -81], 1, a3_offset_db=-3) == [1]


def test_a3_condition_must_hold_throughout_the_time_to_trigger():
    def get_rising_levels(time_s):  # 3 dB better at 3 s
        return [-80, -80 + time_s]

    assert (
        find_target_cells(get_rising_levels, 3.15),
        find_target_cells(get_rising_levels, 3.17),
        find_target_cells(get_rising_levels, 3.01, time_to_trigger_s=0),
    ) == ([], [1], [1])
    assert find_target_cells(lambda time_s: [-80, -90 if 0.9 < time_s < 0.95 else -70], 1) == []
    assert find_target_cells(lambda _: [-80, -70], 0.1) == []


def test_target_is_the_strongest_active_neighbour_that_satisfies_a3():
    def get_levels(time_s):
        return [-80, -75, -70, -60 if time_s > 0.9 else -90]

    assert (
        find_target_cells(get_levels, 1),
        find_target_cells(get_levels, 2),
        find_target_cells(get_levels, 2, excluded_cells=[2, 3]),
    ) == ([2], [3], [1])
    assert find_target_cells(lambda time_s: [-80, *([-70, -90] if time_s > 0.9 else [-90, -70])], 1) == []


def test_a3_report_position_matches_the_path_loss_calculation(tmp_path):
    (path := tmp_path / "drive.csv").write_text("subnode,time_s,x_m,y_m\ncar,0,0,0\ncar,80,800,0\n")
    radio = RadioNetwork(Radio(cells=2, position_table=str(path), line_of_sight=False, shadowing=False), 0)
    # 39.08 log10(d0 / d1) is 3 dB at x = 471.3 m, with the sites 866 m apart and 23.5 m above the car.
    assert collect_a3_reports(radio, {"car": 0}, 47.12 + 0.16) == []
    (report,) = collect_a3_reports(radio, {"car": 0}, 47.14 + 0.16)
    assert report[:3] == ("car", 0, 1) and report.target_dbm - report.serving_dbm == pytest.approx(3.13, abs=0.01)
    assert [find_best_cells(radio, ["car"], time_s) for time_s in (43, 44)] == [[0], [1]]
    assert find_best_cells(radio, ["car"], 44, excluded_cells=[1]) == [0]


def test_links_follow_the_serving_cell_and_the_best_cell_triggers_no_report():
    radio, serving = RadioNetwork(Radio(cells=7, mobility="waypoints", mobility_m_per_s=30), 0), {}
    best_cell_network = radio.bind_serving_cells(serving)
    serving.update(zip(IDS, find_best_cells(radio, IDS, 50), strict=True))
    assert 33 + 10 * np.log10(best_cell_network.compute_gains(IDS, 50)[:, 0]) == pytest.approx(
        radio.compute_received_dbm(IDS, 50).max(axis=1)
    )
    best_cell_bps, home_cell_bps = (
        np.median(network.compute_channels(IDS, 1, 50).downlink_bps) for network in (best_cell_network, radio)
    )
    assert best_cell_bps > 3 * home_cell_bps
    assert collect_a3_reports(radio, serving, 50) == collect_a3_reports(radio, {}, 50) == []


def test_cell_view_serves_all_queried_subnodes_and_estimates_interference():
    radio, ids = RadioNetwork(Radio(cells=3), 0), IDS[:9]
    cell_channels = radio.restrict_to_cell(2).compute_channels(ids, 1, 0, dict(zip(ids, range(9), strict=True)))
    assert np.array_equal(cell_channels, radio.bind_serving_cells(dict.fromkeys(ids, 2)).compute_channels(ids, 1, 0))
    assert (
        radio.restrict_to_cell(2).compute_channels([], 1, 0).uplink_bps.shape == (0,)
        and find_best_cells(radio, [], 0) == []
    )


def test_rate_table_subnode_keeps_its_cell_while_the_cell_is_active(tmp_path):
    (path := tmp_path / "rates.csv").write_text("subnode,uplink_mbps,downlink_mbps,cell\na,1,1,2\n")
    radio = RadioNetwork(Radio(cells=3, rate_table=str(path)), 0)
    assert (find_best_cells(radio, ["a"], 9), find_best_cells(radio, ["a"], 9, excluded_cells=[2])) == ([2], [0])
    assert collect_a3_reports(radio, {"a": 1}, 9) == []
