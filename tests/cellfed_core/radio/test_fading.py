"""The built-in fading models match their distributions, and a custom one reaches every user of the channel."""

import numpy as np
import pytest
from scipy.special import j0

import cellfed
from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.network import RadioNetwork

IDS = [f"ue-{index}" for index in range(4000)]
FIRST_BLOCK = np.zeros((1, 1), np.int64)


def sample_gains(elapsed_s=0.0, round_number=1, **settings):
    network = RadioNetwork(Radio(fading_branches=1, **settings), 0)
    return network.fading.compute_complex_gains(network.get_keys(IDS), "uplink", round_number, elapsed_s, FIRST_BLOCK)


@pytest.mark.parametrize("lag_s", [0.0, 0.001, 0.00328, 0.005, 0.01])
def test_jakes_has_the_bessel_correlation(lag_s):
    settings = {"fading_model": "jakes", "mobility_m_per_s": 10}
    correlation = np.mean(sample_gains(3.0, 1, **settings) * sample_gains(3 + lag_s, 2, **settings).conj())
    assert correlation == pytest.approx(j0(2 * np.pi * 10 * 3.5e9 / 299_792_458 * lag_s), abs=0.04)


@pytest.mark.parametrize("k_factor", [0.1, 1, 10])
def test_rician_power_has_the_variance_of_its_k_factor(k_factor):
    power = np.abs(sample_gains(fading_model="rician", rician_k_db=10 * np.log10(k_factor))) ** 2
    assert power.mean() == pytest.approx(1, abs=0.05)
    assert power.var() == pytest.approx((1 + 2 * k_factor) / (1 + k_factor) ** 2, rel=0.12)


@pytest.mark.parametrize(("model", "is_stale"), [("jakes", True), ("rayleigh", False)])
def test_a_policy_sees_the_fading_of_estimate_age_s_ago(model, is_stale):
    settings = {"fading_model": model, "mobility_m_per_s": 10, "line_of_sight": False}
    network, fresh_network = (RadioNetwork(Radio(estimate_age_s=age_s, **settings), 0) for age_s in (0.01, 0))

    def estimate_fading(network, elapsed_s):
        return network.estimate_uplinks(IDS[:50], 1, elapsed_s, [0]).gain / network.compute_gains(IDS[:50], elapsed_s)

    assert estimate_fading(network, 1) == pytest.approx(estimate_fading(fresh_network, 0.99))
    assert np.allclose(estimate_fading(network, 1), estimate_fading(fresh_network, 1)) != is_stale
    rates_bps = [radio.compute_channels(IDS[:50], 1, 1).uplink_bps for radio in (network, fresh_network)]
    assert np.array_equal(*rates_bps)


def test_a_custom_model_sets_the_gain_that_policies_see():
    @cellfed.fading_model
    def attenuated(links):
        return 0.5j * links.draw_phasor(links.round)

    def get_gains_db(radio):
        result = cellfed.simulate("echo", set={"rounds": 1, "federation.subnodes": 3, "radio": radio})
        return np.array(next(iter(result.trace("Selection")))["fields"]["gain_db"])

    expected = get_gains_db({"fading": False}) - 6.02
    assert get_gains_db({"fading_model": "attenuated"}) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda links: np.ones(3), r"returned the shape \(3,\), but links.shape is \(4000, 1\)"),
        (lambda links: None, "not a finite number"),
        (lambda links: 1 / 0, "'faulty' failed: .*division by zero"),
    ],
)
def test_a_faulty_model_is_named(model, message):
    cellfed.fading_model.named("faulty")(model)
    with pytest.raises(cellfed.CellfedError, match=message):
        sample_gains(fading_model="faulty")


def test_an_unknown_model_is_rejected():
    with pytest.raises(cellfed.CellfedError, match=r"unknown fading model 'jake'.*jakes"):
        cellfed.simulate("echo", set={"radio.fading_model": "jake"})
