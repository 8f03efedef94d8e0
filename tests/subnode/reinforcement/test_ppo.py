"""Unit tests of PPO, with values small enough to verify manually."""

import math

import numpy as np
import pytest
import torch

from cellfed_core.config.schema.data import Data
from cellfed_core.config.schema.learning import Training
from cellfed_core.config.schema.reinforcement import Environment, Reinforcement
from cellfed_core.coordination.variants.scaling import compute_scalings
from cellfed_core.environments import POWER_CONTROL, open_vector_environment
from cellfed_core.environments.spaces import build_space_profile
from cellfed_core.models.network import Network
from cellfed_core.models.unregistered_state import UnregisteredState
from cellfed_core.protocol import pb
from cellfed_core.storage.migrations.subnode_checkpoint import upgrade_subnode_checkpoint
from cellfed_core.storage.snapshots import Snapshot, select_arrays
from subnode.execution.schedules import SchedulePlan
from subnode.execution.sequential import train_sequentially
from subnode.learners.learner import TrainingTask
from subnode.learners.reinforcement.episodes import Transition, collect_rollout, compute_episode_returns
from subnode.learners.reinforcement.ppo import (
    CRITIC_WEIGHT,
    RETURN_SCALE_UPDATE_RATE,
    Experience,
    Ppo,
    ReturnScale,
    compute_advantages,
)

WHOLE = pb.PART_WHOLE
DISCRETE_ENVIRONMENT, CONTINUOUS_ENVIRONMENT = (
    Environment(id="CartPole-v1"),
    Environment(id=POWER_CONTROL, options={"users": 2}),
)


class ConstantAgent:
    """A policy with zero weights, which returns `outputs` for every observation and a critic value of 0."""

    def __init__(self, environment, outputs=(0.0, 0.0), deviation=1.0, **settings):
        self.settings = Reinforcement(environments=[environment], **settings)
        self.vector_env = open_vector_environment(environment, self.settings.copies)
        spaces = build_space_profile(self.vector_env)
        (self.input_count,) = spaces.input_shape
        spaces.training_rows = 1
        features, targets = compute_scalings([spaces], spaces.outputs, Data(task="reinforcement"))
        model_spec = pb.Blueprint(
            structure="policy",
            parameters_json='{"hidden": [2]}',
            input_shape=spaces.input_shape,
            outputs=spaces.outputs,
            discrete_actions=spaces.discrete_actions,
            features=features,
            targets=targets,
        )
        self.network = Network(model_spec)
        self.network.load_weights({WHOLE: np.zeros(self.network.layout[WHOLE].size, np.float32)})
        self.policy = self.network.module
        with torch.no_grad():
            self.policy.actor[-1].bias.copy_(torch.tensor(outputs))
            self.policy.log_deviation.fill_(math.log(deviation))
        self.ppo = Ppo(self.policy, model_spec, self.settings)

    def collect_experience(self):
        return self.ppo.collect_experience(self.vector_env, ReturnScale(), np.random.default_rng(0))

    def compute_loss(self, action=0, old_log_probability=0.0, advantage=0.0, target=0.0):
        columns = (torch.tensor([value]) for value in (action, old_log_probability, advantage, target))
        return self.ppo.compute_loss(Experience(torch.zeros(1, self.input_count), *columns))


def compute_example_advantages(terminated=(0, 0, 0), ended=(0, 0, 0), gae_lambda=0.5):
    """Rewards 1, 2, 3 and a value of 2 everywhere. With a discount of 1/2, the one-step errors are 0, 1, 2."""
    steps = Transition(None, np.array([1.0, 2, 3]), None, np.array(terminated, bool), np.array(ended, bool), None)
    return compute_advantages(steps, np.full(3, 2.0), np.full(3, 2.0), 0.5, gae_lambda).tolist()


def test_advantage_sums_later_td_errors_weighted_by_discount_times_lambda():
    assert compute_example_advantages() == [0 + 1 / 4 + 2 / 16, 1 + 2 / 4, 2]
    assert compute_example_advantages(gae_lambda=0) == [0, 1, 2]


def test_with_lambda_one_an_advantage_is_the_discounted_return_less_the_value():
    assert compute_example_advantages(gae_lambda=1)[0] == 1 + 2 / 2 + 3 / 4 + 2 / 8 - 2


def test_only_truncated_episodes_are_bootstrapped():
    assert compute_example_advantages(terminated=(0, 1, 0), ended=(0, 1, 0)) == [0, 0, 2]
    assert compute_example_advantages(ended=(0, 1, 0)) == [1 / 4, 1, 2]


@pytest.mark.parametrize(
    ("ratio", "advantage", "objective", "has_gradient"),
    [
        (1.1, 2.0, 2.2, True),
        (1.5, 2.0, 2.4, False),
        (0.5, 2.0, 1, True),
        (0.5, -2.0, -1.6, False),
        (1.5, -2.0, -3, True),
    ],
)
def test_clipping_zeroes_the_gradient_only_beyond_the_range_in_the_advantage_direction(
    ratio, advantage, objective, has_gradient
):
    agent = ConstantAgent(DISCRETE_ENVIRONMENT, clip=0.2)
    loss = agent.compute_loss(old_log_probability=math.log(0.5 / ratio), advantage=advantage)
    loss.backward()
    assert loss.item() == pytest.approx(-objective)
    assert agent.policy.actor[-1].bias.grad.any() == has_gradient


def test_critic_loss_is_the_weighted_squared_error():
    assert ConstantAgent(DISCRETE_ENVIRONMENT).compute_loss(target=3.0).item() == CRITIC_WEIGHT * 9


def test_entropy_bonus_lowers_the_loss():
    assert ConstantAgent(DISCRETE_ENVIRONMENT, entropy_bonus=0.1).compute_loss().item() == pytest.approx(
        -0.1 * math.log(2)
    )
    assert ConstantAgent(CONTINUOUS_ENVIRONMENT, deviation=math.e, entropy_bonus=0.1).compute_loss(
        [0.0, 0.0]
    ).item() == pytest.approx(-0.1 * 2)


def test_discrete_actions_are_sampled_from_the_softmax():
    experience, _ = ConstantAgent(
        DISCRETE_ENVIRONMENT, outputs=(0, math.log(3)), copies=500, horizon=8
    ).collect_experience()
    assert experience.raw_actions.float().mean() == pytest.approx(0.75, abs=0.02)
    np.testing.assert_allclose(
        experience.log_probabilities.exp(), np.where(experience.raw_actions, 0.75, 0.25), rtol=1e-6
    )


def test_continuous_actions_are_drawn_from_the_normal_distribution():
    experience, _ = ConstantAgent(
        CONTINUOUS_ENVIRONMENT, outputs=(0.5, -1), deviation=0.2, copies=500, horizon=4
    ).collect_experience()
    np.testing.assert_allclose(experience.raw_actions.mean(dim=0), [0.5, -1], atol=0.02)
    np.testing.assert_allclose(experience.raw_actions.std(dim=0), 0.2, atol=0.02)
    densities = torch.distributions.Normal(torch.tensor([0.5, -1]), 0.2).log_prob(experience.raw_actions).sum(dim=1)
    np.testing.assert_allclose(experience.log_probabilities - math.log(2 * math.pi), densities, atol=1e-5)


def test_greedy_action_is_the_argmax_or_the_clipped_mean():
    assert ConstantAgent(DISCRETE_ENVIRONMENT, outputs=(0, 0.1)).ppo.compute_greedy_actions(
        np.zeros((1, 4))
    ).tolist() == [1]
    assert ConstantAgent(CONTINUOUS_ENVIRONMENT, outputs=(0.5, -7)).ppo.compute_greedy_actions(
        np.zeros((1, 6))
    ).tolist() == [[0.75, 0]]


def test_reset_steps_are_excluded_from_experience():
    """Episodes last four slots, so ten steps include two resets."""
    experience, _ = ConstantAgent(CONTINUOUS_ENVIRONMENT, copies=3, horizon=10).collect_experience()
    assert [len(column) for column in experience] == [3 * 8] * 5


def test_return_covers_the_first_episode_up_to_max_steps():
    def push_left(observations):
        return np.zeros(len(observations))

    vector_env = open_vector_environment(DISCRETE_ENVIRONMENT, 8)
    lengths = 1 + collect_rollout(vector_env, push_left, seed=0, horizon=30).ended.argmax(axis=0)
    assert len(set(lengths)) > 1
    assert compute_episode_returns(vector_env, push_left, seed=0, max_steps=30).tolist() == lengths.tolist()
    assert compute_episode_returns(vector_env, push_left, seed=0, max_steps=5).tolist() == [5] * 8


def test_the_scale_of_returns_starts_from_the_first_rollout_and_follows_later_ones():
    first = ReturnScale().compute_updated(np.array([8.0, 12]))
    assert first == pytest.approx((10, 2))
    assert first.compute_updated(np.array([20.0])).mean == pytest.approx(10 + RETURN_SCALE_UPDATE_RATE * 10)


def run_optimizer_steps(settings, steps, start=1.0, optimizer_state=None, mu=0.0, anchor=None):
    """Return the weights and optimizer state after `steps` steps that minimize the sum of squared weights."""
    network = ConstantAgent(DISCRETE_ENVIRONMENT).network
    ones = np.ones(network.layout[WHOLE].size, np.float32)
    anchors = {} if anchor is None else {WHOLE: anchor * ones}
    task = TrainingTask(
        None, pb.TrainingParameters(learning_rate=0.1), 0, {WHOLE: start * ones}, optimizer_state or {}, mu, anchors
    )
    losses = [lambda: sum(tensor.square().sum() for tensor in network.module.parameters())] * steps
    trained = train_sequentially(network, task, SchedulePlan([], {}), settings, losses, UnregisteredState(None))
    return trained.weights[WHOLE], trained.optimizer_state


def test_the_distance_constraint_adds_twice_mu_times_the_distance_to_the_gradient():
    np.testing.assert_allclose(run_optimizer_steps(Training(clip_norm=0), 1)[0], 1 - 0.1 * 2)
    np.testing.assert_allclose(
        run_optimizer_steps(Training(clip_norm=0), 1, mu=0.5, anchor=4)[0], 1 - 0.1 * (2 + (1 - 4))
    )


def test_adam_state_across_rounds_matches_uninterrupted_torch_adam():
    weight = torch.ones(1, requires_grad=True)
    reference, settings = torch.optim.Adam([weight], lr=0.1), Training(optimizer="adam", clip_norm=0)
    for _ in range(6):
        weight.grad = 2 * weight.detach()
        reference.step()
    halfway, optimizer_state = run_optimizer_steps(settings, 3)
    np.testing.assert_allclose(run_optimizer_steps(settings, 3, halfway, optimizer_state)[0], weight.item(), rtol=1e-5)


def test_adam_resumes_from_format_version_1_state():
    settings = Training(optimizer="adam", clip_norm=0)
    first, _ = run_optimizer_steps(settings, 1)
    # After one step with a gradient of 2.
    stored = {"steps": np.array([1]), "mean": np.full_like(first, 0.1 * 2), "square": np.full_like(first, 0.001 * 4)}
    snapshot = Snapshot({}, {f"optimizer/{key}": array for key, array in stored.items()}, format_version=1)
    stored = select_arrays(
        upgrade_subnode_checkpoint(snapshot, ConstantAgent(DISCRETE_ENVIRONMENT).network.layout).arrays, "optimizer/0/"
    )
    np.testing.assert_allclose(
        run_optimizer_steps(settings, 3, first, stored)[0], run_optimizer_steps(settings, 4)[0], rtol=1e-5
    )
