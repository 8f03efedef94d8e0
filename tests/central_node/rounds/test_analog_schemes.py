"""The analog schemes' optimality, their guards, and their use with fading models, cells and `privacy.epsilon`."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize

import cellfed
from cellfed_core.config.loading import build_scenario
from cellfed_core.radio.analog import create_scheme
from cellfed_core.radio.analog.superposition import Superposition
from tests.paths import ROOT

SETTINGS = {"uplink.access": "analog", "radio.environment": "umi", "federation.method": "fedavg", "rounds": 1}
SETTINGS |= {"federation.subnodes": 4, "model.megabytes": 0.01}


def build_superposition(name, fading, noise_w):
    scheme = create_scheme(build_scenario({"data": {}, "radio": {}, "uplink": {"analog_scheme": name}}, {}))
    updates = [(1 + index) * np.random.default_rng(index).standard_normal(20_000) for index in range(len(fading))]
    ones = np.ones(len(fading))
    return Superposition(scheme, updates, ones, fading[:, :, : scheme.antenna_count], ones, ones, noise_w)


def draw_fading(*shape):
    return np.random.default_rng(7).standard_normal((*shape, 2)) @ [1, 1j] / np.sqrt(2)


def get_sum_fields(settings):
    return [record["fields"] for record in cellfed.simulate("echo", set=SETTINGS | settings).trace("AnalogSum")]


@pytest.mark.parametrize("noise_w", [0.01, 0.3, 10])
def test_min_mse_equals_a_numerical_optimum(noise_w):
    superposition = build_superposition("min_mse", fading := draw_fading(4, 1, 1), noise_w)
    mean_squares, gains = superposition.mean_squares, np.abs(fading[:, 0, 0])

    def compute_error(variables):
        return mean_squares @ (variables[0] * gains * variables[1:] - 1) ** 2 + variables[0] ** 2 * noise_w / 2

    bounds = [(0, None), *((0, mean_square**-0.5) for mean_square in mean_squares)]
    optimum = minimize(compute_error, [1, *mean_squares**-0.5], bounds=bounds, tol=1e-13).fun
    assert superposition.compute_expected_error(1) == pytest.approx(optimum, rel=1e-4)


def test_the_error_falls_from_inversion_to_min_mse_to_beamforming():
    errors = []
    for name in ("truncated_inversion", "min_mse", "beamforming"):
        superposition = build_superposition(name, draw_fading(5, 500, 4), 0.05)
        errors.append(superposition.simulate_reception(np.random.default_rng(99), 2).error)
        assert errors[-1] == pytest.approx(superposition.compute_expected_error(2), rel=0.1)
    assert errors[0] > errors[1] > 3 * errors[2]


def test_beamforming_for_one_subnode_is_maximum_ratio_combining():
    superposition = build_superposition("beamforming", fading := draw_fading(1, 50, 4), 0.5)
    expected = superposition.mean_squares[0] * np.mean(1 / (1 + (np.abs(fading) ** 2).sum(axis=2) / 0.25))
    assert superposition.compute_expected_error(1) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["min_mse", "beamforming"])
def test_zero_updates_use_no_power(name):
    superposition = build_superposition(name, draw_fading(2, 8, 4), 1.0)
    superposition = replace(superposition, weights=np.zeros(2))
    assert not superposition.simulate_reception(np.random.default_rng(0)).sum.any() and not superposition.power_w.any()


def test_the_sum_uses_the_fading_model():
    @cellfed.fading_model
    def notched(links):
        return np.where(links.blocks % 4, 1.0, 0.01)

    (fields,) = get_sum_fields({"radio.fading_model": "notched"})
    assert fields["cut_off"] == 0.25 and fields["snr_db"] == pytest.approx(10 * np.log10(3), abs=0.5)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["min_mse", "beamforming"])
@pytest.mark.parametrize("settings", [{"radio.fading_model": "jakes"}, {"privacy.epsilon": 8}])
def test_each_cell_receives_a_sum(name, settings):
    sums = get_sum_fields({"uplink.analog_scheme": name, "radio.cells": 2, "federation.subnodes": 8} | settings)
    assert len(sums) == 2 and not any(fields.get("discarded") for fields in sums)
    assert all(("interference_w" in fields) != ("privacy.epsilon" in settings) for fields in sums)


@pytest.mark.parametrize(
    ("attributes", "settings", "message"),
    [
        ({"max_gain": None}, {"privacy.epsilon": 8}, "bounded gain.*analog scheme 'faulty' has no max_gain"),
        ({"encode": lambda self, values, rng: 2 * values}, {"privacy.epsilon": 8}, "has an encoder"),
        ({"max_gain": 0.5}, {"privacy.epsilon": 8}, "above max_gain"),
        ({"design": lambda self, channel: (1, 1)}, {}, "design returned the shapes"),
        ({"design": lambda self, channel: (1e9 * channel.fading[:, :, 0], channel.fading[0])}, {}, "limit_w"),
        ({"decode": lambda self, symbols, count, rng: symbols[1:]}, {}, "instead of 2500 floats"),
    ],
)
def test_a_faulty_scheme_is_rejected(monkeypatch, attributes, settings, message):
    scheme_class = type("Faulty", (cellfed.analog_scheme["min_mse"],), attributes)
    monkeypatch.setitem(cellfed.analog_scheme.entries, "faulty", scheme_class)
    with pytest.raises(cellfed.CellfedError, match=message):
        get_sum_fields({"uplink.analog_scheme": "faulty"} | settings)


@pytest.mark.thorough
def test_projection_example_learns_with_a_quarter_of_the_symbols():
    path = ROOT / "examples/own-analog-scheme/projection.toml"
    projected, dense = (
        cellfed.simulate(path, set=settings)
        for settings in ({}, {"federation.method": "fedavg", "uplink.analog_scheme": "min_mse"})
    )
    symbol_counts = [next(result.trace("AnalogSum"))["fields"]["values"] for result in (projected, dense)]
    assert symbol_counts[0] == symbol_counts[1] // 4
    assert projected.mean < 1.2 * dense.mean < projected.rounds[0]["mean"]
