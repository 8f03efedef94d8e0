"""Matching of subnode ids to the ids in radio input files, which may be formatted differently."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.files import open_table
from cellfed_core.data.readers.table import ColumnFinder, Table
from cellfed_core.data.readers.values import build_cell_error
from cellfed_core.errors import CellfedError, escape_unprintable

log = logging.getLogger("cellfed")

_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]{1,3})?")
_SCIENTIFIC_NOTATION = re.compile(r"[0-9]([.,][0-9]+)?[eE]\+[0-9]+")
# Matches ambiguous numbers such as "1,000" and "1.000", which can mean 1 or 1000.
_GROUPED_DIGITS = re.compile(r"[1-9][0-9]{0,2}([.,][0-9]{3})+")


def normalize_id(subnode_id: str) -> str | Decimal:
    """Return a key that ignores letter case, width, whitespace, leading zeros and the notation of a number."""
    text = "".join(unicodedata.normalize("NFKC", subnode_id).casefold().split()).rstrip(".\u3002")
    if _GROUPED_DIGITS.fullmatch(text):
        return text
    if _NUMBER.fullmatch(number := text.replace(",", ".")):
        return Decimal(number)
    return re.sub(r"(?<![0-9.])0+(?=[0-9])", "", text)


class IdColumn:
    """The column `subnode` of the table in `setting`, with an index for each subnode.

    Spellings with the same `normalize_id` are one subnode, unless two of them have a row at the same time.
    """

    def __init__(self, table: Table, setting: str) -> None:
        self._path, self._setting = Path(table.path), setting
        self.heading = ColumnFinder(table).find_column("subnode")
        self.ids: list[str] = table.read_texts(self.heading).tolist()
        if not self.ids:
            raise CellfedError(f"{table.path} has no rows")
        if "" in self.ids:
            raise build_cell_error(table, self.ids.index(""), self.heading, "the value is missing")
        self._spellings: dict[str | Decimal, list[str]] = {}
        for spelling in dict.fromkeys(self.ids):
            self._spellings.setdefault(normalize_id(spelling), []).append(spelling)
        self._indices: dict[str, int] = {}

    def index_rows(self, times: NDArray[np.float64]) -> NDArray[np.int64]:
        """Assign consecutive subnode indices, and return each row's. `times` has each row's time or round."""
        times_by_spelling: dict[str, set[float]] = defaultdict(set)
        for spelling, time in zip(self.ids, times.tolist(), strict=True):
            times_by_spelling[spelling].add(time)
        groups: list[list[str]] = []
        for spellings in self._spellings.values():
            time_sets = [times_by_spelling[spelling] for spelling in spellings]
            overlaps = len(set().union(*time_sets)) < sum(map(len, time_sets))
            groups += [[spelling] for spelling in spellings] if overlaps else [spellings]
        self._indices = {spelling: index for index, group in enumerate(groups) for spelling in group}
        return np.fromiter(map(self._indices.__getitem__, self.ids), np.int64, len(self.ids))

    def get_index(self, subnode_id: str) -> int:
        """Return the index of `subnode_id`, or raise CellfedError if the table has no unambiguous match."""
        if subnode_id not in self._indices:
            if not (spellings := self._spellings.get(normalize_id(subnode_id))):
                reason = f"lacks subnode {subnode_id!r}; it starts with {self.ids[0]!r}"
                raise CellfedError(f"{self._setting}: {self._path} {reason}")
            if len({self._indices[spelling] for spelling in spellings}) > 1:
                raise self._build_error(spellings[1], f"and {spellings[0]!r} could both be subnode {subnode_id!r}")
            self._indices[subnode_id] = self._indices[spellings[0]]
        return self._indices[subnode_id]

    def validate(self, initial_ids: Sequence[str], all_ids: Sequence[str]) -> None:
        """Reject ambiguous matches for `initial_ids`, and warn of rows that match none of `all_ids`."""
        ids_by_key: dict[str | Decimal, list[str]] = defaultdict(list)
        for subnode_id in dict.fromkeys([*initial_ids, *all_ids]):
            ids_by_key[normalize_id(subnode_id)].append(subnode_id)
        unmatched = [spellings[0] for key, spellings in self._spellings.items() if key not in ids_by_key]
        for spelling in unmatched:
            if _SCIENTIFIC_NOTATION.fullmatch(spelling) or _GROUPED_DIGITS.fullmatch(spelling):
                raise self._build_error(spelling, "matches no subnode, and seems rounded or grouped; save ids as text")
        for subnode_id in initial_ids:
            if (key := normalize_id(subnode_id)) not in self._spellings and unmatched:
                raise self._build_error(unmatched[0], f"matches no subnode, and the table lacks subnode {subnode_id!r}")
            index, candidates = self.get_index(subnode_id), ids_by_key[key]
            for spelling in self._spellings[key]:
                is_matched = self._indices[spelling] == index
                if spelling == subnode_id or (spelling in candidates and not is_matched):
                    continue
                if not is_matched:
                    raise self._build_error(
                        spelling, f"could be subnode {subnode_id!r}, which has a row at the same time"
                    )
                if len(candidates) > 1:
                    reason = f"could be subnode {candidates[0]!r} or {candidates[1]!r}"
                    raise self._build_error(spelling, f"{reason}; give each of them a row for the same time or round")
        if unmatched:
            reason = f"is an id that the data lacks (unmatched ids: {len(unmatched)})"
            log.warning("%s.", escape_unprintable(str(self._build_error(unmatched[0], reason))))

    def _build_error(self, spelling: str, reason: str) -> CellfedError:
        """Name the first row with `spelling`. Only an open table can convert a row index to a line number."""
        with open_table(self._path, Data(path=str(self._path)), ["subnode"]) as table:
            error = build_cell_error(table, self.ids.index(spelling), self.heading, f"{spelling!r} {reason}")
        return CellfedError(f"{self._setting}: {error}")
