"""Reads the key columns: ids, labels, categories, groups and a predefined split."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.seeds import derive_seed
from cellfed_core.config.schema.data import ROW_ORDER, Data
from cellfed_core.data.columns.coordinates import find_coordinate_pairs, is_secondary_position
from cellfed_core.data.partition import TEST, UNASSIGNED, VALIDATION, DataPartition
from cellfed_core.data.readers.table import (
    MAX_TEXT_CHARACTERS,
    MISSING_WORDS,
    ColumnFinder,
    Table,
    normalize_name,
    split_words,
)
from cellfed_core.data.readers.times import find_time_column, read_times
from cellfed_core.data.readers.values import NotNumbersError, build_cell_error
from cellfed_core.errors import CellfedError

# Training rows stay UNASSIGNED, so that validation rows can be drawn from them if none are predefined.
PART_BY_LABEL = {
    **dict.fromkeys(("train", "training", "trn", "tr"), UNASSIGNED),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "tst", "te", "eval", "evaluation", "holdout"), TEST),
}
MAX_LEVELS_WITH_UNITS = 12
_DECORATED_NUMBER = re.compile(r"[-+\u2212(<>~$]?\d[\d.,]* ?[^\W\d]*[-)%\u00b0]?[CF]?(/s|/h)?")
_ACCOUNTING_NEGATIVE = re.compile(r"\(\d[\d.,]*\)|\d[\d.,]*-")


def add_row_keys(partition: DataPartition, table: Table, settings: Data, target_names: Sequence[str]) -> DataPartition:
    """Return `partition` with the groups, parts and times of `table` that determine its split.

    If `settings` names no such columns, add the coordinate and time columns for leak detection.
    """
    finder = ColumnFinder(table)
    if settings.keep_together:
        group_columns = [finder.find_column(name) for name in settings.keep_together]
        partition = replace(partition, groups=compute_group_hashes(table, group_columns))
    if settings.split_by:
        partition = replace(partition, parts=read_predefined_parts(table, finder.find_column(settings.split_by)))
    if settings.replay_by:
        periods = read_times(table, [finder.find_column(settings.replay_by)], settings.day_first, allows_months=True)
        partition = replace(partition, rows=replace(partition.rows, periods=periods))
    if settings.is_ordered:
        names = find_time_columns(table, settings)
        times = read_times(table, names, settings.day_first) if names else np.arange(len(partition.rows), dtype=float)
        partition = replace(partition, times=times)
    if settings.split == "auto" and settings.is_split_random:
        reserved_names = {*target_names, *finder.find_matches(settings.replay_by or "")}
        non_target_names = [name for name in table.names if name not in reserved_names]
        with suppress(CellfedError):
            for pair in [
                pair for pair in find_coordinate_pairs(non_target_names) if not is_secondary_position(pair[0])
            ][:1]:
                partition = replace(partition, position_hashes={" and ".join(pair): compute_group_hashes(table, pair)})
        with suppress(CellfedError):  # An error in an unused column must not stop the run.
            if time_match := find_time_column(table, non_target_names, settings.day_first):
                partition = replace(partition, time_columns={" and ".join(time_match[0]): time_match[1]})
    return partition


def find_time_columns(table: Table, settings: Data) -> list[str]:
    """Return the columns of `table` that order its rows; an empty list means file order.

    With `settings.window` and no `order_by`, the time column is detected.
    """
    finder = ColumnFinder(table)
    if settings.order_by == [ROW_ORDER] and not finder.find_matches(ROW_ORDER):
        return []
    if settings.window and not settings.order_by:
        targets = {name for pattern in settings.targets for name in finder.find_matches(pattern)}
        time_match = find_time_column(table, [name for name in table.names if name not in targets], settings.day_first)
        return time_match[0] if time_match else []
    return [finder.find_column(name) for name in settings.order_by]


def read_validated_texts(table: Table, name: str, allow_missing: bool = False) -> NDArray[np.str_]:
    """Read column `name` of `table` as text. Reject overlong values, and empty ones unless `allow_missing`."""
    texts = table.read_texts(name)
    if not allow_missing and len(empty_rows := np.flatnonzero(texts == "")):
        raise build_cell_error(table, int(empty_rows[0]), name, "the value is missing")
    if len(overlong_rows := np.flatnonzero(np.strings.str_len(texts) > MAX_TEXT_CHARACTERS)):
        raise build_cell_error(
            table, int(overlong_rows[0]), name, f"an id or a label may have {MAX_TEXT_CHARACTERS} characters"
        )
    return texts


def read_typed_columns(
    table: Table, names: Sequence[str], categories: Collection[str], quantities: Collection[str]
) -> tuple[dict[str, NDArray[Any]], dict[str, NDArray[np.str_]]]:
    """Read the columns `names` of `table`, and return the numeric and the text columns separately.

    `categories` are always text. A non-number in `quantities`, or in a mostly numeric column, is an error.
    """
    numeric = [name for name in dict.fromkeys(names) if name not in categories]
    while True:
        try:
            # Parse all numeric columns in one call, since any of them may determine the decimal mark.
            numbers = dict(zip(numeric, table.read_numbers(numeric), strict=True))
            break
        except NotNumbersError as error:
            if error.column in quantities or not is_text_column(table, error):
                raise
            numeric.remove(error.column)
    return numbers, {
        name: clear_missing_words(read_validated_texts(table, name, True)) for name in names if name not in numbers
    }


def is_text_column(table: Table, error: NotNumbersError) -> bool:
    """Return whether the column that raised `error` is text, not numbers with a typo or a unit."""
    if error.numeric_fraction > 0.5:
        return False
    try:
        values = np.unique(table.read_texts(error.column)).tolist()
    except CellfedError:
        return False
    decorated_count = sum(bool(_DECORATED_NUMBER.fullmatch(value)) for value in values)
    max_levels = 0 if any(map(_ACCOUNTING_NEGATIVE.fullmatch, values)) else MAX_LEVELS_WITH_UNITS
    return decorated_count <= max(max_levels, 0.9 * sum(value.lower() not in MISSING_WORDS for value in values))


def build_part_mapping(column: str) -> dict[str, int]:
    """Map the values of the split `column` to parts. A column such as `is_test` or `train` may be boolean."""
    named_parts = {PART_BY_LABEL[word] for word in split_words(column) if word in PART_BY_LABEL}
    if named_parts not in ({TEST}, {UNASSIGNED}):
        return PART_BY_LABEL
    true_part, false_part = (TEST, UNASSIGNED) if TEST in named_parts else (UNASSIGNED, TEST)
    return (
        PART_BY_LABEL | dict.fromkeys(("1", "true", "yes"), true_part) | dict.fromkeys(("0", "false", "no"), false_part)
    )


def read_predefined_parts(table: Table, name: str) -> NDArray[Any]:
    """Return each row's part, as column `name` of `table` defines it."""
    words, first_rows, codes = np.unique(read_validated_texts(table, name), return_index=True, return_inverse=True)
    parts = np.array([build_part_mapping(name).get(normalize_name(word), -1) for word in words.tolist()])
    if (parts < 0).any():
        row = int(first_rows[parts < 0].min())
        raise build_cell_error(table, row, name, f"{str(words[codes[row]])!r:.60} is not train, validation or test")
    return np.asarray(parts[codes])


def compute_group_hashes(table: Table, names: Sequence[str]) -> NDArray[np.uint64]:
    """Hash each row's values in the columns `names`. Equal numbers hash equally in any file and format."""
    hashes = []
    for column_index, name in enumerate(names):
        texts, first_rows, codes = np.unique(read_validated_texts(table, name), return_index=True, return_inverse=True)
        keys = texts.tolist()
        with suppress(CellfedError):
            keys = list(map(_format_group_key, keys, table.read_numbers([name])[0].ravel()[first_rows].tolist()))
        hashes.append(np.array([derive_seed(column_index, key) for key in keys], dtype=np.uint64)[codes])
    return np.asarray(np.sum(hashes, axis=0, dtype=np.uint64))


def _format_group_key(text: str, number: float) -> str:
    # A float would round a long id, and a spreadsheet rounds the last digits of a fraction.
    return text if abs(number) >= 2**53 else str(int(number)) if number % 1 == 0 else f"{number:.13g}"


def clear_missing_words(texts: NDArray[np.str_]) -> NDArray[np.str_]:
    """Return `texts` with each of MISSING_WORDS replaced by an empty string."""
    values, codes = np.unique(texts, return_inverse=True)
    return np.array(["" if value.lower() in MISSING_WORDS else value for value in values.tolist()], str)[codes]
