"""Opens the stream of a subnode's rows: from a private path, the run's data source, or a generator."""

import time
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from pathlib import Path

from cellfed_core.config import SubnodeSettings
from cellfed_core.config.schema.data import Data
from cellfed_core.data.datasets.generators import GeneratedSource
from cellfed_core.data.provided_rows import ProvidedShard
from cellfed_core.data.shard import Shard, Source
from cellfed_core.data.sources import get_file_versions, load_private_shard, open_source
from cellfed_core.methods.registry import build_method
from subnode.client.local_state import LocalStateStore
from subnode.data.row_streams import FileRowStream, GeneratedRowStream, RowStream

# The subnodes of a process share one scan of the run's files per interval.
SCAN_INTERVAL_S = 0.1


def open_private_stream(
    settings: SubnodeSettings, subnode_id: str, path: Path, test_path: Path | None, state: LocalStateStore, period: int
) -> RowStream:
    """Return the rows of `subnode_id` in `path` and `test_path`. Rows that `state` does not know arrive in `period`."""

    def read_shard(data: Data) -> Shard:
        return load_private_shard(data, settings.seed, path, subnode_id, test_path)[1]

    return _open_file_stream(settings, read_shard, partial(get_file_versions, path, test_path), "", state, period)


def open_shared_stream(
    settings: SubnodeSettings, subnode_id: str, surroundings: str, state: LocalStateStore, period: int
) -> RowStream:
    """Return the rows of `subnode_id`, or of `surroundings`, in the files at `data.path`."""

    def get_version() -> Hashable:
        return _scan_files(settings.data.path, settings.data.test_path, time.monotonic() // SCAN_INTERVAL_S)

    def read_shard(data: Data) -> Shard:
        return _open_version(type(data), data.model_dump_json(), settings.seed, get_version()).load(
            subnode_id, surroundings
        )

    return _open_file_stream(settings, read_shard, get_version, surroundings, state, period)


def open_source_stream(
    settings: SubnodeSettings, source: Source, subnode_id: str, surroundings: str, state: LocalStateStore
) -> RowStream:
    """Return the rows of `subnode_id` in `surroundings` from `source`, which does not change during the run."""
    if isinstance(source, GeneratedSource) and settings.streams_generated_rows:
        return GeneratedRowStream(source, subnode_id, settings.data)
    shard, data = source.load(subnode_id, surroundings), settings.get_loading_settings()
    if state.is_persistent and not isinstance(source, GeneratedSource):
        is_collection = isinstance(shard, ProvidedShard) and shard.collection is not None
        shard = state.apply_stored_split(shard, surroundings, data, _can_grow(settings) and not is_collection)
    return RowStream(shard, data)


def _open_file_stream(
    settings: SubnodeSettings,
    read_shard: Callable[[Data], Shard],
    get_version: Callable[[], Hashable],
    surroundings: str,
    state: LocalStateStore,
    period: int,
) -> RowStream:
    def restore_parts(shard: Shard, data: Data, period: int) -> Shard:
        return state.apply_stored_split(shard, surroundings, data, _can_grow(settings), period)

    return FileRowStream(read_shard, get_version, restore_parts, settings.get_loading_settings(), period)


def _can_grow(settings: SubnodeSettings) -> bool:
    return not (settings.data.partition or settings.data.training_fraction < 1 or build_method(settings).pools_rows)


@lru_cache(maxsize=1)
def _scan_files(path: str | None, test_path: str | None, _interval_index: float) -> Hashable:
    return get_file_versions(path, test_path)


@lru_cache(maxsize=1)
def _open_version(settings_type: type[Data], settings_json: str, seed: int, _version: Hashable) -> Source:
    return open_source(settings_type.model_validate_json(settings_json), seed)
