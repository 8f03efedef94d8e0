"""Builds each subnode's partition from in-memory arrays."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from cellfed_core.config.schema.data import ROW_ORDER, Data
from cellfed_core.data.partition import DataPartition, ReadResult, merge_test_partitions
from cellfed_core.data.readers.npz_table import ArrayTable, to_numeric_array, to_text_array
from cellfed_core.data.readers.row_keys import add_row_keys
from cellfed_core.data.readers.table import normalize_name
from cellfed_core.data.readers.values import validate_features, validate_targets
from cellfed_core.data.sample_weights import DEFAULT_WEIGHT_COLUMN, read_sample_weights
from cellfed_core.data.shard import Rows
from cellfed_core.data.validation.outlier_rows import reject_outliers
from cellfed_core.errors import CellfedError, escape_unprintable
from cellfed_core.models.tasks import tasks

SubnodeArrays: TypeAlias = Mapping[Any, Sequence[Any]]
"""Subnode id to (features, targets), with rows on axis 0. An optional third item maps column names to values."""


def build_array_partitions(data: SubnodeArrays, test_data: SubnodeArrays, settings: Data) -> dict[str, DataPartition]:
    """Validate the arrays in `data` and `test_data` under `settings`, and return partitions by subnode id."""
    if not data:
        raise CellfedError("the data has no subnodes")
    if settings.partition:
        raise CellfedError("data.partition applies to a file, not to arrays per subnode")
    if settings.test_path:
        raise CellfedError("data.test_path applies to files; give the arrays to test on as test_data")
    test_settings = settings.model_copy(
        update={"split_by": None, "keep_together": settings.keep_together if settings.window else []}
    )
    read_results = {
        str(name): _read_arrays(str(name), arrays, settings, is_test=False) for name, arrays in data.items()
    }
    test_results = {
        str(name): _read_arrays(str(name), arrays, test_settings, is_test=True) for name, arrays in test_data.items()
    }
    if len(read_results) < len(data) or len(test_results) < len(test_data):
        raise CellfedError("two subnodes have the same id after conversion to a string")
    reject_outliers([*read_results.values(), *test_results.values()], settings)
    partitions, test_partitions = (
        {name: result.partition for name, result in results.items()} for results in (read_results, test_results)
    )
    _warn_about_unused_columns([*data.values(), *test_data.values()], list(partitions.values()), settings)
    return merge_test_partitions(partitions, test_partitions, settings, "test_data")


def _warn_about_unused_columns(
    entries: Sequence[Sequence[Any]], partitions: Sequence[DataPartition], settings: Data
) -> None:
    """Warn about extra columns in `entries` that neither a setting nor leak detection uses."""
    used_columns = [*settings.keep_together, *settings.order_by, settings.split_by or "", settings.replay_by or ""]
    used_columns += [settings.weight_column or DEFAULT_WEIGHT_COLUMN]
    used_columns += [
        name
        for partition in partitions
        for key in (*partition.position_hashes, *partition.time_columns)
        for name in key.split(" and ")
    ]
    provided_columns = {str(name) for arrays in entries for columns in arrays[2:] for name in dict(columns)}
    used_names = set(map(normalize_name, used_columns))
    if unused_columns := sorted(name for name in provided_columns if normalize_name(name) not in used_names):
        logging.getLogger("cellfed").warning(
            "Unused columns beside the arrays: %s. Only %r and the columns named in data.weight_column, "
            "data.keep_together, data.order_by or data.split_by are read.",
            escape_unprintable(", ".join(map(repr, unused_columns))),
            settings.weight_column or DEFAULT_WEIGHT_COLUMN,
        )


def _read_arrays(subnode: str, arrays: Sequence[Any], settings: Data, is_test: bool) -> ReadResult:
    source_name = f"the test data of subnode {subnode!r}" if is_test else f"subnode {subnode!r}"
    try:
        features, targets = (np.atleast_1d(np.asarray(array)) for array in arrays[:2])
        columns = {
            str(name): np.atleast_1d(values)
            for extra_columns in arrays[2:]
            for name, values in dict(extra_columns).items()
        }
    except (ValueError, TypeError, RuntimeError) as error:
        raise CellfedError(f"{source_name} must be a pair of arrays, (features, targets): {error}") from None
    for array_name, values in (("targets", targets), *((repr(name), values) for name, values in columns.items())):
        if len(features) != len(values):
            raise CellfedError(f"{source_name} has {len(features)} rows of features but {len(values)} of {array_name}")
    required_names = [
        *settings.keep_together,
        *filter(None, [settings.split_by, settings.replay_by, None if is_test else settings.weight_column]),
        *(n for n in settings.order_by if n != ROW_ORDER),
    ]
    if required_names and not columns:
        raise CellfedError(
            f"{source_name} has no column {required_names[0]!r}; give it as (features, "
            f"targets, {{{required_names[0]!r}: values}})"
        )

    table = ArrayTable(Path(source_name), columns)
    features = validate_features(
        {"features": to_numeric_array(features, f"the features of {source_name}")}, settings, table
    )
    if not tasks[settings.task].labels:
        targets = validate_targets(
            {"targets": to_numeric_array(targets, f"the targets of {source_name}")}, table, settings
        )
    elif (
        "" in (targets := to_text_array(targets, f"the labels of {source_name}")) and not settings.skips_missing_targets
    ):
        raise CellfedError(f"{source_name}, index {np.argmax(targets == '')}: the label is missing")
    weights = read_sample_weights(
        table, settings.weight_column or DEFAULT_WEIGHT_COLUMN, is_required=bool(settings.weight_column) and not is_test
    )
    # The values of an image or a sequence share a unit; the columns of a matrix may not.
    partition = DataPartition(
        Rows(features, targets, weights=weights), feature_units=(0,) * features[0].size if features.ndim > 2 else ()
    )
    if settings.window and features.ndim == 2:  # Named columns keep separate scales within a window.
        column_indices = tuple(range(features.shape[1]))
        feature_names = tuple(f"column {index + 1}" for index in column_indices)
        partition = replace(partition, feature_names=feature_names, feature_units=column_indices)
    return ReadResult(add_row_keys(partition, table, settings, ()), None, table)
