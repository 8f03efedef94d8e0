"""Proximal policy optimization: experience from a rollout, and the loss on it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellfed_core.config.schema.reinforcement import Reinforcement
from cellfed_core.environments import VectorEnvironment
from cellfed_core.environments.spaces import convert_to_actions
from cellfed_core.models.policy import Policy
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Vector
from cellfed_core.protocol.model_specs import scale_values
from subnode.learners.reinforcement.episodes import Transition, collect_rollout

CRITIC_WEIGHT = 0.5
# The weight of one rollout in the moving average of the return statistics.
RETURN_SCALE_UPDATE_RATE = 0.3
EPSILON = 1e-8


class ReturnScale(NamedTuple):
    """Return statistics. The critic predicts standardized returns, so subnodes of any reward scale can share it."""

    mean: float = 0.0
    deviation: float = 0.0
    """Zero before the first rollout."""

    def compute_updated(self, returns: Vector) -> "ReturnScale":
        """Return the moving averages updated with the `returns` of one rollout."""
        update_rate = RETURN_SCALE_UPDATE_RATE if self.deviation else 1.0
        mean = self.mean + update_rate * (returns.mean() - self.mean)
        variance = (1 - update_rate) * self.deviation**2 + update_rate * np.mean((returns - mean) ** 2)
        return ReturnScale(float(mean), math.sqrt(variance) + EPSILON)


class Experience(NamedTuple):
    """The training samples from one rollout, with a row for each transition."""

    observations: Tensor
    raw_actions: Tensor
    """The discrete action's index, or the continuous action before clipping and rescaling to its range."""
    log_probabilities: Tensor
    advantages: Tensor
    returns: Tensor

    def select_rows(self, indices: Tensor) -> "Experience":
        """Return the transitions at `indices`."""
        return Experience(*(column.index_select(0, indices) for column in self))


def compute_advantages(
    steps: Transition, values: Vector, next_values: Vector, discount: float, gae_lambda: float
) -> Vector:
    """Return the generalized advantage estimates of `steps`. Truncated episodes are bootstrapped from `next_values`."""
    advantages: Vector = steps.reward + discount * next_values * ~steps.terminated - values
    for time_step in reversed(range(len(advantages) - 1)):
        advantages[time_step] += discount * gae_lambda * ~steps.ended[time_step] * advantages[time_step + 1]
    return advantages


class Ppo:
    """Collects experience with a policy and computes the PPO loss."""

    def __init__(self, policy: Policy, model_spec: pb.Blueprint, settings: Reinforcement) -> None:
        self._policy, self._model_spec, self._settings = policy, model_spec, settings

    @torch.no_grad()
    def compute_greedy_actions(self, observations: Vector) -> Vector:
        """Return the policy's deterministic actions for `observations`."""
        return convert_to_actions(self._policy(self._scale_observations(observations)).numpy(), self._model_spec)

    @torch.no_grad()
    def collect_experience(
        self, vector_env: VectorEnvironment, scale: ReturnScale, rng: np.random.Generator
    ) -> tuple[Experience, ReturnScale]:
        """Run one rollout in `vector_env` with exploration noise from `rng`. Return experience and the new `scale`."""
        settings, discrete = self._settings, self._model_spec.discrete_actions
        deviation, raw_actions = self._policy.log_deviation.exp().numpy(), []

        def sample_actions(observations: Vector) -> Vector:
            outputs = self._policy(self._scale_observations(observations)).numpy()
            # The argmax of the logits plus Gumbel noise is a sample from their softmax.
            noise = rng.gumbel(size=outputs.shape) if discrete else deviation * rng.standard_normal(outputs.shape)
            noisy = (outputs + noise).astype(np.float32)
            raw_actions.append(noisy.argmax(axis=1) if discrete else noisy)
            return convert_to_actions(noisy, self._model_spec)

        steps = collect_rollout(vector_env, sample_actions, int(rng.integers(2**31)), settings.horizon)
        all_observations = self._scale_observations(np.concatenate([steps.observation, steps.next_observation[-1:]]))
        standardized_values = self._policy.critic(all_observations.flatten(0, 1)).numpy().astype(float)
        values = scale.mean + scale.deviation * standardized_values
        values = values.reshape(all_observations.shape[:2])
        advantages = compute_advantages(steps, values[:-1], values[1:], settings.discount, settings.gae_lambda)
        advantages, returns = advantages[steps.is_valid], (advantages + values[:-1])[steps.is_valid]
        scale = scale.compute_updated(returns)
        observations = all_observations[:-1][torch.tensor(steps.is_valid)]
        sampled_actions = torch.tensor(np.stack(raw_actions)[steps.is_valid])
        return Experience(
            observations,
            sampled_actions,
            self._compute_log_probabilities(self._policy(observations), sampled_actions),
            torch.tensor((advantages - advantages.mean()) / (advantages.std() + EPSILON), dtype=torch.float32),
            torch.tensor((returns - scale.mean) / scale.deviation, dtype=torch.float32),
        ), scale

    def compute_loss(self, batch: Experience) -> Tensor:
        """Return the clipped surrogate loss on `batch`, with the critic loss and the entropy bonus."""
        outputs, clip = self._policy(batch.observations), self._settings.clip
        ratios = (self._compute_log_probabilities(outputs, batch.raw_actions) - batch.log_probabilities).exp()
        objective = torch.minimum(ratios * batch.advantages, ratios.clamp(1 - clip, 1 + clip) * batch.advantages).mean()
        if self._settings.entropy_bonus:
            objective = objective + self._settings.entropy_bonus * self._compute_entropy(outputs)
        critic_error = torch.nn.functional.mse_loss(self._policy.critic(batch.observations).flatten(), batch.returns)
        return CRITIC_WEIGHT * critic_error - objective

    def _scale_observations(self, observations: Vector) -> Tensor:
        # Copy to torch's aligned memory, since alignment affects the rounding of matrix products.
        return torch.from_numpy(scale_values(observations, self._model_spec.features)).clone()

    def _compute_log_probabilities(self, outputs: Tensor, raw_actions: Tensor) -> Tensor:
        """Return the log-probabilities of `raw_actions` under the policy `outputs`, up to an additive constant."""
        if self._model_spec.discrete_actions:
            return outputs.log_softmax(dim=1).gather(1, raw_actions[:, None])[:, 0]
        log_deviation = self._policy.log_deviation
        return -0.5 * ((raw_actions - outputs) / log_deviation.exp()).square().sum(dim=1) - log_deviation.sum()

    def _compute_entropy(self, outputs: Tensor) -> Tensor:
        """Return the mean entropy of the policy `outputs`, up to an additive constant."""
        if self._model_spec.discrete_actions:
            return -(outputs.softmax(dim=1) * outputs.log_softmax(dim=1)).sum(dim=1).mean()
        return self._policy.log_deviation.sum()
