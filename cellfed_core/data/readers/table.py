"""The table interface that every file format implements, and column lookup by name."""

import importlib
import re
import unicodedata
from collections.abc import Callable, Container, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cellfed_core.errors import CellfedError, suggest_choice

MAX_TEXT_CHARACTERS = 256
MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "--", "\u2013", "\u2014", "?")


class Header(Protocol):
    """A table's path and column names."""

    path: Path
    names: Sequence[str]


class Table(Header, Protocol):
    """A source of columns that can be read as numbers or text."""

    def read_numbers(self, names: Sequence[str]) -> list[NDArray[Any]]:
        """Return an array for each column in `names`, with NaN for missing values."""

    def read_texts(self, name: str) -> NDArray[np.str_]:
        """Return column `name` as strings, without surrounding whitespace or the ".0" of integers."""

    @property
    def locate_row(self) -> Callable[[int], str]:
        """A function from a row index to its location in the file, such as "line 12"."""

    def split_rows(self, row_indices: Sequence[NDArray[np.intp]]) -> Iterator["Table"]:
        """Yield a table that infers its own formats for each array in `row_indices`, which partition the rows."""


def map_row_locations(locate_row: Callable[[int], str], indices: NDArray[np.intp]) -> Callable[[int], str]:
    """Return `Table.locate_row` for the subset of rows at `indices`."""
    return lambda row: locate_row(int(indices[row]))


def normalize_name(name: str) -> str:
    """Normalize the Unicode form, whitespace and case of a column `name`, for comparison."""
    return " ".join(unicodedata.normalize("NFC", name).split()).casefold()


def split_words(name: str) -> list[str]:
    """Split a column `name` into lowercase words and numbers: `gpsLat_2` gives gps, lat and 2."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).casefold())


def import_format_library(module: str, path: Path) -> Any:
    """Import the optional `module` needed to read `path`, or raise CellfedError with the install command."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise CellfedError(f"{path}: {path.suffix} files need a library; pip install 'cellfed[formats]'") from None


def is_pattern(name: str) -> bool:
    """Return whether `name` contains a glob wildcard."""
    return any(character in name for character in "*?[")


def compute_natural_sort_key(text: str) -> tuple[list[str | tuple[int, str]], str]:
    """Return a sort key for `text` that orders "ue2" before "ue10"."""
    tokens = re.split(r"0*([0-9]+)", text)
    return [(len(token), token) if index % 2 else token for index, token in enumerate(tokens)], text


class ColumnFinder:
    """Looks up a table's columns by case-insensitive name or glob pattern."""

    def __init__(self, table: Header) -> None:
        self._path = table.path
        self._spellings: dict[str, list[str]] = {}
        for name in table.names:
            self._spellings.setdefault(normalize_name(name), []).append(name)

    def find_column(self, requested_name: str) -> str:
        """Return the column that matches `requested_name`. Raise CellfedError if there is none or several."""
        spellings = self._spellings.get(normalize_name(requested_name))
        if not spellings:
            raise CellfedError(
                f"{self._path} has no column {requested_name!r}; {suggest_choice(requested_name, self._spellings)}"
            )
        # Names such as h and H are different columns, so an exact match has priority.
        matches = [name for name in spellings if name == requested_name] or spellings
        if len(matches) > 1:
            raise CellfedError(f"{self._path} has {len(matches)} columns called {requested_name!r}; rename them")
        return matches[0]

    def find_matches(self, pattern: str) -> list[str]:
        """Return the column named `pattern`, or else all columns that match it as a glob, possibly none."""
        key = normalize_name(pattern)
        if key in self._spellings:
            return [self.find_column(pattern)]
        spellings = self._spellings.items()
        return [name for normalized_name, names in spellings if fnmatchcase(normalized_name, key) for name in names]

    def require_matches(self, pattern: str, excluded: Container[str] = ()) -> list[str]:
        """Return the columns that match `pattern`, or raise CellfedError. A glob skips the `excluded` columns."""
        if normalize_name(pattern) in self._spellings or not is_pattern(pattern):
            return [self.find_column(pattern)]
        if matches := [self.find_column(name) for name in self.find_matches(pattern) if name not in excluded]:
            return matches
        raise CellfedError(f"{self._path} has no column for {pattern!r}; {suggest_choice(pattern, self._spellings)}")
