"""The observation and action spaces that a subnode's environment may have."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from cellfed_core.errors import CellfedError
from tests.subnode.reinforcement.runs import make_attach_event, make_cell_environments, simulate_power_control

BOX_SPACE, DISCRETE_SPACE = Box(-1, 1, (3,)), Discrete(2)


class ActionCheckingEnv(gymnasium.Env):
    """An environment with one-step episodes and arbitrary spaces, which asserts that each action is valid."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:  # a seed of None would reseed from system entropy in every episode
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), float(np.sum(action)), True, False, {}


@pytest.fixture
def register_environment():
    def register_with_spaces(observations, actions):
        gymnasium.register("Strict-v0", ActionCheckingEnv, kwargs={"observations": observations, "actions": actions})
        return "Strict-v0"

    yield register_with_spaces
    del gymnasium.registry["Strict-v0"]


@pytest.mark.parametrize(
    ("observations", "actions", "reason"),
    [
        (Discrete(16), DISCRETE_SPACE, "observation space is Discrete(16), but it must be a Box with one axis"),
        (Box(0, 1, (4, 4)), DISCRETE_SPACE, "observation space is Box(0.0, 1.0, (4, 4), float32)"),
        (Dict(position=BOX_SPACE), DISCRETE_SPACE, "observation space is Dict('position'"),
        (BOX_SPACE, MultiDiscrete([2, 3]), "action space is MultiDiscrete([2 3]), but it must be Discrete, or a Box"),
        (BOX_SPACE, Box(-np.inf, np.inf, (2,)), "with finite bounds"),
        (BOX_SPACE, Box(0, 5, (2,), np.int64), "a Box of floats"),
    ],
)
def test_unsupported_space_is_rejected_at_attach_and_the_run_continues(
    register_environment, observations, actions, reason
):
    result = simulate_power_control(
        [*make_cell_environments(2), register_environment(observations, actions)], make_attach_event("ue-002", round=2)
    )
    (refusal,) = result.trace("Refusal", "ue-002")
    assert reason in refusal["fields"]["reason"]
    assert (list(result.summary["subnodes"]), result.summary["rounds"]) == (["ue-001"], 3)


def test_a_run_with_no_supported_space_ends_with_the_reason():
    with pytest.raises(CellfedError, match=r"no subnode could start.*observation space is Discrete\(16\)"):
        simulate_power_control(["FrozenLake-v1"])


@pytest.mark.parametrize(
    ("actions", "expected_return"),
    [(Discrete(3, start=-5), -3), (Box(np.float32([0.1, -30]), np.float32([0.7, -10])), -9.3), (Box(2, 3, (2, 2)), 12)],
)
def test_a_policy_learns_the_highest_action_of_its_space_and_never_leaves_it(
    register_environment, actions, expected_return
):
    result = simulate_power_control([register_environment(BOX_SPACE, actions)], {"rounds": 12})
    assert result.mean == pytest.approx(expected_return, abs=0.2)


def test_discrete_and_continuous_policies_federate():
    result = simulate_power_control(["CartPole-v1", "Pendulum-v1"], {"reinforcement.longest_episode": 5})
    assert result.model("ue-001").predict(np.zeros((1, 4))).item() in (0, 1)
    assert -2 <= result.model("ue-002").predict(np.zeros((1, 3))).item() <= 2


@pytest.mark.parametrize(
    ("environment", "reason"),
    [
        ("CartPol-v1", "unknown environment.*CartPole-v1"),
        ("package:Own-v0", "register the environment in a plugin"),
        ({"id": "CartPole-v1", "options": {"render_mode": "human"}}, "must be a number"),
    ],
)
def test_invalid_environment_is_reported_before_any_node_starts(environment, reason):
    with pytest.raises(CellfedError, match=reason):
        simulate_power_control([environment])
