"""The built-in environment and its baselines."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from cellfed_core.config.schema.reinforcement import Environment
from cellfed_core.environments import POWER_CONTROL, open_vector_environment
from cellfed_core.environments.power_control import compute_observations
from cellfed_core.environments.throughput import compute_throughput_bps_per_hz, compute_wmmse_powers
from cellfed_core.errors import CellfedError


def create_vector_env(count, **options):
    vector_env = open_vector_environment(Environment(id=POWER_CONTROL, options=options), count)
    vector_env.reset(seed=0)
    return vector_env


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("users", range(2, 9))
def test_environment_passes_gymnasium_check_env(users):
    environment = gymnasium.make(POWER_CONTROL, users=users).unwrapped
    check_env(environment)
    assert (environment.observation_space.shape, environment.action_space.shape) == ((3 * users,), (users,))


def test_throughput_sums_shannons_rate_over_the_users():
    gains = np.array([[6.0, 2], [1, 28]])
    assert compute_throughput_bps_per_hz(gains, np.array([1, 0.5])) == np.log2(1 + 6 / 2) + np.log2(1 + 14 / 2)
    assert compute_throughput_bps_per_hz(gains, np.array([0.5, 0])) == np.log2(1 + 3)


def test_observation_contains_gain_sinr_and_caused_interference_per_user():
    expected = [6, 6 / (1 + 2), 1 / (1 + 1), 28, 28 / (1 + 1), 2 / (1 + 2)]
    np.testing.assert_allclose(10 ** compute_observations(np.array([[6.0, 2], [1, 28]])) - 1, expected, rtol=1e-6)


def test_the_reward_is_the_throughput_of_the_slot_that_was_observed():
    environment, powers = gymnasium.make(POWER_CONTROL, users=3, slots=2), np.float32([1, 0.5, 0])
    observation, _ = environment.reset(seed=0)
    for is_last in (False, True):
        gains = environment.unwrapped.gains
        np.testing.assert_array_equal(observation, compute_observations(gains))
        observation, *outcome, _ = environment.step(powers)
        assert outcome == [compute_throughput_bps_per_hz(gains, powers), False, is_last]


def test_vector_env_matches_gymnasium_sync_wrapper_across_a_reset():
    vector_envs = [gymnasium.make_vec(POWER_CONTROL, 1, mode) for mode in ("vector_entry_point", "sync")]
    np.testing.assert_array_equal(*(vector_env.reset(seed=3)[0] for vector_env in vector_envs))
    for powers in np.random.default_rng(0).uniform(-0.5, 1.5, (11, 1, 4)):
        for actual, expected in zip(*(vector_env.step(powers)[:4] for vector_env in vector_envs), strict=True):
            np.testing.assert_allclose(actual, expected)


def test_wmmse_keeps_separate_links_at_full_power_and_silences_a_weak_interferer():
    np.testing.assert_allclose(compute_wmmse_powers(np.diag([5.0, 0.1])), [1, 1])
    np.testing.assert_allclose(compute_wmmse_powers(np.array([[100.0, 100], [1, 1]])), [1, 0], atol=1e-6)


def test_no_iteration_of_wmmse_lowers_the_throughput():
    gains = create_vector_env(50, users=6).gains
    throughputs = [
        compute_throughput_bps_per_hz(gains, compute_wmmse_powers(gains, iterations)) for iterations in range(12)
    ]
    assert np.diff(throughputs, axis=0).min() > -1e-9


def test_wmmse_comes_close_to_an_exhaustive_search():
    gains, grid = (
        create_vector_env(100, users=3).gains,
        np.array(list(itertools.product(np.linspace(0, 1, 11), repeat=3))),
    )
    best_throughput = compute_throughput_bps_per_hz(gains[:, None], grid).max(axis=1)
    assert compute_throughput_bps_per_hz(gains, compute_wmmse_powers(gains)).mean() > 0.95 * best_throughput.mean()


@pytest.mark.parametrize("users", [2, 8])
def test_full_power_throughput_is_below_90_percent_of_wmmse(users):
    vector_env = create_vector_env(500, users=users)
    full, wmmse = (
        compute_throughput_bps_per_hz(vector_env.gains, vector_env.baselines[name]()).mean()
        for name in ("full_power", "wmmse")
    )
    assert full < 0.9 * wmmse


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"users": 0}, "users must be"),
        ({"antennas": 2.5}, "antennas must be"),
        ({"slots": 0}, "slots"),
        ({"k": 1}, "k'"),
    ],
)
def test_invalid_option_is_named_in_the_error(options, reason):
    with pytest.raises(CellfedError, match=f"cannot make the environment.*{reason}"):
        create_vector_env(1, **options)
