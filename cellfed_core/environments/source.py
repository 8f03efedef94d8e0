"""The data source for reinforcement learning: any numbered id can be leased, and its number selects the environment."""

from collections.abc import Sequence

import numpy as np

from cellfed_core.config.schema.data import Data
from cellfed_core.config.schema.reinforcement import Environment, Reinforcement
from cellfed_core.data.datasets.generators import FILE_SETTINGS, MAX_SHARDS
from cellfed_core.data.shard import Rows, Shard
from cellfed_core.data.splitting.partitioning import generate_subnode_ids
from cellfed_core.errors import CellfedError

DEFAULT_SUBNODE_COUNT = 8


def get_subnode_environment(settings: Reinforcement, subnode: str, source_subnode: str = "") -> Environment:
    """Return the environment of `subnode` or, after a scripted move, that of `source_subnode`."""
    return settings.environments[(_parse_subnode_number(source_subnode or subnode) - 1) % len(settings.environments)]


def _parse_subnode_number(subnode: str) -> int:
    if not (digits := subnode.removeprefix("ue-")).isdecimal():
        raise CellfedError(f"{subnode!r} has no environment; they go to subnodes by number, as in 'ue-003'")
    return int(digits)


class EnvironmentSource:
    """A source of empty shards, for subnodes that learn from an environment."""

    def __init__(self, settings: Data) -> None:
        if unused_settings := [name for name in FILE_SETTINGS if getattr(settings, name)]:
            raise CellfedError(f"reinforcement learning reads no rows, so data.{unused_settings[0]} does not apply")

    def list_shard_ids(self) -> Sequence[str]:
        return generate_subnode_ids(MAX_SHARDS)

    def get_default_subnode_count(self) -> int:
        return DEFAULT_SUBNODE_COUNT

    def load(self, shard_id: str, environment: str = "") -> Shard:
        _parse_subnode_number(environment or shard_id)
        empty_rows = Rows(np.empty((0, 0)), np.empty((0, 0)))
        return Shard(empty_rows, empty_rows, empty_rows)
