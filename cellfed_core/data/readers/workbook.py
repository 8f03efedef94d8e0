"""Excel worksheets, streamed by openpyxl, so that a distant cell costs no memory for the blank ones before it."""

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cellfed_core.common.memory_limit import estimate_data_bytes, require_memory
from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.header import MAX_HEADER_SCAN_ROWS, build_table, rank_headers
from cellfed_core.data.readers.sql_table import SqlTable, open_database
from cellfed_core.data.readers.table import import_format_library
from cellfed_core.errors import CellfedError, suggest_choice

MAX_SCANNED_ROWS = 200
"""The number of leading rows scanned to detect whether a sheet is empty and which columns it uses."""


@contextmanager
def open_workbook(path: Path, settings: Data, expected: Sequence[str]) -> Iterator[SqlTable]:
    """Open sheet `settings.sheet` of the workbook at `path`. The `expected` column names help to find the header."""
    rows = dict(_read_rows(path, settings.sheet))
    indices = sorted({0}.union(*islice(rows.values(), MAX_SCANNED_ROWS)))
    require_memory(estimate_data_bytes(len(rows), len(rows) * len(indices), 16), str(path))
    for line_number, row in rows.items():
        if unnamed := row.keys() - indices:
            raise CellfedError(f"{path}, line {line_number}: column {min(unnamed) + 1} has a value but no name")
    first_rows = [
        [_format_cell(row.get(index, "")) for index in indices] for row in islice(rows.values(), MAX_HEADER_SCAN_ROWS)
    ]
    _, header_index = min(rank_headers(first_rows, expected), default=(0, 0))
    line_numbers, columns = list(rows)[header_index + 1 :], {}
    for column_index, index in enumerate(indices):
        cells = [rows[line_number].get(index, "") for line_number in line_numbers]
        columns[f"c{column_index}"] = np.array([_format_cell(cell) for cell in cells], object)
        numbers = [cell if type(cell) in (int, float) else None for cell in cells]
        columns[f"c{column_index}_number"] = np.array(numbers, float)
    with open_database(path) as database:
        database.register("sheet", columns)
        database.execute(r"CREATE TEMP TABLE cells AS SELECT COLUMNS('\d$')::VARCHAR, COLUMNS('_number') FROM sheet")
        header = dict(zip(indices, first_rows[header_index], strict=True))
        yield build_table(path, header, database, settings, lambda row: f"line {line_numbers[row]}")


def _read_rows(path: Path, sheet: str | None) -> Iterator[tuple[int, dict[int, Any]]]:
    """Yield the number of each non-empty row, and its non-blank cells by column index."""
    openpyxl = import_format_library("openpyxl", path)
    try:
        with zipfile.ZipFile(path) as archive:
            require_memory(sum(member.file_size for member in archive.infolist()), f"{path}, uncompressed,")
        # The warnings concern styles and extensions, which are not read.
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook):
            for worksheet in workbook.worksheets:
                worksheet.reset_dimensions()  # some writers store incorrect sheet dimensions
            titles = [
                worksheet.title
                for worksheet in workbook.worksheets
                if any(map(_index_cells, islice(worksheet.values, MAX_SCANNED_ROWS)))
            ]
            if sheet is None and len(titles) > 1:
                raise CellfedError(f"{path} has the sheets {', '.join(titles[:12])}; name one in data.sheet")
            if sheet is not None and sheet not in titles:
                raise CellfedError(f"{path} has no rows in a sheet {sheet!r}; {suggest_choice(sheet, titles)}")
            if not titles:
                raise CellfedError(f"{path} is empty")
            rows = map(_index_cells, workbook[sheet or titles[0]].values)
            yield from ((line_number, row) for line_number, row in enumerate(rows, start=1) if row)
    except (CellfedError, MemoryError):
        raise
    except Exception as error:  # openpyxl raises many exception types for a corrupt file.
        raise CellfedError(f"{path} is not a valid Excel workbook: {error}") from None


def _index_cells(row: Sequence[Any]) -> dict[int, Any]:
    return {index: cell for index, cell in enumerate(row) if cell is not None and str(cell).strip()}


def _format_cell(cell: object) -> str:
    return " ".join(str(cell).splitlines()).strip()
