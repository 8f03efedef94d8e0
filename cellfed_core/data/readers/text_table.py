"""CSV and TSV files, parsed by DuckDB below the header."""

import csv
import glob
import gzip
import re
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, takewhile, tee
from pathlib import Path

import duckdb

from cellfed_core.common.memory_limit import ROW_OVERHEAD_BYTES, require_memory
from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.header import MAX_HEADER_SCAN_ROWS, build_table, rank_headers
from cellfed_core.data.readers.sql_table import SqlTable, open_database
from cellfed_core.errors import CellfedError

DELIMITERS = "\t;|,"
MAX_LINE_CHARACTERS = 8 * 2**20
BLOCK_BYTES = 2**24
_EMPTY_ROW = re.compile(r'(?:[\s,;|]|"")*+')
LOAD_QUERY = """CREATE TEMP TABLE cells AS FROM read_csv(?, delim = ?, columns = ?, max_line_size = ?,
    quote = '"', escape = '"', header = false, auto_detect = false, hive_partitioning = false)"""


@contextmanager
def open_text_table(path: Path, settings: Data, expected: Sequence[str]) -> Iterator[SqlTable]:
    """Open the CSV or TSV file at `path`. The `expected` column names help to detect the header and delimiter."""
    require_memory(path.stat().st_size, str(path))
    lines = _read_lines(path, settings.encoding, check_size=True)
    if settings.growing:  # The writer may be in the middle of the last line.
        lines = takewhile(lambda numbered_line: numbered_line[1].endswith("\n"), lines)
    if not (first_lines := list(islice(lines, MAX_HEADER_SCAN_ROWS))):
        raise CellfedError(f"{path} is empty")
    rows = {delimiter: [_split_line(line, delimiter) for _, line in first_lines] for delimiter in DELIMITERS}
    candidates = [(rank, delimiter) for delimiter in DELIMITERS for rank in rank_headers(rows[delimiter], expected)]
    (_, header_index), delimiter = min(candidates, key=lambda candidate: candidate[0], default=((0, 0), ";"))
    header = rows[delimiter][header_index]

    def read_records() -> Iterator[tuple[int, list[str]]]:
        """Yield each row with its first line's number. This is slow, and serves error messages only."""
        numbered_lines, line_copies = tee(islice(_read_lines(path, settings.encoding), header_index + 1, None))
        reader = csv.reader((line for _, line in line_copies), delimiter=delimiter, skipinitialspace=True, strict=True)
        for index, (line_number, _) in enumerate(numbered_lines):
            try:
                if index == reader.line_num:  # otherwise the line continues a quoted value
                    yield line_number, next(reader)
            except csv.Error as error:
                raise CellfedError(f"{path}, line {line_number}: a quoted value is malformed ({error})") from None

    def locate_row(row: int) -> str:
        return f"line {next(islice(read_records(), row, None))[0]}"

    with open_database(path) as database:
        # DuckDB reads a UTF-8 copy without the title and empty rows, and with uniform line endings.
        with tempfile.TemporaryDirectory() as directory:
            with Path(directory, "body.csv").open("w", encoding="utf-8", newline="") as body:
                body.writelines(line for _, line in chain(first_lines[header_index + 1 :], lines))
            columns = {f"c{index}": "VARCHAR" for index in range(len(header))}
            try:
                database.execute(LOAD_QUERY, [glob.escape(body.name), delimiter, columns, MAX_LINE_CHARACTERS])
            except duckdb.InvalidInputException:
                problem = f"the header in line {first_lines[header_index][0]} has {len(header)} columns"
                for line_number, cells in read_records():
                    if len(cells) < len(header) or any(cells[len(header) :]):
                        raise CellfedError(
                            f"{path}, line {line_number}: {problem}, but this row has {len(cells)}"
                        ) from None
                raise
        yield build_table(path, dict(enumerate(header)), database, settings, locate_row, delimiter)


def _read_lines(path: Path, encoding: str, check_size: bool = False) -> Iterator[tuple[int, str]]:
    """Yield each non-empty line with its number."""
    is_gzip = path.suffix.lower() == ".gz"
    try:
        if is_gzip and check_size:
            _require_gzip_fits(path)
        with (gzip.open if is_gzip else open)(path, "rt", encoding=encoding) as file:
            for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), start=1):
                if len(line) >= MAX_LINE_CHARACTERS:
                    raise CellfedError(
                        f"{path}, line {line_number}: a line may hold {MAX_LINE_CHARACTERS:,} characters"
                    )
                if not _EMPTY_ROW.fullmatch(line := line.removeprefix("\ufeff")):
                    yield line_number, line
    except (UnicodeError, LookupError) as error:
        advice = "save it as UTF-8, or set data.encoding, for example to cp1252 or utf-16"
        raise CellfedError(f"{path} is not {encoding} text ({error}); {advice}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise CellfedError(f"{path} is not a valid gzip file: {error}") from None


def _require_gzip_fits(path: Path) -> None:
    """Decompress and count, since the gzip trailer stores the size only modulo 2^32."""
    byte_count = 0
    with gzip.open(path) as file:
        while block := file.read(BLOCK_BYTES):
            byte_count += len(block) + ROW_OVERHEAD_BYTES * block.count(b"\n")
            require_memory(byte_count, f"{path}, uncompressed,")


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        # numpy.savetxt writes the header as a comment.
        cells = next(csv.reader([line.removeprefix("# ")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line.strip()]
    return [cell.strip() for cell in cells]
