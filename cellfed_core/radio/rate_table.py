"""A user's table of measured rates, which replaces the link model."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.files import open_table
from cellfed_core.data.readers.table import ColumnFinder, Table, normalize_name
from cellfed_core.data.readers.values import build_cell_error
from cellfed_core.errors import CellfedError
from cellfed_core.radio.keyed_random import Floats
from cellfed_core.radio.subnode_ids import IdColumn
from cellfed_core.radio.tables import get_first_row, strip_data_hint

_UNITS = {"bps": 1.0, "kbps": 1e3, "mbps": 1e6, "gbps": 1e9}
_HEADINGS = {
    **{f"{link}_{unit}": (f"{link}_bps", scale) for link in ("uplink", "downlink") for unit, scale in _UNITS.items()},
    **{name: (name, 1.0) for name in ("samples_per_s", "cell", "round")},
}
"""Maps each numeric heading to its column name and the conversion factor to that column's unit."""
_MAX_ROUNDS = 2**31


class RateTable:
    """Measured rates, sorted by subnode and round. A row applies from its round until the subnode's next row."""

    def __init__(self, path: Path, cell_count: int) -> None:
        self.path = path
        try:
            with open_table(path, Data(path=str(path)), ["subnode"]) as table:
                self._load_table(table, cell_count)
        except CellfedError as error:
            raise CellfedError(f"radio.rate_table: {strip_data_hint(error)}") from None

    def find_rows(self, ids: Sequence[str], round_number: int) -> NDArray[np.intp]:
        """Return the row index for each of `ids` in `round_number`. A subnode's first row also covers prior rounds."""
        starts = np.fromiter(map(self.id_column.get_index, ids), np.int64, len(ids)) * _MAX_ROUNDS
        latest = np.searchsorted(self._sort_keys, starts + round_number, side="right") - 1
        return np.maximum(latest, np.searchsorted(self._sort_keys, starts))

    def _load_table(self, table: Table, cell_count: int) -> None:
        self.id_column = IdColumn(table, "radio.rate_table")
        id_heading, ids = self.id_column.heading, self.id_column.ids
        columns = _read_numeric_columns(table, cell_count)
        rounds = columns.pop("round", np.zeros(len(ids)))
        sort_keys = self.id_column.index_rows(rounds) * _MAX_ROUNDS + rounds.astype(np.int64)
        order = np.argsort(sort_keys, kind="stable")
        self._sort_keys = sort_keys[order]
        self.columns = {name: values[order] for name, values in columns.items()}
        if (row := get_first_row(order[1:][np.diff(self._sort_keys) == 0])) is not None:
            raise build_cell_error(table, row, id_heading, f"{ids[row]!r} is repeated without a new 'round'")
        for name in filter(columns.__contains__, ("cell", "samples_per_s")):
            changed = columns[name] != self.columns[name][self.find_rows(ids, round_number=0)]
            if (row := get_first_row(np.flatnonzero(changed))) is not None:
                raise build_cell_error(table, row, name, f"it must be the same in every row of {ids[row]!r}")


def _read_numeric_columns(table: Table, cell_count: int) -> dict[str, Floats]:
    headings = [
        ColumnFinder(table).find_column(heading) for heading in table.names if _normalize_heading(heading) in _HEADINGS
    ]
    columns: dict[str, Floats] = {}
    for heading, values in zip(headings, table.read_numbers(headings), strict=True):
        name, scale = _HEADINGS[_normalize_heading(heading)]
        if name in columns or values.ndim != 1:
            raise CellfedError(f"{table.path} gives {name} more than once in a row")
        columns[name] = values = values.astype(np.float64) * scale
        if upper_bound := {"cell": cell_count, "round": _MAX_ROUNDS}.get(name):
            valid = (values >= 0) & (values < upper_bound) & (values == np.floor(values))
            qualifier = f" (radio.cells is {cell_count})" if name == "cell" else ""
            expected = f"an integer from 0 to {upper_bound - 1}" + (qualifier)
        else:
            valid, expected = np.isfinite(values) & (values > 0), "a positive number"
        if (row := get_first_row(np.flatnonzero(~valid))) is not None:
            raise build_cell_error(
                table, row, heading, f"{str(table.read_texts(heading)[row])!r:.40} is not {expected}"
            )
    for link in ("uplink", "downlink"):
        if f"{link}_bps" not in columns:
            raise CellfedError(f"{table.path} needs a column {link}_bps, {link}_kbps, {link}_mbps or {link}_gbps")
    # Other columns are ignored, unless one looks like a misspelt optional column.
    absent = [heading for heading, (name, _) in _HEADINGS.items() if name not in columns]
    for heading in table.names:
        if suggestions := difflib.get_close_matches(_normalize_heading(heading), absent, cutoff=0.85):
            raise CellfedError(f"{table.path} has an unknown column {heading!r}; did you mean {suggestions[0]!r}?")
    return columns


def _normalize_heading(heading: str) -> str:
    """Convert `heading` to snake case, such as "Uplink (Mbps)" to uplink_mbps."""
    return "_".join(re.findall(r"[^\W_]+", normalize_name(heading)))
