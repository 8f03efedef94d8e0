"""The input of a fading model, the registry, and the sampling that rates, errors, policies and analog sums share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cellfed_core.common.registry import Registry
from cellfed_core.config.schema.radio import Radio
from cellfed_core.errors import CellfedError, describe_error
from cellfed_core.radio.keyed_random import Floats, Ints, Keys, draw_uniform
from cellfed_core.radio.mobility import Mobility

ComplexGains = NDArray[np.complex128]
SPEED_OF_LIGHT_M_PER_S = 299_792_458.0
# Adding multiples of this to a subnode's key gives the keys of its blocks.
BLOCK_KEY_STRIDE = np.uint64(0x9E3779B97F4A7C15)
# The lower bound of a power gain, so that its logarithm and its inverse are finite.
MIN_POWER_GAIN = 1e-30


@dataclass(frozen=True)
class FadingLinks:
    """The links whose gains a fading model returns, with a row for each subnode and a column for each block."""

    settings: Radio
    round: int
    """The round, plus the number of repeated rounds."""
    time_s: float
    travelled_m: Floats
    """One column: the distance that each subnode has moved by `time_s`."""
    blocks: Ints
    """The block indices, which broadcast to `shape`."""
    _subnode_keys: Keys
    _direction: str
    _branch: int

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self._subnode_keys.shape, self.blocks.shape)

    @property
    def wavelength_m(self) -> float:
        return SPEED_OF_LIGHT_M_PER_S / self.settings.carrier_hz

    def draw_uniform(self, *labels: str | int, per_block: bool = True) -> Floats:
        """Return a uniform draw in (0, 1) per link, which depends only on the seed, the link and `labels`.

        Pass `round` as a label for a new draw in each round. Without `per_block`, a subnode's blocks share the draw.
        """
        keys = self._subnode_keys + self.blocks.astype(np.uint64) * BLOCK_KEY_STRIDE * np.uint64(per_block)
        return draw_uniform(keys, "fading", self._direction, *labels, self._branch)

    def draw_phasor(self, *labels: str | int, per_block: bool = True) -> ComplexGains:
        """Return a complex number of magnitude 1 and uniform phase per link. See `draw_uniform` for the arguments."""
        return np.asarray(np.exp(2j * np.pi * self.draw_uniform(*labels, "phase", per_block=per_block)))

    def draw_gaussian(self, *labels: str | int, per_block: bool = True) -> ComplexGains:
        """Return a circular complex Gaussian of mean power 1 per link. See `draw_uniform` for the arguments."""
        magnitude = np.sqrt(-np.log(self.draw_uniform(*labels, per_block=per_block)))
        return np.asarray(magnitude * self.draw_phasor(*labels, per_block=per_block))


FadingModel = Callable[[FadingLinks], ArrayLike]
fading_models: Registry[FadingModel] = Registry("fading model")


@dataclass(frozen=True)
class Fading:
    """Samples `radio.fading_model`. Each `direction` and each of `radio.fading_branches` has independent draws."""

    settings: Radio
    mobility: Mobility | None
    """None for subnodes at rest."""

    def compute_power_gains(
        self, keys: Keys, direction: str, draw_index: int, elapsed_s: float, blocks: Ints | None = None
    ) -> Floats:
        """Return the mean power gain of the branches, per key or, with `blocks`, per key and block.

        `blocks` is a row of indices, or a column with one index per key.
        """
        columns = np.zeros((1, 1), np.int64) if blocks is None else blocks
        power_gains = self._sample_branches(keys, direction, draw_index, elapsed_s, columns)[0]
        return power_gains[:, 0] if blocks is None else power_gains

    def compute_complex_gains(
        self, keys: Keys, direction: str, draw_index: int, elapsed_s: float, blocks: Ints
    ) -> ComplexGains:
        """Return gains with the power of `compute_power_gains` and the phase of the first branch."""
        power_gains, first_branch = self._sample_branches(keys, direction, draw_index, elapsed_s, blocks)
        return np.asarray(np.sqrt(power_gains) * np.exp(1j * np.angle(first_branch)))

    def _sample_branches(
        self, keys: Keys, direction: str, draw_index: int, elapsed_s: float, blocks: Ints
    ) -> tuple[Floats, ComplexGains]:
        settings, shape = self.settings, (len(keys), blocks.shape[1])
        if not (settings.fading and len(keys)):
            return np.ones(shape), np.ones(shape, complex)
        travelled_m = self.mobility.compute_travelled_m(keys, elapsed_s) if self.mobility else np.zeros(1)
        travelled_m = np.broadcast_to(travelled_m, keys.shape)[:, None]
        branches = (
            self._call_model(
                FadingLinks(settings, draw_index, elapsed_s, travelled_m, blocks, keys[:, None], direction, branch)
            )
            for branch in range(settings.fading_branches)
        )
        first_branch = next(branches)
        power_sum = sum((np.abs(gains) ** 2 for gains in branches), np.abs(first_branch) ** 2)
        return np.maximum(power_sum / settings.fading_branches, MIN_POWER_GAIN), first_branch

    def _call_model(self, links: FadingLinks) -> ComplexGains:
        model = fading_models[name := self.settings.fading_model]
        try:
            gains = np.asarray(model(links), complex)
        except Exception as error:
            raise CellfedError(f"fading model {name!r} failed: {describe_error(error)}") from error
        shape = links.shape
        if gains.ndim and (
            gains.ndim != 2 or gains.shape[0] not in (1, shape[0]) or gains.shape[1] not in (1, shape[1])
        ):
            raise CellfedError(f"fading model {name!r} returned the shape {gains.shape}, but links.shape is {shape}")
        if not np.isfinite(gains).all():
            raise CellfedError(f"fading model {name!r} returned a gain that is not a finite number")
        return np.broadcast_to(gains, shape)
