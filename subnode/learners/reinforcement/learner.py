"""The reinforcement learner, which trains a policy on episodes instead of data rows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import cast

import gymnasium
import numpy as np
import torch

from cellfed_core.common.seeds import derive_seed
from cellfed_core.config import SubnodeSettings
from cellfed_core.environments import POWER_CONTROL, VectorEnvironment, open_vector_environment
from cellfed_core.environments.source import get_subnode_environment
from cellfed_core.environments.spaces import build_space_profile
from cellfed_core.errors import CellfedError
from cellfed_core.methods.plain_loop import PlainLoop
from cellfed_core.models.policy import Policy
from cellfed_core.models.pretrained_weights import has_pretrained_weights
from cellfed_core.models.randomness import seed_generators
from cellfed_core.models.unregistered_state import UnregisteredState
from cellfed_core.models.wrappers import list_wrapped_paths
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import Layout, Vector, Vectors
from subnode.execution.cohort import ForkableLearner, batched
from subnode.execution.sequential import train_sequentially
from subnode.learners.flops import count_flops_per_sample
from subnode.learners.learner import BuiltModel, TrainingResult, TrainingTask, ValidationResult, replace_module_state
from subnode.learners.reinforcement.episodes import Actor, collect_rollout, compute_episode_returns, create_random_actor
from subnode.learners.reinforcement.ppo import Experience, Ppo, ReturnScale
from subnode.learners.saved_state import export_state, import_state
from subnode.learners.shared_network import NetworkCache

# A small policy that is called once per step would be dominated by accelerator latency.
DEVICE = "cpu"

PROBE_OBSERVATION_COUNT = 256


class PolicyLearner(ForkableLearner):
    """Trains and evaluates a policy with PPO in one subnode's environment."""

    runs_inline = False

    def __init__(self, subnode_id: str, surroundings: str, settings: SubnodeSettings, networks: NetworkCache) -> None:
        if settings.reinforcement is None:
            raise CellfedError("the task 'reinforcement' needs reinforcement.environments")
        self._settings, self._networks = settings.reinforcement, networks
        self._training = settings.training.model_copy(update={"device": DEVICE})
        self._environment = get_subnode_environment(self._settings, subnode_id, surroundings)
        self._seed = derive_seed(settings.seed, "episodes", subnode_id, surroundings)
        self.module_state: dict[str, Vector] = {}
        self._vector_envs: dict[int, VectorEnvironment] = {}
        self._spaces = build_space_profile(self._get_vector_env(self._settings.copies))

    def build_profile(self) -> pb.DataProfile:
        settings = self._settings
        profile = pb.DataProfile(
            training_rows=settings.rollout_steps,
            validation_rows=settings.validation_episodes,
            test_rows=settings.test_episodes,
        )
        profile.MergeFrom(self._spaces)
        if profile.input_shape and profile.outputs:  # scaling statistics come from a random-policy rollout
            vector_env, seed = self._get_vector_env(settings.copies), self._derive_purpose_seed("profile")
            actor = create_random_actor(vector_env, seed)
            observations = collect_rollout(vector_env, actor, seed, settings.horizon).observation
            profile.features.mean = observations.mean(axis=(0, 1), dtype=np.float64).tobytes()
            profile.features.variance = observations.var(axis=(0, 1), dtype=np.float64).tobytes()
        return profile

    def build_model(self, model_spec: pb.Blueprint) -> BuiltModel:
        network = self._networks.get_network(model_spec, self._training)
        is_pretrained = has_pretrained_weights(model_spec, network.initial_arrays)
        wrapped_paths = list_wrapped_paths(network.module)
        flop_count = count_flops_per_sample(network)
        return BuiltModel(
            network.layout, network.initial_arrays, network.aliases, wrapped_paths, is_pretrained, flop_count
        )

    def prepare_model(self, model_spec: pb.Blueprint, frozen: Mapping[str, Vector]) -> Layout:
        if (model_spec.input_shape, model_spec.targets.names) != (self._spaces.input_shape, self._spaces.targets.names):
            raise CellfedError(f"the subnode's policy does not fit the spaces of {self._environment.id!r} here")
        self._network = self._networks.get_network(model_spec, self._training)
        self._network.load_frozen_once(frozen)
        if missing := [name for name in ("critic", "log_deviation") if not hasattr(self._network.module, name)]:
            raise CellfedError(f"model {model_spec.structure!r} is not a policy: it has no {missing[0]}")
        with self._network.use_state(None):
            outputs = self._network.forward_adapter(self._network.module, self._network.example)
        if outputs.shape[1:] != (model_spec.outputs,):
            raise CellfedError(
                f"model {model_spec.structure!r} must have {model_spec.outputs} outputs for these actions"
            )
        self._network.force_eval_mode()
        self._ppo = Ppo(cast(Policy, self._network.module), model_spec, self._settings)
        return self._network.layout

    def can_run_in_worker(self) -> bool:
        """Return False for a user's environment, which may be connected to an external simulator."""
        entry_point = gymnasium.spec(self._environment.id).entry_point
        return self._environment.id == POWER_CONTROL or str(entry_point).startswith("gymnasium.envs.")

    @staticmethod
    def train(tasks: Sequence[TrainingTask], thread_count: int) -> list[TrainingResult]:
        return [task.learner._train_task(task) for task in tasks if isinstance(task.learner, PolicyLearner)]

    def create_plain_loop(self, weights: Vectors, parameters: pb.TrainingParameters, seed: int) -> PlainLoop:
        raise CellfedError("a policy learns from episodes, so there are no batches to loop over; use local.fit")

    @batched
    def compute_training_loss(self, weights: Vectors, loss: str) -> float:
        self._network.load_weights(weights)
        return -float(self._compute_returns(self._ppo.compute_greedy_actions, "training", self._settings.copies).mean())

    @batched
    def compute_validation_losses(self, weights: Vectors, loss: str) -> Vector:
        self._network.load_weights(weights)
        return -self._compute_returns(
            self._ppo.compute_greedy_actions, "validation", self._settings.validation_episodes
        )

    @batched
    def validate_model(self, weights: Vectors, loss: str) -> ValidationResult | None:
        losses = self.compute_validation_losses(weights, loss)
        return ValidationResult(float(losses.mean()), -float(losses.mean())) if len(losses) else None

    @batched
    def compute_test_metrics(self, weights: Vectors) -> dict[str, float]:
        if not self._settings.test_episodes:
            return {}
        self._network.load_weights(weights)
        return {"return": self._compute_test_return(self._ppo.compute_greedy_actions), **self._baseline_returns}

    def _train_task(self, task: TrainingTask) -> TrainingResult:
        rng, iterations = np.random.default_rng(task.seed), task.parameters.iterations
        scale = ReturnScale(*task.optimizer_state["return_scale"].tolist()) if task.optimizer_state else ReturnScale()
        iterations_per_rollout, plan = self._iterations_per_rollout, self._network.schedule.build_plan(task)

        def iterate_loss_functions() -> Iterator[Callable[[], torch.Tensor]]:
            nonlocal scale
            for completed_iterations in range(0, iterations, iterations_per_rollout):
                vector_env = self._get_vector_env(self._settings.copies)
                experience, scale = self._ppo.collect_experience(vector_env, scale, rng)
                batches = _iterate_batches(experience, task.parameters.batch_size, rng)
                for batch in islice(batches, min(iterations_per_rollout, iterations - completed_iterations)):
                    yield partial(self._ppo.compute_loss, batch)

        seed_generators(task.seed)
        trained = train_sequentially(
            self._network, task, plan, self._training, iterate_loss_functions(), UnregisteredState(None)
        )
        return trained._replace(optimizer_state={**trained.optimizer_state, "return_scale": np.array(scale)})

    @property
    def _iterations_per_rollout(self) -> int:
        """The steps per rollout. The default is one round's, so catch-up training collects one rollout per round."""
        passes, batches = self._training.epochs, math.ceil(self._settings.rollout_steps / self._training.batch_size)
        return self._settings.iterations_per_rollout or (passes * batches if passes else self._training.iterations)

    @cached_property
    def _baseline_returns(self) -> dict[str, float]:
        """The mean test returns of a random policy and of the environment's baseline policies."""
        vector_env = self._get_vector_env(self._settings.test_episodes)
        actors = {"random": create_random_actor(vector_env, self._derive_purpose_seed("random"))}
        for name, rule in getattr(vector_env.unwrapped, "baselines", {}).items():
            actors[name] = lambda _, rule=rule: rule()  # type: ignore[misc]
        return {f"{name}_return": self._compute_test_return(actor) for name, actor in actors.items()}

    def _compute_test_return(self, actor: Actor) -> float:
        return float(self._compute_returns(actor, "test", self._settings.test_episodes).mean())

    def export_state(self, weights: Vectors) -> pb.SavedState:
        shape = PROBE_OBSERVATION_COUNT, *self._network.example.shape[1:]
        observations = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        changes = self.module_state.get("module")
        return export_state(self._network, changes, weights, lambda module: module(observations.clone()))

    def import_state(self, state: pb.SavedState) -> None:
        # Copy, since the round's snapshot references the previous `module_state`.
        self.module_state = dict(self.module_state)
        replace_module_state(self, self.module_state | {"module": import_state(self._network, state)})

    def _compute_returns(self, actor: Actor, purpose: str, episode_count: int) -> Vector:
        if not episode_count:
            return np.empty(0)
        seed_generators(self._derive_purpose_seed(purpose))
        with self._network.use_state(self.module_state.get("module")):
            vector_env = self._get_vector_env(episode_count)
            return compute_episode_returns(
                vector_env, actor, self._derive_purpose_seed(purpose), self._settings.longest_episode
            )

    def _get_vector_env(self, count: int) -> VectorEnvironment:
        """Return the cached environment with `count` sub-environments. Every use starts with a seeded reset."""
        if count not in self._vector_envs:
            self._vector_envs[count] = open_vector_environment(self._environment, count)
        return self._vector_envs[count]

    def _derive_purpose_seed(self, purpose: str) -> int:
        return derive_seed(self._seed, purpose) % 2**31  # some environments accept only 31-bit seeds


def _iterate_batches(experience: Experience, batch_size: int, rng: np.random.Generator) -> Iterator[Experience]:
    """Yield equal batches of at most `batch_size` from successive shuffled passes over `experience`."""
    step_count = len(experience.observations)
    while True:
        for indices in np.array_split(rng.permutation(step_count), math.ceil(step_count / batch_size)):
            yield experience.select_rows(torch.from_numpy(indices))
