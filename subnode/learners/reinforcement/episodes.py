"""Runs episodes in a vectorized environment."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from cellfed_core.environments import VectorEnvironment
from cellfed_core.protocol.layout import Vector

Actor: TypeAlias = Callable[[Vector], Vector]
"""Maps a batch of observations, one per sub-environment, to a batch of actions."""


class Transition(NamedTuple):
    """One step of a vectorized environment. Every field has an entry for each sub-environment."""

    observation: Vector
    reward: Vector
    next_observation: Vector
    terminated: Vector
    ended: Vector
    """True if the episode terminated or was truncated by a time limit."""
    is_valid: Vector
    """False where the step only reset the sub-environment."""


def iterate_transitions(vector_env: VectorEnvironment, actor: Actor, seed: int) -> Iterator[Transition]:
    """Reset `vector_env` with `seed`, then yield the transitions of `actor` indefinitely."""
    space = vector_env.action_space
    observation, ended = np.array(vector_env.reset(seed=seed)[0]), np.zeros(vector_env.num_envs, bool)
    while True:
        actions = actor(observation).reshape(space.shape or -1).astype(space.dtype)
        next_observation, reward, terminated, truncated, _ = vector_env.step(actions)
        # Copy the arrays, since an environment may reuse its buffers.
        is_done = terminated | truncated
        step = Transition(
            observation, np.array(reward, float), np.array(next_observation), terminated.copy(), is_done, ~ended
        )
        yield step
        observation, ended = step.next_observation, step.ended


def collect_rollout(vector_env: VectorEnvironment, actor: Actor, seed: int, horizon: int) -> Transition:
    """Return `horizon` transitions of `actor` in `vector_env`, stacked along a leading time axis."""
    return Transition(*map(np.stack, zip(*islice(iterate_transitions(vector_env, actor, seed), horizon), strict=True)))


def compute_episode_returns(vector_env: VectorEnvironment, actor: Actor, seed: int, max_steps: int) -> Vector:
    """Return the total reward of `actor` in each sub-environment's first episode, limited to `max_steps`."""
    totals, is_running = np.zeros(vector_env.num_envs), np.ones(vector_env.num_envs, bool)
    for step in islice(iterate_transitions(vector_env, actor, seed), max_steps):
        totals += step.reward * is_running
        is_running &= ~step.ended
        if not is_running.any():
            break
    return totals


def create_random_actor(vector_env: VectorEnvironment, seed: int) -> Actor:
    """Return an actor that samples the action space of `vector_env`, seeded with `seed`."""
    vector_env.action_space.seed(seed)
    return lambda _: vector_env.action_space.sample()
