import math
import tracemalloc

import numpy as np
import pytest

from cellfed_core.config.loading import build_scenario
from cellfed_core.config.schema.radio import Radio
from cellfed_core.errors import CellfedError
from cellfed_core.radio.geometry import NO_SITE, compute_adjacent_sites, compute_site_positions
from cellfed_core.radio.network import RadioNetwork
from cellfed_core.radio.path_loss import ENVIRONMENTS

IDS = [f"ue{index}" for index in range(10_000)]
DETERMINISTIC_SETTINGS = {
    "line_of_sight": False,
    "shadowing": False,
    "fading": False,
    "min_bps_per_hz": 1e-6,
    "max_bps_per_hz": 99,
}


def build_network(seed=0, **settings):
    return RadioNetwork(Radio(**settings), seed)


def compute_positions(radio, ids, elapsed_s=0):
    return radio.compute_positions(ids, elapsed_s)


def compute_received_mw(power_dbm, ground_m):
    """Return the received power for urban macro without line of sight, at 3.5 GHz."""
    loss_db = 13.54 + 39.08 * math.log10(math.hypot(max(ground_m, 10), 23.5)) + 20 * math.log10(3.5)
    return 10 ** ((power_dbm - loss_db) / 10)


def compute_shannon_bps(signal_mw, interference_mw, bandwidth_hz, figure_db):
    return bandwidth_hz * math.log2(1 + signal_mw / (interference_mw + bandwidth_hz * 10 ** ((figure_db - 174) / 10)))


@pytest.mark.parametrize(
    ("name", "distance_3d_m", "line_of_sight", "expected_db"),
    [
        ("uma", 100, True, 28 + 22 * 2 + 20),
        ("uma", 100, False, 13.54 + 39.08 * 2 + 20),
        ("uma", 10_000, True, 28 + 40 * 4 + 20 - 9 * math.log10((4 * 24 * 0.5 / 0.0299792458) ** 2 + 23.5**2)),
        ("umi", 100, True, 32.4 + 21 * 2 + 20),
        ("umi", 100, False, 22.4 + 35.3 * 2 + 21.3),
        ("umi", 1000, True, 32.4 + 40 * 3 + 20 - 9.5 * math.log10((4 * 9 * 0.5 / 0.0299792458) ** 2 + 8.5**2)),
        ("inh", 10, True, 32.4 + 17.3 + 20),
        ("inh", 10, False, 17.3 + 38.3 + 24.9),
        ("inh", 2, False, 32.4 + 17.3 * math.log10(2) + 20),  # Never below the loss with a line of sight.
    ],
)
def test_path_loss_at_10_ghz_matches_hand_calculation(name, distance_3d_m, line_of_sight, expected_db):
    environment = ENVIRONMENTS[name]
    ground_m = np.sqrt([distance_3d_m**2 - (environment.site_height_m - environment.subnode_height_m) ** 2])
    assert environment.compute_path_loss_db(ground_m, np.array([line_of_sight]), 10e9) == pytest.approx([expected_db])


def test_rates_in_one_cell_match_hand_calculation():
    radio = build_network(**DETERMINISTIC_SETTINGS, bandwidth_hz=180e3, downlink_bandwidth_hz=5e6, subnode_power_dbm=20)
    channels, distances_m = radio.compute_channels(IDS[:20], 1, 0), abs(compute_positions(radio, IDS[:20]))
    assert channels.uplink_bps == pytest.approx(
        [compute_shannon_bps(compute_received_mw(20, d), 0, 180e3, 5) for d in distances_m]
    )
    assert channels.downlink_bps == pytest.approx(
        [compute_shannon_bps(compute_received_mw(33, d), 0, 5e6, 9) for d in distances_m]
    )
    assert channels.transmit_w == pytest.approx(0.1)


@pytest.mark.parametrize("cells", [2, 3, 19])
def test_adjacent_cells_interfere_on_the_uplink_only_within_a_block(cells):
    radio, ids = build_network(**DETERMINISTIC_SETTINGS, cells=cells), IDS[:40]
    home_cells, sites = [radio.get_serving_cell(subnode) for subnode in ids], compute_site_positions(cells, 500)
    blocks = {subnode: home_cells[:index].count(home_cells[index]) for index, subnode in enumerate(ids)}
    points, channels = compute_positions(radio, ids), radio.compute_channels(ids, 1, 0, blocks)
    for index, subnode in enumerate(ids):
        site = sites[home_cells[index]]
        adjacent = [cell for cell in range(cells) if 1 < abs(sites[cell] - site) < 900]
        interferers = [
            other_index
            for other_index in range(40)
            if home_cells[other_index] in adjacent and blocks[ids[other_index]] == blocks[subnode]
        ]
        up_mw = sum(compute_received_mw(23, abs(points[other_index] - site)) for other_index in interferers)
        down_mw = sum(compute_received_mw(33, abs(points[index] - sites[cell])) for cell in adjacent)
        distance_m = abs(points[index] - site)
        assert channels.uplink_bps[index] == pytest.approx(
            compute_shannon_bps(compute_received_mw(23, distance_m), up_mw, 1e6, 5)
        )
        assert channels.downlink_bps[index] == pytest.approx(
            compute_shannon_bps(compute_received_mw(33, distance_m), down_mw, 1e6, 9)
        )


def test_interference_without_a_grant_is_estimated_from_adjacent_cell_centres():
    radio = build_network(**DETERMINISTIC_SETTINGS, cells=3)
    distance_m = abs(compute_positions(radio, ["a"])[0] - compute_site_positions(3, 500)[radio.get_serving_cell("a")])
    expected = compute_shannon_bps(
        compute_received_mw(23, distance_m), 2 * compute_received_mw(23, 500 * math.sqrt(3)), 1e6, 5
    )
    assert radio.compute_channels(["a"], 1, 0).uplink_bps == pytest.approx([expected])
    assert radio.compute_channels(["a"], 1, 0, {"b": 0}).uplink_bps == pytest.approx([expected])


def test_sites_form_a_hexagonal_grid():
    assert list((compute_adjacent_sites(19)[:, 1:] != NO_SITE).sum(axis=1)) == [6] * 7 + [3, 4] * 6


@pytest.mark.parametrize("blocks", [None, {subnode: index % 5 for index, subnode in enumerate(IDS[:30])}])
def test_channel_is_independent_of_other_subnodes_and_call_order(blocks):
    batched = np.array(tuple(build_network(cells=7, mobility_m_per_s=3).compute_channels(IDS[:50], 9, 123.4, blocks)))
    resumed = build_network(cells=7, mobility_m_per_s=3)
    resumed.compute_channels(IDS[100:200], 40, 999)
    for index in reversed(range(50)):
        single = resumed.compute_channels([IDS[index]], 9, 123.4, blocks and dict(reversed(blocks.items())))
        assert np.array_equal(np.ravel(tuple(single)), batched[:, index])
        assert resumed.get_compute_speed(IDS[index]) == single.speed[0]


def test_the_seed_moves_subnodes_and_the_round_changes_only_fading():
    assert not np.isin(
        compute_positions(build_network(0), IDS[:50]), compute_positions(build_network(1), IDS[:50])
    ).any()
    for fading in (True, False):
        first, second = (
            build_network(fading=fading).compute_channels(IDS[:50], round_number, round_number * 10)
            for round_number in (1, 2)
        )
        assert np.array_equal(first.uplink_bps, second.uplink_bps) != fading
        assert np.array_equal(first.speed, second.speed)


def test_subnodes_move_at_the_set_speed_and_stay_evenly_spread_over_their_cell():
    radio = build_network(mobility_m_per_s=10, radius_m=100)
    for elapsed_s in (0, 7, 12_345):
        points = compute_positions(radio, IDS, elapsed_s)
        steps_m = abs(compute_positions(radio, IDS, elapsed_s + 0.1) - points)
        assert abs(points).max() <= 100 and steps_m.max() < 1 + 1e-6
        assert np.median(steps_m) == pytest.approx(1)
        assert np.mean(abs(points) < 50) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("branches", [1, 4])
def test_fading_has_unit_power_and_is_independent_across_rounds_and_directions(branches):
    radio = build_network(fading_branches=branches)
    fades = [
        radio.fading.compute_power_gains(radio.get_keys(IDS), *draw_arguments, 0.0)
        for draw_arguments in (("uplink", 1), ("uplink", 2), ("downlink", 1))
    ]
    assert np.mean(fades) == pytest.approx(1, rel=0.02)
    assert np.var(fades) == pytest.approx(1 / branches, rel=0.06)
    assert np.corrcoef(fades) == pytest.approx(np.eye(3), abs=0.04)


def test_default_links_and_speeds_spread_widely_between_their_limits():
    channels = build_network().compute_channels(IDS, 1, 0)
    assert channels.uplink_bps.min() < 0.2344e6 and channels.uplink_bps.max() == pytest.approx(7.4063e6)
    assert np.quantile(channels.uplink_bps, 0.9) > 5 * np.quantile(channels.uplink_bps, 0.1)
    assert np.median(channels.speed) == pytest.approx(1000, rel=0.05)
    assert channels.speed.max() / channels.speed.min() == pytest.approx(20, rel=0.01)


def test_empty_id_list_gives_empty_channels():
    assert build_network(cells=3).compute_channels([], 1, 0, {}).uplink_bps.shape == (0,)


def test_memory_does_not_grow_over_rounds():
    radio, blocks, allocated_bytes = build_network(cells=3, mobility_m_per_s=5), dict.fromkeys(IDS[:8], 0), []
    tracemalloc.start()
    for round_number in range(1, 201):
        radio.compute_channels(IDS[:200], round_number, round_number * 3.0, blocks)
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert allocated_bytes[-1] - allocated_bytes[99] < 50_000  # One round's channels take 10 kB.


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("radio.resource_blocks", 0),
        ("radio.bandwidth_hz", -1e6),
        ("radio.downlink_bandwidth_hz", 0),
        ("radio.carrier_hz", 3.5),
        ("radio.radius_m", math.nan),
        ("radio.environment", "rural"),
        ("radio.min_bps_per_hz", 9),
        ("radio.speed_spread", 0.5),
        ("selection.weights.ue1", 0),
        ("selection.deadline_s", -1),
        ("selection.solver", "greedy"),
    ],
)
def test_invalid_setting_is_rejected_by_name(key, value):
    with pytest.raises(CellfedError, match=key.replace(".", ".+")):
        build_scenario({"data": {"path": "scans.csv"}}, {key: value})
