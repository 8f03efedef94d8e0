"""Feature columns by name: one-hot categories, optional columns, and column alignment across subnodes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.table import is_pattern, normalize_name
from cellfed_core.data.readers.values import get_fill_value
from cellfed_core.data.shard import Shard
from cellfed_core.errors import CellfedError

CATEGORY_SEPARATOR = " == "
"""A text column becomes a one-hot column for each of its values, with a name such as `mode == LTE`."""
_ACCESS_POINT_PATTERN = re.compile(
    r"(w?ap|wifi|ble|beacon|mac|b?ssid|rssi?|gw|gateway)([\W_].+|\d.*)"
    r"|(.*[\W_])?([0-9a-f]{2}[:_-]){5}[0-9a-f]{2}([\W_].*)?"
)


def is_category(name: str) -> bool:
    """Return whether feature `name` is a one-hot column."""
    return CATEGORY_SEPARATOR in name


def get_source_column(name: str) -> str:
    """Return the file column from which feature `name` is derived."""
    return name.partition(CATEGORY_SEPARATOR)[0]


def parse_log_column(name: str) -> str | None:
    """Return x if `name` is `log(x)`, and otherwise None."""
    return name[4:-1] if name.startswith("log(") and name.endswith(")") else None


def is_target(name: str, settings: Data) -> bool:
    """Return whether feature `name` is derived from the past values of one of `settings.targets`."""
    column = normalize_name(get_source_column(parse_log_column(name) or name))
    return any(
        column == normalize_name(target) or fnmatchcase(column, normalize_name(target)) for target in settings.targets
    )


def is_access_point(name: str) -> bool:
    """Return whether column `name` identifies an access point, beacon or gateway."""
    return bool(_ACCESS_POINT_PATTERN.fullmatch(normalize_name(name)))


def is_optional_column(name: str, settings: Data) -> bool:
    """Return whether a subnode may omit column `name`, as for an unseen category or an undetected transmitter."""
    if is_category(name) or is_access_point(name):
        return True
    patterns = filter(is_pattern, settings.features)
    return get_fill_value(name, settings.missing) is not None and any(
        fnmatchcase(normalize_name(name), normalize_name(p)) for p in patterns
    )


def get_absent_column_value(name: str, settings: Data) -> float:
    """Return the fill value of the absent column `name`. NaN means unknown, which scaling maps to the mean."""
    fill = 0.0 if is_category(name) else get_fill_value(name, settings.missing)
    return np.nan if fill is None else fill


def merge_column_names(name_lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Return the union of `name_lists`, in the order and spelling of each name's first occurrence."""
    names = list(name_lists[0])
    seen_names = set(map(normalize_name, names))
    for other_names in dict.fromkeys(map(tuple, name_lists[1:])):
        names += [name for name in other_names if normalize_name(name) not in seen_names]
        seen_names.update(map(normalize_name, other_names))
    return tuple(names)


def find_column_indices(expected_names: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the index in `names` of each of `expected_names`, or -1.

    An exact match has priority, since h and H may be different columns.
    """
    index_by_name = {name: index for index, name in enumerate(names)}
    index_by_normalized_name = {normalize_name(name): index for name, index in index_by_name.items()}
    return [
        index_by_name[name] if name in index_by_name else index_by_normalized_name.get(normalize_name(name), -1)
        for name in expected_names
    ]


def get_required_columns(names: Sequence[str], settings: Data) -> frozenset[str]:
    """Return the normalized `names` that are not optional under `settings`."""
    return frozenset(normalize_name(name) for name in names if not is_optional_column(name, settings))


def select_columns(
    features: NDArray[Any], names: Sequence[str], expected_names: Sequence[str], settings: Data
) -> NDArray[Any]:
    """Return `features`, whose last axis has `names`, with the columns `expected_names` in that order.

    Absent columns are filled with `get_absent_column_value`.
    """
    if tuple(names) == tuple(expected_names):
        return features
    order = np.array(find_column_indices(expected_names, names))
    if (order < 0).all() and not all(map(is_category, expected_names)):
        raise CellfedError(f"the rows have none of the model's features, such as {expected_names[0]!r}")
    selected = np.ascontiguousarray(features[..., order], np.result_type(features, np.float32))
    selected[..., order < 0] = [
        get_absent_column_value(expected_names[index], settings) for index in np.flatnonzero(order < 0).tolist()
    ]
    return selected


def align_shard_columns(shard: Shard, names: Sequence[str], settings: Data) -> Shard:
    """Return `shard` with the federation's columns `names`, or unchanged if its required columns differ."""
    shard_names = shard.feature_names
    if (
        not shard_names
        or shard_names == tuple(names)
        or get_required_columns(shard_names, settings) != get_required_columns(names, settings)
    ):
        return shard
    training, validation, test = (
        replace(rows, features=select_columns(rows.features, shard_names, names, settings))
        for rows in (shard.training, shard.validation, shard.test)
    )
    units = (
        tuple(shard.feature_units[index] for index in find_column_indices(names, shard_names))
        if shard.feature_units
        else ()
    )
    return Shard(training, validation, test, tuple(names), units, shard.target_names)
