"""Reads files and directories, including test files, into one partition per subnode."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.memory_limit import estimate_data_bytes, reserve_memory
from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.features import get_required_columns, is_category, merge_column_names, select_columns
from cellfed_core.data.partition import DataPartition, ReadResult, concatenate_partitions, merge_test_partitions
from cellfed_core.data.partition_source import UNPARTITIONED_ID
from cellfed_core.data.readers.file_reader import read_file, read_file_by_subnode
from cellfed_core.data.readers.files import find_data_files, get_file_stem, open_table, require_directory_fits
from cellfed_core.data.readers.table import ColumnFinder, normalize_name
from cellfed_core.data.splitting.partitioning import group_indices_by_value
from cellfed_core.data.validation.outlier_rows import reject_outliers
from cellfed_core.errors import CellfedError


def read_partitions(settings: Data) -> dict[str, DataPartition]:
    """Read `settings.path` and `settings.test_path`, and return partitions by subnode id."""
    path = Path(str(settings.path))
    test_path = Path(settings.test_path) if settings.test_path else None
    if path.is_dir() and settings.partition:
        raise CellfedError(f"each file in {path} is a subnode already; leave data.partition out")
    if not (path.is_dir() or settings.partition or settings.subnode_by):
        read_file(path, settings)  # Raise any parse error of `path` before the settings error.
        raise CellfedError(
            f"assign the rows of {path} to subnodes: name a column in data.subnode_by, or set data.partition"
        )
    if settings.is_isolated and settings.subnode_by and not path.is_dir():
        read_results = read_file_by_subnode(path, settings)
    else:
        read_results = read_path(path, settings, excluded_path=test_path)
    test_results = _read_test_files(test_path, settings, list(read_results.values()))
    reject_outliers([*read_results.values(), *test_results.values()], settings)
    if not settings.partition:
        partitions = group_by_subnode(read_results, settings, one_subnode_per_file=path.is_dir())
        return merge_test_partitions(partitions, group_by_subnode(test_results, settings), settings, str(test_path))
    if len(test_results) > 1:
        raise CellfedError("with data.partition, data.test_path must be one file")
    training_partitions = _assign_to_subnode(UNPARTITIONED_ID, read_results)
    test_partitions = _assign_to_subnode(UNPARTITIONED_ID, test_results)
    return merge_test_partitions(training_partitions, test_partitions, settings, str(test_path))


def read_private_file(
    path: Path, test_path: Path | None, settings: Data, subnode: str | None
) -> dict[str, DataPartition]:
    """Read the file at `path`, or all files in that directory, as one partition, keyed by its subnode id.

    The id is `subnode`, else the file's only `subnode_by` value, else the file's stem. All rows of `test_path` are test
    rows; without it, those of `data.test_path` that have this id.
    """
    results = list(read_path(path, settings, excluded_path=test_path).values()) if path.is_dir() else []
    results = results or [read_file(path, settings, one_subnode=True)]
    result = replace(results[0], partition=concatenate_partitions([file.partition for file in results], settings))
    name = subnode or get_unique_subnode_id(result.subnode_ids) or get_file_stem(path)
    resolved_test_path = test_path or (Path(settings.test_path) if settings.test_path else None)
    test_results = _read_test_files(resolved_test_path, settings, [result])
    reject_outliers([*results, *test_results.values()], settings)
    has_subnode_ids = any(test_result.subnode_ids is not None for test_result in test_results.values()) or bool(
        resolved_test_path and resolved_test_path.is_dir()
    )
    if test_path or not has_subnode_ids:
        local_tests = _assign_to_subnode(name, test_results)
    else:
        tests_by_subnode = group_by_subnode(test_results, settings)
        aliases = (name, get_unique_subnode_id(result.subnode_ids), get_file_stem(path))
        matching_ids = [alias for alias in aliases if alias in tests_by_subnode]
        local_tests = {name: tests_by_subnode[str(matching_ids[0])]} if matching_ids else {}
    return merge_test_partitions({name: result.partition}, local_tests, settings, str(resolved_test_path))


def resolve_private_id(path: Path, settings: Data) -> str:
    """Return the only `subnode_by` value in `path`, or else its stem. File errors are left to the row reader."""
    if settings.subnode_by and not path.is_dir():
        with suppress(CellfedError), open_table(path, settings, settings.targets) as table:
            texts = table.read_texts(ColumnFinder(table).find_column(settings.subnode_by))
            return (len(texts) > 0 and get_unique_subnode_id(texts)) or get_file_stem(path)
    return get_file_stem(path)


def read_path(
    path: Path,
    settings: Data,
    *,
    excluded_path: Path | None = None,
    is_test: bool = False,
    features: Sequence[str] = (),
) -> dict[str, ReadResult]:
    """Read the file or directory at `path`, except `excluded_path`, and return the results by file name.

    With `is_test`, columns used only for the split are optional. `features` overrides `settings.features`.
    """
    if is_test:
        settings = settings.model_copy(update={"split_by": None, "split": "random"})
        settings = settings if settings.window else settings.model_copy(update={"keep_together": []})
    files = find_data_files(path, excluded_path) if path.is_dir() else {get_file_stem(path): path}
    is_single_subnode = is_test or path.is_dir()
    if path.is_dir():
        require_directory_fits(path, files.values())
    read_results, loaded_bytes = {}, 0
    for name, file in files.items():
        with reserve_memory(loaded_bytes):
            read_results[name] = read_file(
                file, settings, one_subnode=is_single_subnode, features=features, is_test=is_test
            )
        rows = read_results[name].partition.rows
        loaded_bytes += estimate_data_bytes(len(rows), rows.features.size, rows.features.itemsize)
    return read_results


def group_by_subnode(
    read_results: Mapping[str, ReadResult], settings: Data, one_subnode_per_file: bool = False
) -> dict[str, DataPartition]:
    """Regroup `read_results` by subnode id. With `one_subnode_per_file`, reject a file that has several ids."""
    partitions: dict[str, DataPartition] = {}
    for name, result in read_results.items():
        reference = next(iter(partitions.values()), result.partition)
        partition = result.partition if settings.is_isolated else _align_columns(reference, result.partition, settings)
        file_partitions = (
            {name: partition}
            if result.subnode_ids is None
            else {
                subnode_id: partition.select_rows(indices)
                for subnode_id, indices in group_indices_by_value(result.subnode_ids).items()
            }
        )
        repeated_ids = partitions.keys() & file_partitions.keys()
        if (one_subnode_per_file and len(file_partitions) > 1) or (repeated_ids and not settings.growing):
            raise CellfedError(
                f"{result.origin.path}: column {settings.subnode_by!r} must hold one value that no other file has"
            )
        partitions |= file_partitions | {
            key: concatenate_partitions([partitions[key], file_partitions[key]], settings) for key in repeated_ids
        }
    return partitions


def get_unique_subnode_id(subnode_ids: NDArray[np.str_] | None) -> str | None:
    """Return the id that all `subnode_ids` share, or None."""
    return str(subnode_ids[0]) if subnode_ids is not None and (subnode_ids == subnode_ids[0]).all() else None


def _assign_to_subnode(subnode_id: str, file_results: Mapping[str, ReadResult]) -> dict[str, DataPartition]:
    return {subnode_id: next(iter(file_results.values())).partition} if file_results else {}


def _read_test_files(path: Path | None, settings: Data, training: Sequence[ReadResult]) -> dict[str, ReadResult]:
    """Read the test files at `path` with the features of `training`, ignoring their other columns."""
    name_lists = [result.partition.feature_names for result in training]
    have_same_columns = len({get_required_columns(names, settings) for names in set(name_lists)}) == 1
    return (
        read_path(path, settings, is_test=True, features=merge_column_names(name_lists) if have_same_columns else ())
        if path
        else {}
    )


def _align_columns(reference: DataPartition, partition: DataPartition, settings: Data) -> DataPartition:
    names, expected = (sorted(map(normalize_name, partition.feature_names)) for partition in (partition, reference))
    is_permutation = (
        partition.feature_names != reference.feature_names and names == expected and len(set(names)) == len(names)
    )
    if not is_permutation or any(map(is_category, partition.feature_names)):
        return partition
    features = select_columns(partition.rows.features, partition.feature_names, reference.feature_names, settings)
    rows = replace(partition.rows, features=features)
    return replace(partition, rows=rows, feature_names=reference.feature_names, feature_units=reference.feature_units)
