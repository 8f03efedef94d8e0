"""Downlink power control: a base station points a beam at each user, and chooses every beam's power in each slot."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from cellfed_core.environments.throughput import (
    Floats,
    compute_throughput_bps_per_hz,
    compute_wmmse_powers,
    get_direct_gains,
)

MIN_DISTANCE_FRACTION = 0.2
PATH_LOSS_EXPONENT = 3.76
VALUES_PER_USER = 3
MAX_BELS = 20.0
MAX_USERS, MAX_ANTENNAS = 64, 256

Actions = NDArray[Any]
Observations = NDArray[np.float32]


class CellModel:
    """A cell with users uniform on an annulus, i.i.d. Rayleigh fading per antenna, and matched-filter beams.

    Each slot samples new users, sorted by descending channel gain. Shadowing and other cells are not modelled.
    """

    def __init__(self, users: int = 4, antennas: int = 4, edge_snr_db: float = -10.0, slots: int = 4) -> None:
        """`edge_snr_db` is the mean SNR at the cell edge, for one antenna at a beam's full power."""
        for name, count, max_count in (("users", users, MAX_USERS), ("antennas", antennas, MAX_ANTENNAS)):
            if not isinstance(count, int) or not 1 <= count <= max_count:
                raise ValueError(f"{name} must be an integer from 1 to {max_count}")
        if slots < 1 or not -50 <= edge_snr_db <= 50:
            raise ValueError("slots must be positive, and edge_snr_db between -50 and 50")
        self.users, self.antennas, self.edge_snr_db, self.slots = users, antennas, edge_snr_db, slots
        self.observation_space = Box(0, MAX_BELS, (VALUES_PER_USER * users,), np.float32)
        self.action_space = Box(0, 1, (users,), np.float32)

    def sample_gains(self, rng: np.random.Generator, *batch_shape: int) -> Floats:
        """Sample beam-to-user power gains over noise from `rng`, with shape (*batch_shape, users, users)."""
        distances = np.sqrt(rng.uniform(MIN_DISTANCE_FRACTION**2, 1, (*batch_shape, self.users, 1)))
        mean_gains = 10 ** (self.edge_snr_db / 10) * distances**-PATH_LOSS_EXPONENT
        fading = rng.standard_normal((*batch_shape, self.users, 2 * self.antennas)).view(complex)
        channels = np.sqrt(mean_gains / 2) * fading
        norms = np.linalg.norm(channels, axis=-1, keepdims=True)
        order = np.argsort(-norms, axis=-2)
        channels, beams = (np.take_along_axis(vectors, order, axis=-2) for vectors in (channels, channels / norms))
        gains: Floats = np.abs(channels @ beams.conj().swapaxes(-1, -2)) ** 2
        return gains


def compute_observations(gains: Floats) -> Observations:
    """Return the observation for `gains`, ordered by user so that a larger cell's extends a smaller cell's.

    Each user has three values: the direct gain, the SINR with all beams at full power, and the fraction of other users'
    interference that the user's beam causes.
    """
    direct_gains = get_direct_gains(gains)
    cross_gains = gains * (1 - np.eye(direct_gains.shape[-1]))
    noise_and_interference = 1 + cross_gains.sum(axis=-1)
    caused_interference = (cross_gains / noise_and_interference[..., None]).sum(axis=-2)
    values = np.log10(1 + np.stack([direct_gains, direct_gains / noise_and_interference, caused_interference], axis=-1))
    return np.asarray(np.minimum(values, MAX_BELS).reshape(*direct_gains.shape[:-1], -1), np.float32)


class PowerControl(gymnasium.Env[Observations, Actions]):
    """An action is each beam's fraction of full power. The reward is the slot's total throughput in bit/s/Hz."""

    def __init__(self, **options: Any) -> None:
        self._cell = CellModel(**options)
        self.observation_space, self.action_space = self._cell.observation_space, self._cell.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observations, dict[str, Any]]:
        super().reset(seed=seed)
        self._slot, self.gains = 0, self._cell.sample_gains(self.np_random)
        return compute_observations(self.gains), {}

    def step(self, action: Actions) -> tuple[Observations, float, bool, bool, dict[str, Any]]:
        reward = float(compute_throughput_bps_per_hz(self.gains, np.clip(action, 0, 1)))
        self._slot, self.gains = self._slot + 1, self._cell.sample_gains(self.np_random)
        return compute_observations(self.gains), reward, False, self._slot >= self._cell.slots, {}


class PowerControlVectorEnv(VectorEnv[Observations, Actions, NDArray[Any]]):
    """A vectorized `PowerControl` environment, whose episodes all end on the same step."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012  (Gymnasium declares it per instance)

    def __init__(self, num_envs: int = 1, **options: Any) -> None:
        self.num_envs, self._cell = num_envs, CellModel(**options)
        self.single_observation_space, self.single_action_space = self._cell.observation_space, self._cell.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.baselines = {
            "full_power": lambda: np.ones(self.gains.shape[:-1]),
            "wmmse": lambda: compute_wmmse_powers(self.gains),
        }
        """Baseline policies by name. Each returns the actions for the current slot."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observations, dict[str, Any]]:
        super().reset(seed=seed)
        self._slot, self.gains = 0, self._cell.sample_gains(self.np_random, self.num_envs)
        return compute_observations(self.gains), {}

    def step(self, actions: Actions) -> tuple[Observations, Floats, NDArray[np.bool_], NDArray[np.bool_], Any]:
        all_false = np.zeros(self.num_envs, bool)
        if self._slot >= self._cell.slots:
            return self.reset()[0], np.zeros(self.num_envs), all_false, all_false, {}
        rewards = compute_throughput_bps_per_hz(self.gains, np.clip(actions, 0, 1))
        self._slot, self.gains = self._slot + 1, self._cell.sample_gains(self.np_random, self.num_envs)
        return compute_observations(self.gains), rewards, all_false, all_false | (self._slot >= self._cell.slots), {}
