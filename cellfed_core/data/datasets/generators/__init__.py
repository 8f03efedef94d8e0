"""Synthetic data generators, which yield a shard for any id, identically in every process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.memory_limit import estimate_data_bytes
from cellfed_core.common.seeds import create_generator, derive_seed
from cellfed_core.config.schema.data import Data
from cellfed_core.data.partition import DataPartition, concatenate_rows
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.data.splitting.partitioning import generate_subnode_ids
from cellfed_core.data.splitting.splits import split_partition
from cellfed_core.errors import CellfedError, suggest_choice

MAX_SHARDS = 20_000
FILE_SETTINGS = (
    *("path", "features", "targets", "subnode_by", "keep_together", "missing", "partition"),
    *("test_path", "split_by", "order_by", "window", "categories", "beam_powers", "replay_by"),
)
SPEED_OF_LIGHT_M_PER_S = 299_792_458.0


@dataclass(frozen=True)
class SiteParameters:
    """The propagation environment, row count and SNR from which one subnode's rows are generated."""

    environment: str
    row_count: int
    snr_db: float
    settings: Data
    seed: int

    def interpolate_linear(self, baseline: Any, local: Any) -> NDArray[np.float64]:
        """Interpolate a parameter linearly from `baseline` at heterogeneity 0 to `local` at heterogeneity 1."""
        baseline, local = np.asarray(baseline, dtype=float), np.asarray(local, dtype=float)
        return np.asarray(baseline + self.settings.generated.heterogeneity * (local - baseline))

    def interpolate_log(self, baseline: float, local: float) -> float:
        """Interpolate from `baseline` to `local` on a logarithmic scale, for parameters that must stay positive."""
        return float(np.exp(self.interpolate_linear(np.log(baseline), np.log(local))))


@dataclass(frozen=True)
class GeneratorSpec:
    """A synthetic data set: its row generator, environments, column names and default sizes."""

    generate_rows: Callable[[SiteParameters, np.random.Generator], Rows]
    environments: Sequence[str]
    """The environments of subnodes 1, 2, 3 and so on; the list repeats."""
    row_count: int
    snr_db: float
    feature_names: tuple[str, ...]
    target_names: tuple[str, ...]
    initial_subnode_count: int = 16


def build_environment_cycle(baseline: str, second: str, third: str) -> tuple[str, ...]:
    """Return a cycle in which 3/4 of the entries are `baseline`, and any six in a row include `second` or `third`."""
    return (baseline, baseline, baseline, second, baseline, baseline, baseline, third)


def sample_complex_noise(
    rng: np.random.Generator, shape: tuple[int, ...], power_db: Any = 0.0
) -> NDArray[np.complex128]:
    """Sample circularly symmetric Gaussian noise of `shape` and mean power `power_db` from `rng`."""
    unit_noise = (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)) / np.sqrt(2)
    return np.asarray(unit_noise * 10 ** (power_db / 20))


class GeneratedSource:
    """A data source that generates shards from a `GeneratorSpec`."""

    def __init__(self, spec: GeneratorSpec, settings: Data, seed: int) -> None:
        if unused_settings := [name for name in FILE_SETTINGS if getattr(settings, name)]:
            raise CellfedError(
                f"data.source {settings.source!r} is generated, so data.{unused_settings[0]} does not apply"
            )
        self._spec, self._settings, self._seed = spec, settings, seed
        self._shard_count = MAX_SHARDS
        self.row_count = settings.generated.rows or spec.row_count

    def estimate_shard_bytes(self) -> int:
        """Estimate the memory that one shard needs, in bytes."""
        column_count = len(self._spec.feature_names) + len(self._spec.target_names)
        return estimate_data_bytes(self.row_count, self.row_count * column_count)

    def ensure_shard_count(self, shard_count: int) -> None:
        """Make at least `shard_count` shard ids available."""
        self._shard_count = max(shard_count, MAX_SHARDS)

    def list_shard_ids(self) -> Sequence[str]:
        return generate_subnode_ids(self._shard_count)

    def get_default_subnode_count(self) -> int:
        return self._spec.initial_subnode_count

    def get_environment(self, shard_id: str) -> str:
        """Return the environment name of `shard_id`, which follows from its number or hash."""
        digits = shard_id.removeprefix("ue-")
        subnode_number = int(digits) if digits.isdecimal() else derive_seed(0, shard_id)
        return self._spec.environments[(subnode_number - 1) % len(self._spec.environments)]

    def load(self, shard_id: str, environment: str = "") -> Shard:
        environment = environment or self.get_environment(shard_id)
        rng = create_generator(self._seed, "rows", shard_id, environment)
        return self._split_rows(self._generate_rows(environment, self.row_count, rng), rng)

    def generate_period(self, shard_id: str, period: int, environments: Sequence[str], fraction: float) -> Shard:
        """Return the rows of `shard_id` in `period`: `fraction` of them from the second of two `environments`."""
        rng, row_count = (
            create_generator(self._seed, "period", shard_id, period),
            self._settings.generated.rows_per_round,
        )
        moved_count = round(fraction * row_count)
        row_sets = [
            self._generate_rows(environment or self.get_environment(shard_id), count, rng)
            for environment, count in zip(environments, (row_count - moved_count, moved_count), strict=True)
            if count
        ]
        return self._split_rows(replace(concatenate_rows(row_sets), periods=np.full(row_count, period)), rng)

    def _generate_rows(self, environment: str, row_count: int, rng: np.random.Generator) -> Rows:
        spec, generator_settings = self._spec, self._settings.generated
        if environment not in spec.environments:
            hint = suggest_choice(environment, dict.fromkeys(spec.environments))
            raise CellfedError(f"{self._settings.source} has no surroundings {environment!r}; {hint}")
        snr_db = spec.snr_db if generator_settings.snr_db is None else generator_settings.snr_db
        rows = spec.generate_rows(SiteParameters(environment, row_count, snr_db, self._settings, self._seed), rng)
        return Rows(rows.features.astype(np.float32), rows.targets, rows.side)

    def _split_rows(self, rows: Rows, rng: np.random.Generator) -> Shard:
        spec = self._spec
        shared_units = (0,) * len(spec.feature_names)
        return split_partition(
            DataPartition(rows, spec.feature_names, shared_units, spec.target_names), self._settings, rng, {}
        )
