"""Helpers shared by the readers of rate tables, drive tests and position tables."""

import re

import numpy as np
from numpy.typing import NDArray

from cellfed_core.data.readers.table import Table, split_words
from cellfed_core.data.readers.times import DAY_S
from cellfed_core.errors import CellfedError
from cellfed_core.radio.keyed_random import Floats

UNITS_PER_SECOND = dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0)
UNITS_PER_SECOND |= {"ms": 1e3, "millis": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60, "h": 1 / 3600}
# The range of spreadsheet serial dates (days since 1900) for the years 2000 to 2099.
SPREADSHEET_DAYS = (36_526, 73_051)
# The minimum plausible logging interval; a smaller time step indicates a unit other than seconds.
MIN_STEP_S = 5e-4
_DATA_HINT_PATTERN = re.compile(r"(, or|;) set data\.(encoding|decimal|day_first).*")


def strip_data_hint(error: CellfedError) -> str:
    """Return the message of `error` without its hint about [data] settings, which do not apply to radio files."""
    return _DATA_HINT_PATTERN.sub("", str(error))


def get_first_row(rows: NDArray[np.intp]) -> int | None:
    """Return the first index in `rows`, or None if it is empty."""
    return int(rows[0]) if len(rows) else None


def convert_to_seconds(table: Table, heading: str, times: Floats) -> Floats:
    """Convert `times` from column `heading` of `table` to seconds, using the heading's unit or an inferred one."""
    units = [UNITS_PER_SECOND[word] for word in split_words(heading) if word in UNITS_PER_SECOND]
    return np.asarray(times / (units[0] if units else _infer_units_per_second(table, heading, times)), dtype=np.float64)


def _infer_units_per_second(table: Table, heading: str, times: Floats) -> float:
    """Infer the unit of `times`: Unix timestamps from their magnitude, and spreadsheet days from their small steps."""
    if not np.ptp(times):
        return 1.0
    step = np.median(np.diff(np.unique(times)))
    if SPREADSHEET_DAYS[0] <= times.min() < SPREADSHEET_DAYS[1] and step < 300 / DAY_S:
        return 1 / DAY_S
    if step < MIN_STEP_S:
        raise CellfedError(
            f"{table.path}: {heading!r} moves by only {step:.2g} a row; "
            "save it as a clock time or, if those are seconds, call it time_s"
        )
    return next((rate for rate in (1e9, 1e6, 1e3) if times.min() > 1e8 * rate), 1.0)
