"""Rejects an outlier with an error that names its file, line and column."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.features import is_category
from cellfed_core.data.partition import ReadResult
from cellfed_core.data.readers.values import build_cell_error, get_fill_value
from cellfed_core.data.validation.outliers import find_first_outlier
from cellfed_core.models.tasks import tasks

OUTLIER_HINT = 'correct it, name it in data.missing.marker, or keep it with data.scaling = "pooled"'


def reject_outliers(read_results: Sequence[ReadResult], settings: Data) -> None:
    """Raise CellfedError for the first outlier in `read_results`.

    Files with the same columns are checked together, since a single file may be nearly constant.
    """
    if settings.scaling not in ("auto", "subnode"):
        return
    results_by_columns = defaultdict(list)
    for result in read_results:
        partition = result.partition
        names = tuple(name for name in partition.feature_names if not is_category(name))
        results_by_columns[names or partition.rows.features.shape[1:], partition.rows.targets.shape[1:]].append(result)
    for group in results_by_columns.values():
        _reject_group_outliers(group, settings)


def _reject_group_outliers(read_results: Sequence[ReadResult], settings: Data) -> None:
    first, lengths = read_results[0].partition, [len(result.partition.rows) for result in read_results]
    file_indices = np.repeat(np.arange(len(read_results)), lengths)
    ids = [str(result.origin.path) if result.subnode_ids is None else result.subnode_ids for result in read_results]
    has_ids = any(result.subnode_ids is not None for result in read_results)
    subnode_ids = np.concatenate(list(map(np.broadcast_to, ids, lengths))) if has_ids else file_indices
    targets = np.concatenate([result.partition.rows.targets for result in read_results])
    labels = targets if tasks[settings.task].labels else None
    numeric_indices = [index for index, name in enumerate(first.feature_names) if not is_category(name)]
    names = [first.feature_names[index] for index in numeric_indices]
    units = (
        [first.feature_units[index] for index in numeric_indices] if first.feature_names else list(first.feature_units)
    )
    features = np.concatenate([_select_numeric_features(result) for result in read_results])
    column_sets = [(features, names, units, "features")]
    if labels is None:
        flat = targets.reshape(len(targets), -1)
        target_units = [] if flat.shape[1] <= 8 else [0] * flat.shape[1]
        column_sets.append((flat, list(first.target_names), target_units, "targets"))
    for values, column_names, column_units, role in column_sets:
        if values.shape[1] and (cell := find_first_outlier(values, column_units, subnode_ids, labels)):
            row, column = cell
            name, value = column_names[column] if column_names else role, float(values[row, column])
            if role == "features" and value == get_fill_value(name, settings.missing):
                continue
            problem = f"{value:.12g} lies far outside all other values; {OUTLIER_HINT}"
            raise build_cell_error(
                read_results[file_indices[row]].origin, row - sum(lengths[: file_indices[row]]), name, problem
            )


def _select_numeric_features(result: ReadResult) -> NDArray[Any]:
    features, names = result.partition.rows.features, result.partition.feature_names
    if any(map(is_category, names)):
        return features[:, [not is_category(name) for name in names]]
    return features.reshape(len(features), -1)
