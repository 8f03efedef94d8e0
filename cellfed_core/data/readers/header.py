"""Finds the header of a text file or a worksheet, names its columns, and rejects a last row of totals."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from duckdb import DuckDBPyConnection

from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.sql_table import SqlTable
from cellfed_core.data.readers.table import is_pattern, normalize_name
from cellfed_core.errors import CellfedError

MAX_HEADER_SCAN_ROWS = 100
TOTAL_WORDS = {"total", "totals", "grand total", "subtotal", "sum"}
STATISTIC_WORDS = {"average", "averages", "avg", "mean", "median", "overall", "std", "stdev", "std dev", "stddev"}
STATISTIC_WORDS |= {"standard deviation", "variance", "count", "minimum", "maximum"}
# Up to this row count, one of STATISTIC_WORDS may be a category that occurs only in the last row.
MIN_ROWS_FOR_STATISTICS = 10


def rank_headers(rows: Sequence[list[str]], expected: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield (0, index) for a row with the `expected` names, and (1, index) for one as wide as the table.

    DuckDB's sniffer is not used: it mistakes a padded title for the header, and skips valid rows above a ragged one.
    """
    names = {normalize_name(name) for name in expected if not is_pattern(name)}
    width = Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]
    # Exported tables often leave their first column, the index, without a name.
    used_columns = {column for row in rows if len(row) == width for column, cell in enumerate(row) if cell and column}
    for index, row in enumerate(rows):
        if len(row) > 1 and names and names <= {normalize_name(cell) for cell in row}:
            yield 0, index
            return
        if used_columns and max(used_columns) < len(row) < width + 2 and all(row[column] for column in used_columns):
            yield 1, index


def build_table(
    path: Path,
    header: dict[int, str],
    database: DuckDBPyConnection,
    settings: Data,
    locate_row: Callable[[int], str],
    delimiter: str = "",
) -> SqlTable:
    """Wrap the `cells` table of `database`, with the names in `header`. Reject a trailing summary row.

    An unnamed column with values is named by its number, except the first, which is an exported index.
    """
    names = list(header.values())
    for index, (file_index, name) in enumerate(header.items()):
        if index and not name and database.execute(f"FROM cells WHERE trim(c{index}) <> '' LIMIT 1").fetchall():
            names[index] = f"column {file_index + 1}"
            if settings.is_isolated:
                problem = "has values but no name; under privacy.epsilon, name it in the header"
                raise CellfedError(f"{path}: {names[index]} {problem}")
    # Trailing rows of sums or means would otherwise become training rows or a subnode.
    (first_cells,) = database.execute("SELECT coalesce(lower(trim(c0, ' :.')), '') FROM cells").fetchnumpy().values()
    summary_words = TOTAL_WORDS | STATISTIC_WORDS if len(first_cells) > MIN_ROWS_FOR_STATISTICS else TOTAL_WORDS
    last_index = len(first_cells) - 1
    # "min" and "max" may be personal names, so they count only after another summary row.
    while last_index > 0 and first_cells[last_index] in ("min", "max"):
        last_index -= 1
    if last_index > 0 and (word := first_cells[last_index]) in summary_words and word not in first_cells[:last_index]:
        kind = "totals" if word in TOTAL_WORDS else "statistics"
        raise CellfedError(f"{path}, {locate_row(last_index)}, column 1: {word!r} marks a row of {kind}; remove it")
    return SqlTable(path, names, database, settings, locate_row, delimiter)
