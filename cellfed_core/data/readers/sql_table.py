"""A table in DuckDB. Text is loaded as VARCHAR, so that DuckDB infers no column type."""

import copy
import functools
import glob
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from cellfed_core.common.memory_limit import estimate_data_bytes, require_memory
from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.number_formats import (
    SPACE_CHARACTERS,
    THOUSANDS_SEPARATOR_BY_MARK,
    build_is_numeric_sql,
    build_mark_count_sql,
    build_parse_number_sql,
)
from cellfed_core.data.readers.table import MAX_TEXT_CHARACTERS, MISSING_WORDS, map_row_locations
from cellfed_core.data.readers.values import NotNumbersError, build_cell_error
from cellfed_core.errors import CellfedError


class SqlTable:
    """The table `cells`, whose columns are c0, c1 and so on: user-provided names are never used in a query.

    A workbook also has c0_number and so on, with the cells stored as numbers, to which no decimal mark applies.
    """

    def __init__(
        self,
        path: Path,
        names: Sequence[str],
        database: duckdb.DuckDBPyConnection,
        settings: Data,
        locate_row: Callable[[int], str],
        delimiter: str = "",
    ) -> None:
        self.path, self.locate_row = path, locate_row
        self.names: Sequence[str] = [name for name in names if name]
        self._database, self._decimal, self._delimiter = database, settings.decimal, delimiter
        self._columns = {name: f"c{index}" for index, name in enumerate(names)}
        self._types = dict(database.execute("SELECT column_name, column_type FROM (DESCRIBE cells)").fetchall())
        self._row_source = "cells"
        self._cast_cache: dict[str, Any] = {}
        marker = settings.missing.marker if settings.missing else None
        missing_words = [*MISSING_WORDS, *([marker.strip().lower()] if isinstance(marker, str) else [])]
        database.execute("SET VARIABLE missing_words = ?", [missing_words])

    def read_numbers(self, names: Sequence[str]) -> list[NDArray[Any]]:
        uncached = [name for name in names if name not in self._cast_cache]
        self._cast_cache.update(self._parse_numbers(uncached))
        arrays = {name: self._cast_cache[name] for name in names}
        unparsed = [name for name in names if np.ma.is_masked(arrays[name]) and arrays[name].dtype != object]
        for name in unparsed:  # Reject text before the slow inference of the decimal mark.
            is_numeric = self._select_expressions([build_is_numeric_sql(self._build_text_sql(name))])[0]
            self._reject_rows(name, arrays[name].mask & ~is_numeric)
        # 1.234 casts directly, but means 1234 where decimal commas are likely.
        if unparsed or self._decimal == "," or (self._decimal is None and self._delimiter == ";"):
            text_columns = [name for name in names if self._types[self._columns[name]] == "VARCHAR"]
            arrays |= self._parse_numbers(text_columns, self._decimal or self._infer_decimal_mark(text_columns))
        return [self._to_dense_array(name, arrays[name]) for name in names]

    def read_texts(self, name: str) -> NDArray[np.str_]:
        # Truncate, since NumPy allocates the longest string's size for every row.
        text = f"left(nfc_normalize(replace({self._build_text_sql(name)}, '\u00a0', ' ')), {MAX_TEXT_CHARACTERS + 1})"
        if self._types[self._columns[name]] in ("FLOAT", "DOUBLE"):
            text = f"regexp_replace({text}, '\\.0$|^-?nan$', '')"
        elif self._select_expressions([f"bool_and(regexp_full_match({text}, '(-?[0-9]+([.,]0)?)?'))"])[0][0]:
            # pandas writes integers as 12.0 if a column has a missing value. The subnode or class is still 12.
            text = f"regexp_replace({text}, '[.,]0$', '')"
        return np.asarray(self._select_expressions([text])[0], dtype=str)

    def split_rows(self, row_indices: Sequence[NDArray[np.intp]]) -> Iterator["SqlTable"]:
        # After sorting, each subset is a range of row ids, which a query reads without scanning the others.
        self._database.register("ranks", {"rank": np.argsort(np.concatenate(row_indices))})
        self._database.execute(
            "CREATE OR REPLACE TEMP TABLE grouped AS SELECT cells.* FROM cells POSITIONAL JOIN ranks ORDER BY rank"
        )
        end = 0
        for indices in row_indices:
            subset, start, end = copy.copy(self), end, end + len(indices)
            subset._row_source = f"(FROM grouped WHERE rowid >= {start} AND rowid < {end})"
            subset._cast_cache, subset.locate_row = {}, map_row_locations(self.locate_row, indices)
            yield subset

    def _parse_numbers(self, names: Sequence[str], decimal_mark: str | None = None) -> dict[str, Any]:
        """Return an array per column, in which a missing value is NaN and any other non-number is masked."""
        expressions = []
        for name in names:
            column, text = self._columns[name], self._build_text_sql(name)
            list_depth = self._types[column].count("[")
            options = [f"{column}_number"] if f"{column}_number" in self._types else []
            cast = f"try_cast({column} AS DOUBLE{'[]' * list_depth})"
            options.append(build_parse_number_sql(column, text, decimal_mark) if decimal_mark else cast)
            if not list_depth:
                options.append(f"if(list_contains(getvariable('missing_words'), lower({text})), 'nan'::DOUBLE, NULL)")
            expressions.append(f"coalesce({', '.join(options)})")
        return dict(zip(names, self._select_expressions(expressions), strict=True))

    def _reject_rows(self, name: str, is_invalid: Any) -> None:
        if len(rows := np.flatnonzero(is_invalid)):
            error = build_cell_error(
                self, int(rows[0]), name, f"{str(self.read_texts(name)[rows[0]])!r:.60} is not a number"
            )
            value_count = np.count_nonzero(is_invalid | ~np.isnan(np.ma.filled(self._cast_cache[name], 0)))
            raise NotNumbersError(str(error), name, 1 - len(rows) / value_count)

    def _select_expressions(self, expressions: Sequence[str], rows: str = "") -> list[Any]:
        if not expressions:
            return []
        select_list = ", ".join(f"{expression} AS e{index}" for index, expression in enumerate(expressions))
        return list(
            self._database.execute(f"SELECT {select_list} FROM {rows or self._row_source}").fetchnumpy().values()
        )

    def _build_text_sql(self, name: str) -> str:
        return f"coalesce(trim({self._columns[name]}::VARCHAR, '{SPACE_CHARACTERS}'), '')"

    def _to_dense_array(self, name: str, numbers: Any) -> NDArray[Any]:
        if numbers.dtype != object:
            self._reject_rows(name, np.ma.getmask(numbers))
            return np.asarray(numbers)
        # `numbers` is a Parquet list column, with one nested list per cell.
        try:
            return np.stack([_stack_nested_list(cell) for cell in numbers])
        except (ValueError, TypeError):
            raise CellfedError(f"{self.path}, column {name!r}: the lists are not all equally long") from None

    def _infer_decimal_mark(self, names: Sequence[str]) -> str:
        """Return the decimal mark that most unambiguous cells use. 1,5 and 1.234,5 are unambiguous; 1,234 is not."""
        for columns, rows in ((names, f"(FROM {self._row_source} LIMIT 200)"), (names, ""), (self.names, "")):
            evidence_counts = {
                mark: np.ma.sum(
                    self._select_expressions(
                        [build_mark_count_sql(self._build_text_sql(name), mark) for name in columns], rows=rows
                    )
                )
                for mark in THOUSANDS_SEPARATOR_BY_MARK
            }
            if any(evidence_counts.values()):
                return max(evidence_counts, key=evidence_counts.__getitem__)
        # The delimiter implies a mark, but a number with the other mark is ambiguous.
        expected = "," if self._delimiter == ";" else "."
        pattern = f"[-+]?[0-9]+[{THOUSANDS_SEPARATOR_BY_MARK[expected]}][0-9]{{3}}"
        for name in names:
            (is_ambiguous,) = self._select_expressions(
                [f"regexp_full_match({self._build_text_sql(name)}, '{pattern}')"]
            )
            if is_ambiguous.any():
                row = int(is_ambiguous.argmax())
                problem = f'{self.read_texts(name)[row]} can be read in two ways; set data.decimal to "," or "."'
                raise build_cell_error(self, row, name, problem)
        return expected


def _stack_nested_list(cell: Any) -> NDArray[Any]:
    if cell is np.ma.masked:
        raise ValueError
    return (
        np.stack([_stack_nested_list(inner) for inner in cell]) if cell.dtype == object else np.ma.filled(cell, np.nan)
    )


@functools.cache
def _get_shared_connection() -> duckdb.DuckDBPyConnection:
    offline_config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    return duckdb.connect(
        config={**offline_config, "threads": 1, "temp_directory": "", "python_enable_replacements": False}
    )


@contextmanager
def open_database(path: Path | str) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yield a DuckDB cursor, and convert its errors to a CellfedError that names `path`."""
    with _get_shared_connection().cursor() as database:
        try:
            database.execute("SET enable_progress_bar = false")
            yield database
        except duckdb.Error as error:
            raise CellfedError(f"{path} cannot be read: {str(error).splitlines()[0]}") from None


@contextmanager
def open_parquet(path: Path, settings: Data) -> Iterator[SqlTable]:
    """Open the Parquet file at `path` as a table, after checking that it fits in memory."""
    with open_database(path) as database:
        source, arguments = "read_parquet(?, hive_partitioning = false)", [glob.escape(str(path.resolve()))]
        names = [row[0] for row in database.execute(f"DESCRIBE FROM {source}", arguments).fetchall()]
        ((row_count,),) = database.execute(f"SELECT count(*) FROM {source}", arguments).fetchall()
        ((value_count,),) = database.execute("SELECT sum(num_values) FROM parquet_metadata(?)", arguments).fetchall()
        require_memory(estimate_data_bytes(row_count, value_count or 0), str(path))
        aliases = ", ".join(f"c{index}" for index in range(len(names)))
        database.execute(f"CREATE TEMP TABLE cells AS FROM {source} AS file({aliases})", arguments)
        # pandas stores an unnamed index as the column `__index_level_N__`.
        names = [re.sub(r"^__index_level_\d+__$", "", name).strip() for name in names]
        yield SqlTable(path, names, database, settings, lambda row: f"row {row + 1}")
