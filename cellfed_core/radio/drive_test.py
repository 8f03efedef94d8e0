"""Drive-test logs, replayed by time instead of modelling geometry, path loss and shadowing.

Only signal levels are read. A log's bit rates reflect the application's demand, not the link's capacity.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellfed_core.common.seeds import create_generator
from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.files import find_data_files, open_table
from cellfed_core.data.readers.table import Table, split_words
from cellfed_core.data.readers.times import find_time_column
from cellfed_core.data.readers.values import build_cell_error
from cellfed_core.errors import CellfedError
from cellfed_core.radio.keyed_random import Floats
from cellfed_core.radio.subnode_ids import normalize_id
from cellfed_core.radio.tables import convert_to_seconds, strip_data_hint

# Loggers mark a missing level with a value outside what 3GPP can report, such as -200 or 2147483647.
RSRP_RANGE_DBM, SINR_RANGE_DB = (-156.0, -31.0), (-40.0, 60.0)
MISSING_VALUE_MARKERS = ("", "-", "--", "n/a", "na", "nan", "null", "none", "?")
# Words allowed in a heading besides the quantity. Any other, as in "neighbour RSRP", denotes another quantity.
HEADING_QUALIFIERS = {"db", "dbm", "lte", "nr", "ss", "rs", "serving", "cell", "dl", "5g", "4g"}
TECHNOLOGY_HEADINGS = ("networkmode", "networktech", "networktype", "technology", "tech", "rat")
# On 2G and 3G, loggers put another level in the RSRP column.
LEGACY_TECHNOLOGY_PATTERN = re.compile(r"[23]g|gsm|gprs|edge|umts|cdma|hs[du]?pa", re.IGNORECASE)
# A longer gap is treated as a logging pause, and is truncated to this duration.
MAX_GAP_S = 60.0


class DriveTestLog(NamedTuple):
    """Signal levels by time. A row applies until the next row, and the log repeats after `duration_s`."""

    time_s: Floats
    rsrp_dbm: Floats
    sinr_db: Floats
    duration_s: float


class DriveTest:
    """Assigns each subnode a drive-test log from `path`, and returns its signal levels by time."""

    def __init__(self, path: Path, seed: int) -> None:
        self._path, self._seed = path, seed
        self._assignments: dict[str, tuple[DriveTestLog, float]] = {}
        try:
            self._files = find_data_files(path) if path.is_dir() else {"": path}
        except CellfedError as error:
            raise CellfedError(f"radio.drive_test: {error}") from None
        self._files_by_key: dict[object, list[Path]] = defaultdict(list)
        for name, file in self._files.items():
            self._files_by_key[normalize_id(name)].append(file)

    def get_levels(self, ids: Sequence[str], elapsed_s: float) -> tuple[Floats, Floats]:
        """Return the RSRP in dBm and downlink SINR in dB (NaN if not logged) of each of `ids` at `elapsed_s`."""
        levels = np.empty((2, len(ids)))
        for index, subnode_id in enumerate(ids):
            log, start_s = self._assignments.get(subnode_id) or self._assignments.setdefault(
                subnode_id, self._assign_log(subnode_id)
            )
            row = np.searchsorted(log.time_s, (start_s + elapsed_s) % log.duration_s, side="right") - 1
            levels[:, index] = log.rsrp_dbm[row], log.sinr_db[row]
        return levels[0], levels[1]

    def _find_file(self, subnode_id: str) -> Path | None:
        """Return the file whose name is `subnode_id`, or else the only one whose name is another spelling of it."""
        if subnode_id in self._files:
            return self._files[subnode_id]
        files = self._files_by_key.get(normalize_id(subnode_id), [])
        if len(files) > 1:
            raise CellfedError(f"radio.drive_test: {files[0]} and {files[1]} could both be subnode {subnode_id!r}")
        return files[0] if files else None

    def _assign_log(self, subnode_id: str) -> tuple[DriveTestLog, float]:
        """Return the log named after `subnode_id` with offset 0, else a random log with a random offset in seconds."""
        rng, matching_file = create_generator(self._seed, "drive test", subnode_id), self._find_file(subnode_id)
        paths = [matching_file] if matching_file else list(self._files.values())
        try:
            for path in (paths[index] for index in rng.permutation(len(paths))):
                if log := _read_log(path, path.stat().st_mtime_ns if path.exists() else 0):
                    return log, 0.0 if matching_file else rng.uniform(0, log.duration_s)
            accepted = "from {:g} to {:g}".format(*RSRP_RANGE_DBM)
            raise CellfedError(f"{matching_file or self._path} has no row with an LTE or NR RSRP in dBm, {accepted}")
        except CellfedError as error:
            raise CellfedError(f"radio.drive_test: {strip_data_hint(error)}") from None


@lru_cache(maxsize=256)
def _read_log(path: Path, _version: int) -> DriveTestLog | None:
    with open_table(path, Data(path=str(path)), ["RSRP"]) as table:
        if not (heading := _find_heading(table, "rsrp")):
            raise CellfedError(f"{path} needs a column RSRP, in dBm")
        if not len(rsrp_dbm := _parse_levels(table, heading, *RSRP_RANGE_DBM)):
            return None
        time_s = _read_times_s(table)
        heading = _find_heading(table, "sinr", "snr", "rssnr")
        sinr_db = _parse_levels(table, heading, *SINR_RANGE_DB) if heading else np.full(len(time_s), np.nan)
        for name in (name for name in table.names if "".join(split_words(name)) in TECHNOLOGY_HEADINGS):
            is_legacy = [bool(LEGACY_TECHNOLOGY_PATTERN.search(text)) for text in table.read_texts(name).tolist()]
            rsrp_dbm[is_legacy] = np.nan
    rows = np.argsort(time_s, kind="stable")
    if not len(rows := rows[~np.isnan(rsrp_dbm[rows])]):
        return None
    steps_s = np.minimum(np.diff(time_s[rows]), MAX_GAP_S)
    time_s, last_s = np.cumsum([0.0, *steps_s]), float(np.median(steps_s[steps_s > 0])) if steps_s.any() else 1.0
    sinr_db = sinr_db[rows]
    last_valid_rows = np.maximum.accumulate(np.where(np.isnan(sinr_db), 0, np.arange(len(rows))))
    return DriveTestLog(time_s, rsrp_dbm[rows], sinr_db[last_valid_rows], time_s[-1] + last_s)


def _find_heading(table: Table, *quantities: str) -> str | None:
    matches = [
        name
        for name in table.names
        if set(split_words(name)) - HEADING_QUALIFIERS in ({quantity} for quantity in quantities)
    ]
    if len(matches) > 1:
        raise CellfedError(f"{table.path} has both {matches[0]!r} and {matches[1]!r}; rename the one not to use")
    return matches[0] if matches else None


def _parse_levels(table: Table, heading: str, min_level: float, max_level: float) -> Floats:
    unique_texts, first_rows, codes = np.unique(table.read_texts(heading), return_index=True, return_inverse=True)
    levels = np.full(len(unique_texts), np.nan)
    for index, text in enumerate(unique_texts.tolist()):
        try:
            if text.lower() in MISSING_VALUE_MARKERS:
                levels[index] = np.nan
            else:
                levels[index] = float(text.replace(",", ".").replace("\u2212", "-"))
        except ValueError:
            raise build_cell_error(table, int(first_rows[index]), heading, f"{text!r:.40} is not a number") from None
    return np.asarray(np.where((levels >= min_level) & (levels <= max_level), levels, np.nan)[codes])


def _read_times_s(table: Table) -> Floats:
    if not (time_columns := find_time_column(table, table.names)):
        raise CellfedError(f"{table.path} needs a column such as Timestamp or time_s, with a readable time in each row")
    names, times = time_columns
    return convert_to_seconds(table, names[0], times)
