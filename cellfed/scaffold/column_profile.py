"""Reads every column of the data, as numbers where possible."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed.scaffold.column_names import QUANTITY_WORDS, has_word
from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.features import find_column_indices, is_access_point, is_target, merge_column_names
from cellfed_core.data.readers.files import find_data_files, open_table
from cellfed_core.data.readers.npz_table import to_text_array
from cellfed_core.data.readers.row_keys import clear_missing_words, find_time_columns, is_text_column
from cellfed_core.data.readers.table import Table
from cellfed_core.data.readers.times import find_time_column, read_times, select_time_column
from cellfed_core.data.readers.values import NotNumbersError
from cellfed_core.errors import CellfedError

MAX_TYPOS = 5
MIN_READING_DBM = -130


@dataclass
class TableProfile:
    """The columns of the concatenated files, with the training files first."""

    path: Path
    names: Sequence[str] = ()
    numbers: dict[str, NDArray[Any]] = field(default_factory=dict)
    texts: dict[str, NDArray[np.str_]] = field(default_factory=dict)
    parse_errors: dict[str, CellfedError] = field(default_factory=dict)
    """The parse error of each column that is numeric except for a few cells. Raised only if the column is used."""
    partial_columns: set[str] = field(default_factory=set)
    """The columns that some files lack."""
    time_names: list[str] = field(default_factory=list)
    times: NDArray[Any] | None = None
    file_indices: NDArray[Any] = field(default_factory=lambda: np.empty(0, int))
    """The file index of each row."""
    training_rows: int = 0

    def get_column(self, name: str) -> NDArray[Any]:
        """Return the training rows of column `name`."""
        return (self.numbers[name] if name in self.numbers else self.texts[name])[: self.training_rows]

    def is_scalar(self, name: str) -> bool:
        """Return whether column `name` has one number per row."""
        return name in self.numbers and self.numbers[name].ndim == 1

    def is_discrete(self, name: str) -> bool:
        """Return whether column `name` contains text or integers."""
        return name in self.texts or (self.is_scalar(name) and not (self.get_present_values(name) % 1.0).any())

    def is_transmitter(self, name: str) -> bool:
        """Return whether `name` denotes an access point, or names no quantity and contains integer powers in dBm."""
        if is_access_point(name) or not self.is_scalar(name) or has_word(name, QUANTITY_WORDS):
            return is_access_point(name)
        readings = (values := self.get_present_values(name))[(values != 0) & (values != 100)]
        # the minimum of `readings` may be a missing-value marker
        readings = readings[(readings > MIN_READING_DBM) | (readings != readings.min(initial=0))]
        is_dbm = readings.size > 0 and MIN_READING_DBM < readings.min() < -40 and readings.max() < -10
        return self.is_discrete(name) and bool(is_dbm)

    def get_subnode_indices(self, subnode_column: str | None) -> NDArray[np.intp]:
        """Return each training row's subnode index: by `subnode_column`, or by file if it is None."""
        return self.compute_group_codes([subnode_column]) if subnode_column else self.file_indices[: self.training_rows]

    def is_array(self, name: str) -> bool:
        return self.get_column(name).ndim > 1

    def is_complete(self, name: str) -> bool:
        """Return whether column `name` is not an array and has a value in every training row."""
        return not self.is_array(name) and len(self.get_present_values(name)) == self.training_rows

    def get_presence_mask(self, name: str) -> NDArray[np.bool_]:
        """Return a mask of the training rows in which column `name` has a value."""
        return np.asarray(self.get_column(name) != "" if name in self.texts else np.isfinite(self.get_column(name)))

    def get_present_values(self, name: str) -> NDArray[Any]:
        """Return the non-missing training values of column `name`."""
        return self.get_column(name)[self.get_presence_mask(name)]

    def count_distinct(self, name: str) -> int:
        """Return the number of distinct non-missing training values of column `name`."""
        return len(np.unique(self.get_present_values(name)))

    def compute_group_codes(self, names: Sequence[str]) -> NDArray[np.intp]:
        """Return an integer per training row, equal for rows that agree in all columns `names`."""
        codes = np.zeros(self.training_rows, np.intp)
        for column in (column for name in names for column in self.get_column(name).reshape(len(codes), -1).T):
            levels = np.unique(column, return_inverse=True)[1]
            codes = np.unique(codes * len(codes) + levels, return_inverse=True)[1]
        return codes

    def count_groups(self, names: Sequence[str]) -> int:
        """Return the number of distinct value combinations in the columns `names`."""
        return int(self.compute_group_codes(names).max()) + 1


def profile_files(path: Path, settings: Data, excluded: Path | None = None) -> list[TableProfile]:
    """Profile the file `path`, or each data file in the directory `path` except `excluded`."""
    files = find_data_files(path, excluded).values() if path.is_dir() else [path]
    return [_profile_file(file, settings) for file in files]


def merge_profiles(training: Sequence[TableProfile], tests: Sequence[TableProfile] = ()) -> TableProfile:
    """Concatenate the columns of `training`. The rows of `tests` follow, since their missing values need a fill too."""
    parts, names = [*training, *tests], list(merge_column_names([part.names for part in training]))
    row_counts = [part.training_rows for part in training]
    merged = TableProfile(training[0].path, names, training_rows=sum(row_counts))
    merged.file_indices = np.repeat(np.arange(len(training)), row_counts)
    times = [part.times for part in training if part.times is not None and part.time_names == training[0].time_names]
    if len(times) == len(training):
        merged.time_names, merged.times = training[0].time_names, np.concatenate(times)
    for name, *indices in zip(names, *(find_column_indices(names, part.names) for part in parts), strict=True):
        local_names = {
            part_index: parts[part_index].names[index] for part_index, index in enumerate(indices) if index >= 0
        }
        _merge_column(merged, name, parts, local_names)
    return merged


def _merge_column(merged: TableProfile, name: str, parts: Sequence[TableProfile], local_names: dict[int, str]) -> None:
    """Merge column `name`, as text if it is text in any part. `local_names` maps part indices to its spelling."""
    if len(local_names) < len(parts):
        merged.partial_columns.add(name)
    if errors := [
        error
        for part_index, local_name in local_names.items()
        if (error := parts[part_index].parse_errors.get(local_name))
    ]:
        merged.parse_errors[name] = errors[0]
    columns = {part_index: parts[part_index].get_column(local_name) for part_index, local_name in local_names.items()}
    shape = columns[min(columns)].shape[1:]
    columns = {part_index: values for part_index, values in columns.items() if values.shape[1:] == shape}
    if is_text := any(values.dtype.kind == "U" for values in columns.values()):
        columns = {part_index: to_text_array(values, name) for part_index, values in columns.items()}
    missing_fills = [np.broadcast_to("" if is_text else np.nan, (part.training_rows, *shape)) for part in parts]
    segments = [columns.get(part_index, missing_fill) for part_index, missing_fill in enumerate(missing_fills)]
    (merged.texts if is_text else merged.numbers)[name] = (
        segments[0] if len(segments) == 1 else np.concatenate(segments)
    )


def _profile_file(path: Path, settings: Data) -> TableProfile:
    profile = TableProfile(path)
    with open_table(path, settings, settings.targets) as table:
        _read_columns(table, profile)
        profile.names = [name for name in table.names if name in profile.numbers or name in profile.texts]
        profile.training_rows = len(next(iter((profile.numbers | profile.texts).values()), ()))
        if not profile.training_rows:
            raise CellfedError(f"{path} has no rows")
        profile.time_names, profile.times = _find_times(table, profile, settings)
    return profile


def _read_columns(table: Table, profile: TableProfile) -> None:
    numeric = list(table.names)
    while True:
        try:
            profile.numbers = dict(zip(numeric, table.read_numbers(numeric), strict=True))
            return
        except NotNumbersError as error:
            numeric.remove(name := error.column)
            with suppress(CellfedError):  # an archive may contain scalars in addition to columns
                profile.texts[name] = clear_missing_words(table.read_texts(name))
                non_numeric_values = [
                    text for text in np.unique(profile.texts[name]).tolist() if any(map(str.isalpha, text))
                ]
                is_code = (
                    len(non_numeric_values) > MAX_TYPOS and error.numeric_fraction > 0 and not is_access_point(name)
                )
                if not is_text_column(table, error) and not is_code:
                    profile.parse_errors[name] = error


def _find_times(table: Table, profile: TableProfile, settings: Data) -> tuple[list[str], Any]:
    if settings.order_by:
        if names := find_time_columns(table, settings):
            return names, read_times(table, names, settings.day_first)
        return settings.order_by, np.arange(profile.training_rows)
    non_target_names = [name for name in profile.names if not is_target(name, settings)]
    texts = {
        name: values for name, values in profile.texts.items() if name in non_target_names and values[0][:1].isdigit()
    }
    high_cardinality_names = [
        name for name, values in texts.items() if len(np.unique(values)) > min(20, len(values) / 2)
    ]
    return (
        find_time_column(table, non_target_names, settings.day_first)
        or select_time_column(table, high_cardinality_names, settings.day_first)
        or ([], None)
    )
