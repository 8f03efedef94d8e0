"""Reads a file in a trained model's input format, for prediction or evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.features import select_columns
from cellfed_core.data.partition import DataPartition
from cellfed_core.data.partition_source import drop_unlabelled_rows
from cellfed_core.data.readers.file_partitions import group_by_subnode, read_path
from cellfed_core.data.readers.file_reader import read_unlabelled_file
from cellfed_core.data.splitting.time_series import build_examples
from cellfed_core.data.validation.duplicate_labels import reject_near_duplicates
from cellfed_core.data.validation.outlier_rows import reject_outliers
from cellfed_core.errors import CellfedError


class PredictionInputs(NamedTuple):
    """The model inputs read from a file, with their row indices in it."""

    features: NDArray[Any]
    row_indices: NDArray[Any]
    """Each input's row index in the file. For a window, the index of its last row."""
    file_row_count: int


def read_features(settings: Data, path: Path, names: Sequence[str]) -> PredictionInputs:
    """Read the columns `names` of `path` in that order or, without `names`, the arrays in `data.features`."""
    result = read_unlabelled_file(path, settings, names)
    partition, row_count = result.partition, len(result.partition.rows)
    if settings.is_ordered:
        series = None if result.subnode_ids is None else np.unique(result.subnode_ids, return_inverse=True)[1]
        partition = build_examples(replace(partition, series=series), settings.model_copy(update={"horizon": 0}))
        if not len(partition.rows):
            raise CellfedError(
                f"{path} has no {settings.window} consecutive rows without a long gap, as a window needs"
            )
    return PredictionInputs(select_model_features(partition, names, settings), partition.rows.targets, row_count)


def read_labelled_partitions(settings: Data, path: Path, names: Sequence[str]) -> dict[str, DataPartition]:
    """Read the labelled rows of `path` with the features `names`, by subnode id or else by file name."""
    read_results = read_path(path, settings, is_test=True, features=names)
    reject_outliers(list(read_results.values()), settings)
    partitions = group_by_subnode(read_results, settings)
    reject_near_duplicates(partitions, "ids", settings)
    if settings.is_ordered:
        partitions = {name: build_examples(partition, settings) for name, partition in partitions.items()}
    partitions = {name: drop_unlabelled_rows(partition, settings) for name, partition in partitions.items()}
    non_empty = {name: partition for name, partition in partitions.items() if len(partition.rows)}
    if not non_empty:
        raise CellfedError(f"{path} has no {'whole window' if settings.window else 'row'} with a target")
    return non_empty


def select_model_features(partition: DataPartition, names: Sequence[str], settings: Data) -> NDArray[Any]:
    """Return the features of `partition` in the column order `names`, if both have column names."""
    if not names or not partition.feature_names:
        return partition.rows.features
    return select_columns(partition.rows.features, partition.feature_names, names, settings)
