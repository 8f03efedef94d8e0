"""Spatial consistency, sectors, buildings and the calibration layouts."""

import math

import numpy as np
import pytest

from cellfed_core.config.loading import apply_overrides, build_scenario
from cellfed_core.config.schema.radio import Radio
from cellfed_core.errors import CellfedError
from cellfed_core.radio.geometry import SiteLayout
from cellfed_core.radio.network import RadioNetwork
from cellfed_core.radio.propagation.antenna import compute_antenna_gain_db

IDS = [f"ue{index}" for index in range(4000)]
KEYS, CELL = np.arange(20_000, dtype=np.uint64), np.zeros((1, 1), np.int64)
POINTS = np.random.default_rng(0).uniform(-3000, 3000, (len(KEYS), 2)) @ [1, 1j]


def compute_loss_db(points, seed=0, **settings):
    propagation = RadioNetwork(Radio(**settings), seed).links.propagation
    return propagation.compute_loss_db(KEYS[: len(points)], points, CELL)[:, 0]


@pytest.mark.parametrize(
    ("environment", "line_of_sight", "deviation_db", "distance_m"),
    [("uma", True, 4, 37), ("uma", False, 6, 50), ("umi", True, 4, 10), ("umi", False, 7.82, 13), ("inh", True, 3, 10)],
)
def test_shadowing_has_the_exponential_correlation_of_tr_38901(environment, line_of_sight, deviation_db, distance_m):
    def compute_shadowing_db(points):
        settings = {"environment": environment, "line_of_sight": line_of_sight}
        return compute_loss_db(points, **settings) - compute_loss_db(points, **settings, shadowing=False)

    shadowing_db = compute_shadowing_db(POINTS)
    assert (shadowing_db.mean(), shadowing_db.std()) == pytest.approx((0, deviation_db), abs=0.2)
    for lag in (0.1, 0.5j, -2):
        correlation = np.corrcoef(shadowing_db, compute_shadowing_db(POINTS + lag * distance_m))[0, 1]
        assert correlation == pytest.approx(math.exp(-abs(lag)), abs=0.03)


def test_subnodes_at_one_point_share_their_loss_and_seeds_are_independent():
    assert np.ptp(compute_loss_db(np.full(50, 120 + 30j))) == 0
    first, second = (compute_loss_db(POINTS, seed, line_of_sight=False) for seed in (0, 1))
    path_loss_db = compute_loss_db(POINTS, line_of_sight=False, shadowing=False)
    assert abs(np.corrcoef(first - path_loss_db, second - path_loss_db)[0, 1]) < 0.05


def test_line_of_sight_probability_matches_tr_38901():
    points = 100 * np.exp(2j * np.pi * np.arange(50) / 50)
    nlos_db = compute_loss_db(points, shadowing=False, line_of_sight=False)
    is_los = [compute_loss_db(points, seed, shadowing=False) < nlos_db for seed in range(300)]
    assert np.mean(is_los) == pytest.approx(0.18 + 0.82 * math.exp(-100 / 63), abs=0.04)


def test_line_of_sight_does_not_change_for_all_subnodes_at_once():
    network = RadioNetwork(Radio(mobility_m_per_s=1, radius_m=200), 0)
    levels_dbm = np.array([network.compute_received_dbm(IDS, time_s)[:, 0] for time_s in range(45, 56)])
    jump_fractions = (abs(np.diff(levels_dbm, axis=0)) > 10).mean(axis=1)
    assert jump_fractions.min() > 0 and jump_fractions.max() < 0.08


def test_antenna_gain_matches_hand_calculation():
    gains_db = compute_antenna_gain_db(np.array([0, 32.5, 180, 360]), np.full(4, 12.0), 10, 12)
    peak_db = 8 + 10 - 12 * (12 / 65) ** 2
    assert gains_db == pytest.approx([peak_db, peak_db - 3, 8 + 10 - 30, peak_db])


def test_subnodes_are_served_by_the_sector_that_faces_them():
    network = RadioNetwork(Radio(sectors=3), 0)
    bearing_deg = np.angle(network.compute_positions(IDS, 0), deg=True)
    assert network.get_serving_cells(IDS).tolist() == ((bearing_deg + 30) % 360 // 120).tolist()


def test_wrap_around_gives_every_site_the_same_neighbourhood():
    layout = SiteLayout(Radio(cells=19, wrap_around=True, radius_m=100 / math.sqrt(3)))
    distances = np.sort(abs(layout.compute_offsets(layout.sites, np.arange(19)[None, :])), axis=1) / 100
    assert distances == pytest.approx(np.tile([0] + [1] * 6 + [math.sqrt(3)] * 6 + [2] * 6, (19, 1)))


@pytest.mark.parametrize(
    ("preset", "sionna_loss_db", "sionna_geometry_db"),
    [
        ("uma_calibration", (85.8, 119.4, 150.7), (-10.0, 5.5, 24.4)),
        ("umi_calibration", (73.6, 111.8, 143.3), (-8.0, 5.1, 23.5)),
    ],
)
def test_calibration_layouts_match_sionna(preset, sionna_loss_db, sionna_geometry_db):
    """The expected percentiles are from bench/nr_reference.py."""
    networks = [RadioNetwork(Radio(preset=preset), seed) for seed in range(40)]
    levels_dbm = np.concatenate([network.compute_received_dbm(IDS[:114], 0) for network in networks])
    snr = 10 ** ((levels_dbm - 30) / 10) / networks[0].downlink_noise_w
    geometry_db = 10 * np.log10(snr.max(axis=1) / (snr.sum(axis=1) - snr.max(axis=1) + 1))
    loss_db = networks[0].settings.central_power_dbm - levels_dbm.max(axis=1)
    assert np.percentile(loss_db, (5, 50, 95)) == pytest.approx(sionna_loss_db, abs=2)
    assert np.percentile(geometry_db, (5, 50, 95)) == pytest.approx(sionna_geometry_db, abs=2)


def test_preset_override_replaces_defaults_but_not_other_overrides():
    scenario = build_scenario({"data": {"path": "scans.csv"}, "radio": {}})
    radio = apply_overrides(scenario, {"radio.carrier_hz": 3.5e9, "radio.preset": "umi_calibration"}).radio
    assert (radio.environment, radio.cells, radio.indoor_fraction, radio.carrier_hz) == ("umi", 57, 0.8, 3.5e9)


@pytest.mark.parametrize(
    ("radio", "expected_message"),
    [
        ({"sectors": 3, "cells": 4}, "cells is 4, but each site has 3 sectors"),
        ({"preset": "uma_calibration", "cells": 2}, "3 sectors.*; preset 'uma_calibration' sets cells, sectors"),
        ({"wrap_around": True, "cells": 3}, "7 or 19 sites"),
        ({"environment": "inh", "indoor_fraction": 0.5}, "needs outdoor sites"),
        ({"gain_map": "map.npz", "sectors": 3}, "gain_map replaces .* sectors"),
        ({"gain_map": "map.npz", "rate_table": "rates.csv"}, "rate_table replaces .* gain_map"),
    ],
)
def test_inconsistent_layout_is_rejected(radio, expected_message):
    with pytest.raises(CellfedError, match=expected_message):
        build_scenario({"data": {"path": "scans.csv"}, "radio": radio})
