"""Data sources: a scenario's registered source, a subnode's private file, and in-memory arrays."""

import importlib
import logging
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from cellfed_core.common.registry import Registry
from cellfed_core.config.schema.data import ROW_GENERATORS, Data, Partition
from cellfed_core.data.arrays import SubnodeArrays, build_array_partitions
from cellfed_core.data.datasets.generators import GeneratedSource
from cellfed_core.data.datasets.public import (
    find_ucc_5g_directory,
    load_fashion_mnist,
    resolve_ujiindoorloc_file,
    resolve_ujiindoorloc_test_file,
)
from cellfed_core.data.partition import DataPartition
from cellfed_core.data.partition_source import InMemorySource, PreparedData, prepare_partitions
from cellfed_core.data.shard import Shard, Source
from cellfed_core.errors import CellfedError, escape_unprintable

sources: Registry[Callable[[Data, int], Source]] = Registry("data.source")
Reader = Callable[[Data], Mapping[str, DataPartition]]
_read_lock = threading.Lock()


def open_source(settings: Data, seed: int) -> Source:
    """Open the source that `settings.source` names, with `seed` for its partition and split."""
    return sources[settings.source](settings, seed)


def _open_generated_source(settings: Data, seed: int) -> Source:
    if settings.weight_column:
        raise CellfedError(f"data.weight_column does not apply to the generated source {settings.source!r}")
    spec = importlib.import_module(f"cellfed_core.data.datasets.generators.{settings.source}").GENERATOR_SPEC
    return GeneratedSource(spec, settings, seed)


sources.entries.update(dict.fromkeys((*ROW_GENERATORS, "echo"), _open_generated_source))


@sources
def table(settings: Data, seed: int) -> Source:
    """Open the file or directory at `settings.path`. Without a path, the source has no shards."""
    from cellfed_core.data.readers.file_partitions import read_partitions

    if settings.path is None:
        return InMemorySource(PreparedData({}, settings), seed)
    return _open_cached_source(read_partitions, settings, seed)


@sources
def ujiindoorloc(settings: Data, seed: int) -> Source:
    """Open the UJIIndoorLoc data set."""
    test_path = resolve_ujiindoorloc_test_file(settings)
    paths = {"path": str(resolve_ujiindoorloc_file(settings)), "test_path": test_path and str(test_path)}
    # UJIIndoorLoc's LONGITUDE and LATITUDE columns are in metres, not degrees.
    coordinates = "plain" if settings.coordinates == "auto" else settings.coordinates
    return table(settings.model_copy(update=paths | {"coordinates": coordinates}), seed)


@sources.named("ucc-5g")
def open_ucc_5g(settings: Data, seed: int) -> Source:
    """Open the UCC 5G drive tests under `settings.path`."""
    return table(settings.model_copy(update={"path": str(find_ucc_5g_directory(settings))}), seed)


@sources.named("fashion-mnist")
def open_fashion_mnist(settings: Data, seed: int) -> Source:
    """Open Fashion-MNIST, distributed among subnodes by `settings.partition`."""
    if unused_settings := [
        name for name in ("test_path", "split_by", "order_by", "window", "weight_column") if getattr(settings, name)
    ]:
        raise CellfedError(f"data.{unused_settings[0]} does not apply to fashion-mnist")
    partition = settings.partition or Partition()
    partitioned_settings = settings.model_copy(update={"partition": partition, "subnode_by": None, "split": "random"})
    return _open_cached_source(load_fashion_mnist, partitioned_settings, seed)


@sources
def reinforcement(settings: Data, seed: int) -> Source:
    """Open the placeholder source for reinforcement learning, whose shards have no rows."""
    from cellfed_core.environments.source import EnvironmentSource

    return EnvironmentSource(settings)


def _open_cached_source(read: Reader, settings: Data, seed: int) -> Source:
    """Return a source that all subnodes in the process share, cached until a setting or a file changes."""
    versions = get_file_versions(settings.path, settings.test_path)
    with _read_lock:
        return _build_cached_source(read, type(settings), settings.model_dump_json(), seed, versions)


def get_file_versions(*locations: str | Path | None) -> Hashable:
    """Return a value that changes whenever a data file in `locations` is added, removed or modified."""
    roots, versions = [Path(location) for location in locations if location], []
    for path in (path for root in roots for path in (_list_directory_files(root) if root.is_dir() else [root])):
        with suppress(OSError):
            versions.append((path, (status := path.stat()).st_mtime_ns, status.st_size))
    return tuple(versions)


def _list_directory_files(directory: Path) -> list[Path]:
    from cellfed_core.data.readers.files import list_data_files

    return list_data_files(directory) or sorted(directory.iterdir())


@lru_cache(maxsize=1)
def _build_cached_source(
    read: Reader, settings_type: type[Data], settings_json: str, seed: int, versions: Hashable
) -> Source:
    return InMemorySource(_prepare_cached_data(read, settings_type, settings_json, versions), seed)


@lru_cache(maxsize=1)
def _prepare_cached_data(
    read: Reader, settings_type: type[Data], settings_json: str, _versions: Hashable
) -> PreparedData:
    """Read and prepare the data, cached so that runs with different seeds parse a file once."""
    settings = settings_type.model_validate_json(settings_json)
    return prepare_partitions(read(settings), settings)


def load_private_shard(
    settings: Data, seed: int, path: Path, subnode: str | None, test_path: Path | None = None
) -> tuple[str, Shard]:
    """Load all rows of `path`, with the test rows of `test_path`, and return the subnode id and the shard.

    The id is `subnode`, else the file's only `subnode_by` value, else the file's stem.
    """
    from cellfed_core.data.readers.file_partitions import read_private_file

    if sources.entries.get(settings.source) is _open_generated_source and not settings.targets:
        raise CellfedError(f"this run's data is generated ({settings.source}), so a subnode cannot use a data file")
    if test_path or settings.test_path:
        settings = settings.model_copy(update={"test_share": 0})
    source = InMemorySource(prepare_partitions(read_private_file(path, test_path, settings, subnode), settings), seed)
    (name,) = source.list_shard_ids()
    for note in source.notes:
        logging.getLogger("cellfed").info("%s: %s", escape_unprintable(name), escape_unprintable(note))
    return name, source.load(name)


def build_array_source(
    data: SubnodeArrays, settings: Data, seed: int, test_data: SubnodeArrays | None = None
) -> InMemorySource:
    """Return a source for the arrays in `data` and `test_data`, split with `seed`."""
    return InMemorySource(prepare_arrays(data, test_data or {}, settings), seed)


def prepare_arrays(data: SubnodeArrays, test_data: SubnodeArrays, settings: Data) -> PreparedData:
    """Validate and prepare the arrays in `data`. If `test_data` is provided, it supplies all test rows."""
    partitions = build_array_partitions(data, test_data, settings)
    return prepare_partitions(partitions, settings.model_copy(update={"test_share": 0}) if test_data else settings)
