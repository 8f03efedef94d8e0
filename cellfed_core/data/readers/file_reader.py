"""Reads one file into rows, with the column roles that the [data] section defines."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.seeds import derive_seed
from cellfed_core.config.schema.data import ROW_ORDER, Data
from cellfed_core.data.columns.features import (
    CATEGORY_SEPARATOR,
    get_source_column,
    is_category,
    is_optional_column,
    parse_log_column,
)
from cellfed_core.data.datasets.beams import compute_beam_gains_db, label_best_beams
from cellfed_core.data.partition import DataPartition, ReadResult
from cellfed_core.data.readers.files import open_table
from cellfed_core.data.readers.row_keys import add_row_keys, find_time_columns, read_typed_columns, read_validated_texts
from cellfed_core.data.readers.table import ColumnFinder, Table, is_pattern, normalize_name
from cellfed_core.data.readers.values import Columns, FileOrigin, validate_features, validate_targets
from cellfed_core.data.sample_weights import read_sample_weights
from cellfed_core.data.shard import Rows
from cellfed_core.data.splitting.partitioning import group_indices_by_value
from cellfed_core.errors import CellfedError
from cellfed_core.models.tasks import tasks

MAX_CATEGORIES = 256


def read_file(
    path: Path, settings: Data, *, one_subnode: bool = False, features: Sequence[str] = (), is_test: bool = False
) -> ReadResult:
    """Read the labelled rows of `path` under `settings`.

    With `one_subnode`, the `subnode_by` column is optional, and with `is_test`, the weight column. `features` names a
    trained model's columns, and overrides `settings.features`.
    """
    with _open_labelled_table(path, settings) as table:
        return _read_table(table, settings, one_subnode, features, is_test)


def read_file_by_subnode(path: Path, settings: Data) -> dict[str, ReadResult]:
    """Parse the rows of each `subnode_by` value as a separate file, so that no format is inferred across subnodes."""
    with _open_labelled_table(path, settings) as table:
        subnode_ids = _read_subnode_ids(table, settings, one_subnode=False)
        if subnode_ids is None or not len(subnode_ids):
            raise CellfedError(f"{path} has no rows")
        indices = group_indices_by_value(subnode_ids)
        return {
            name: replace(_read_table(subset, settings, one_subnode=False, features=()), subnode_ids=subnode_ids[rows])
            for (name, rows), subset in zip(indices.items(), table.split_rows(list(indices.values())), strict=True)
        }


def _open_labelled_table(path: Path, settings: Data) -> AbstractContextManager[Table]:
    if not settings.targets and not settings.beam_powers:
        raise CellfedError("data.targets must name the columns to predict")
    return open_table(path, settings, settings.targets)


def _read_table(
    table: Table, settings: Data, one_subnode: bool, features: Sequence[str], is_test: bool = False
) -> ReadResult:
    finder = ColumnFinder(table)
    target_names, power_names = (_match_columns(finder, names) for names in (settings.targets, settings.beam_powers))
    has_labels = tasks[settings.task].labels
    if has_labels and len(target_names) > 1:
        raise CellfedError(f"task {settings.task!r} takes one column of labels, not {len(target_names)}")
    subnode_ids = _read_subnode_ids(table, settings, one_subnode)
    if settings.missing and not features:
        # A misspelt name would leave its missing-value markers in the rows.
        for pattern in settings.missing.named_columns:
            if not is_optional_column(pattern, settings):
                finder.require_matches(pattern)

    partition, numbers = _read_features(table, settings, features, target_names, power_names)

    beam_powers = {name: numbers[name] for name in power_names}
    gains_db = compute_beam_gains_db(beam_powers, settings, table) if power_names else None
    if not has_labels:
        targets: NDArray[Any] = validate_targets({name: numbers[name] for name in target_names}, table, settings)
    elif target_names:
        targets = read_validated_texts(table, target_names[0], allow_missing=settings.skips_missing_targets)
    if gains_db is not None:
        targets, gains_db = label_best_beams(gains_db, targets if target_names else None, table)
    weights = read_sample_weights(table, settings.weight_column, is_required=not is_test)
    rows = Rows(partition.rows.features, targets, gains_db, weights=weights)
    has_target_names = has_labels or targets.shape[1] == len(target_names)
    partition = replace(partition, rows=rows, target_names=tuple(target_names) if has_target_names else ())
    origin = FileOrigin(table.path, table.locate_row)
    return ReadResult(add_row_keys(partition, table, settings, target_names), subnode_ids, origin)


def read_unlabelled_file(path: Path, settings: Data, features: Sequence[str]) -> ReadResult:
    """Read the columns `features` of `path` for prediction. Each row's target is its index."""
    expected = [name for name in features if not is_optional_column(name, settings) and not parse_log_column(name)]
    with open_table(path, settings, expected) as table:
        partition, _ = _read_features(table, settings, features, (), ())
        if not settings.is_ordered:
            return ReadResult(partition, None, table)
        finder = ColumnFinder(table)
        present_columns = {
            key: [name for name in getattr(settings, key) if finder.find_matches(name)]
            for key in ("order_by", "keep_together")
        }
        present_columns["order_by"] = present_columns["order_by"] or [ROW_ORDER]
        key_settings = settings.model_copy(update={**present_columns, "split_by": None, "replay_by": None})
        partition = add_row_keys(partition, table, key_settings, ())
        return ReadResult(partition, _read_subnode_ids(table, settings, one_subnode=True), table)


def find_feature_columns(table: Table, settings: Data) -> dict[str, int]:
    """Map each feature column of `table` to its unit id. For a forecast, the targets are features too."""
    finder = ColumnFinder(table)
    reserved_patterns = [*settings.targets, *settings.beam_powers, settings.subnode_by or "", settings.split_by or ""]
    reserved_patterns += [settings.weight_column or "", settings.replay_by or ""]
    reserved_patterns += [*find_time_columns(table, settings), *([] if settings.features else settings.keep_together)]
    reserved_columns = {name for pattern in reserved_patterns for name in finder.find_matches(pattern)}
    units: dict[str, int] = {}
    for unit, pattern in enumerate(settings.features):
        if (column := parse_log_column(pattern)) and not finder.find_matches(pattern):
            if (name := finder.find_column(column)) not in reserved_columns:
                units.setdefault(name, unit)
            continue
        is_absent = (
            not is_pattern(pattern) and is_optional_column(pattern, settings) and not finder.find_matches(pattern)
        )
        for name in () if is_absent else finder.require_matches(pattern, reserved_columns):
            units.setdefault(name, unit)
    remaining_columns = (
        [] if settings.features else [finder.find_column(name) for name in table.names if name not in reserved_columns]
    )
    for name in (*remaining_columns, *(_match_columns(finder, settings.targets) if settings.is_forecasting else ())):
        units.setdefault(name, _derive_unit_id(name))
    if not units:
        raise CellfedError(f"{table.path} has no column left to be a feature")
    return units


def _match_columns(finder: ColumnFinder, patterns: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for pattern in patterns for name in finder.require_matches(pattern)))


def _derive_unit_id(name: str) -> int:
    """Return a unit id that depends only on the column `name`, and so is the same in every file."""
    return 2**16 + derive_seed(0, name) % 2**31


def _read_subnode_ids(table: Table, settings: Data, one_subnode: bool) -> NDArray[np.str_] | None:
    finder = ColumnFinder(table)
    if not settings.subnode_by or (one_subnode and not finder.find_matches(settings.subnode_by)):
        return None
    return read_validated_texts(table, finder.find_column(settings.subnode_by))


def _find_model_columns(table: Table, settings: Data, features: Sequence[str]) -> dict[str, int]:
    finder, present_columns = ColumnFinder(table), set(map(normalize_name, table.names))
    columns = dict.fromkeys(
        name if normalize_name(name) in present_columns else parse_log_column(name) or name
        for name in map(get_source_column, features)
    )
    selected_columns = [
        name for name in columns if normalize_name(name) in present_columns or not is_optional_column(name, settings)
    ]
    return {finder.find_column(name): _derive_unit_id(name) for name in selected_columns or columns}


def _read_features(
    table: Table, settings: Data, model_features: Sequence[str], target_names: Sequence[str], power_names: Sequence[str]
) -> tuple[DataPartition, Columns]:
    """Return the features and all numeric columns. Targets and powers are parsed too, to infer the decimal mark."""
    finder = ColumnFinder(table)
    if model_features:
        units = _find_model_columns(table, settings, model_features)
    else:
        units = find_feature_columns(table, settings)
    if (overlapping := [name for name in target_names if name in units]) and not settings.is_forecasting:
        raise CellfedError(f"column {overlapping[0]!r} is both a feature and a target")
    patterns = [*settings.categories, *(get_source_column(name) for name in model_features if is_category(name))]
    category_columns = [name for pattern in dict.fromkeys(patterns) for name in finder.find_matches(pattern)]
    labels = target_names if target_names and tasks[settings.task].labels else ()
    numeric_targets = [*(() if labels else target_names), *power_names]
    numbers, texts = read_typed_columns(
        table, [*units, *numeric_targets], [*category_columns, *labels], numeric_targets
    )
    if settings.is_isolated:
        _require_fixed_header(table, list(units), numbers, category_columns)
    columns: dict[str, NDArray[Any]] = {}
    column_units = []
    for name, unit in units.items():
        if name in numbers:
            encoded_columns = {name: numbers[name]}
        else:
            encoded_columns = _encode_one_hot(table, name, texts[name], name in category_columns)
        columns |= encoded_columns
        column_count = sum(math.prod(values.shape[1:]) for values in encoded_columns.values())
        column_units += [unit if name in numbers else _derive_unit_id(normalize_name(name))] * column_count
    if not columns:
        raise CellfedError(f"{table.path} has no value in any feature column")
    features = validate_features(columns, settings, table)
    names = tuple(columns) if all(values.ndim == 1 for values in columns.values()) else ()
    for name in model_features or settings.features:
        if (column := parse_log_column(name)) and not finder.find_matches(name) and finder.find_column(column) in names:
            values = features[:, names.index(finder.find_column(column))]
            features = np.c_[features, np.sign(values) * np.log1p(np.abs(values))]
            names, column_units = (*names, name), [*column_units, _derive_unit_id(name)]
    return DataPartition(Rows(features, np.arange(len(features))), names, tuple(column_units)), numbers


def _require_fixed_header(table: Table, features: Sequence[str], numbers: Columns, categories: Sequence[str]) -> None:
    """Reject `features` whose values would affect the column names that are sent to the central node."""
    prefix = f"{table.path}: under privacy.epsilon,"
    for name in features:
        if is_category(name):
            raise CellfedError(f"{prefix} the column name {name!r} cannot contain {CATEGORY_SEPARATOR!r}; rename it")
        if name not in numbers and name not in categories:
            raise CellfedError(f"{prefix} the rows cannot determine that {name!r} is text; list it in data.categories")
        if name in numbers and numbers[name].ndim > 1 and set(categories).intersection(features):
            raise CellfedError(f"{prefix} data.categories cannot be combined with the array column {name!r}")


def _encode_one_hot(table: Table, name: str, texts: NDArray[np.str_], is_declared: bool) -> dict[str, NDArray[Any]]:
    """One-hot encode `texts`. A row with an empty value is 0 in every column."""
    values, codes = np.unique(texts, return_inverse=True)
    if len(values) > MAX_CATEGORIES or (not is_declared and len(values) > max(20, len(texts) / 2)):
        raise CellfedError(
            f"{table.path}, column {name!r}: text such as {str(values[-1])!r:.60} has {len(values)} different values, "
            "too many for categories; list the features without it in data.features "
            "or, if it is a time, set data.order_by"
        )
    return {f"{name}{CATEGORY_SEPARATOR}{value}": codes == code for code, value in enumerate(values.tolist()) if value}
