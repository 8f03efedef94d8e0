"""Reads time columns in the formats that loggers and spreadsheets use."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.data.readers.table import Table, split_words
from cellfed_core.data.readers.timestamps import parse_timestamps
from cellfed_core.data.readers.values import NotNumbersError, build_cell_error
from cellfed_core.errors import CellfedError

DAY_S = 86_400
TIME_WORDS = {"timestamp", "datetime", "time", "date", "utc", "unixtime", "ts", "t", "epoch"}
# Words allowed beside a time word. Any other word, as in "time of flight", indicates a measurement.
TIME_QUALIFIERS = {
    "stamp", "unix", "posix", "gps", "gmt", "local", "system", "elapsed", "relative", "rel", "frame", "log", "sample",
    "record", "event", "measurement", "scan", "rx", "received", "start", "in", "iso", "interval", "s", "sec", "secs",
    "seconds", "ms", "millis", "us", "ns", "min", "h",
}  # fmt: skip


class InvalidTimesError(CellfedError):
    """The column holds times, but one is ambiguous, missing or malformed."""


def is_time_column_name(name: str) -> bool:
    """Return whether the column `name` consists of time words and their qualifiers."""
    words = set(split_words(name))
    is_temperature = words & TIME_WORDS == {"t"} and name.strip()[0] != "t"  # uppercase "T" denotes a temperature
    return bool(words & TIME_WORDS) and words <= TIME_WORDS | TIME_QUALIFIERS and not is_temperature


def read_times(
    table: Table, names: Sequence[str], day_first: bool | None = None, allows_months: bool = False
) -> NDArray[np.float64]:
    """Read the columns `names` of `table` as seconds; a numeric column is returned unchanged.

    Several columns, such as a date and a clock time, are joined. `day_first` resolves ambiguous dates.
    With `allows_months`, a value such as 2026-01 is the first day of that month.
    """
    if len(names) == 1:
        with suppress(NotNumbersError):
            (numbers,) = table.read_numbers(names)
            if numbers.ndim == 1 and not (is_finite := np.isfinite(numbers)).all():
                raise _build_time_error(table, ~is_finite, names[0], "the time is missing")
            if numbers.ndim == 1 and not _are_compact_dates(numbers):
                return numbers.astype(float)
    texts = table.read_texts(names[0])
    for name in names[1:]:
        # A spreadsheet stores a date-only value with the time 00:00:00.
        texts = np.strings.add(np.strings.add(np.strings.replace(texts, " 00:00:00", ""), " "), table.read_texts(name))
    unique_texts, first_rows, codes = np.unique(texts, return_index=True, return_inverse=True)
    if allows_months:
        unique_texts = np.array([re.sub(r"^\s*(\d{4}-\d\d)\s*$", r"\1-01", text) for text in unique_texts], str)
    day_first_options = [True, False] if day_first is None else [day_first]
    interpretations = [parse_timestamps(unique_texts, order) for order in day_first_options]
    complete = [seconds for seconds in interpretations if not np.isnan(seconds).any()]
    if not complete:
        is_unparsed = np.isnan(min(interpretations, key=lambda seconds: np.isnan(seconds).sum()))
        row = int(first_rows[is_unparsed].min())
        problem = f"{str(texts[row])!r:.60} is not a time" if texts[row].strip() else "the time is missing"
        raise _build_time_error(table, is_unparsed[codes], names[0], problem)
    differing = np.flatnonzero(np.abs((complete[0] - complete[0][0]) - (complete[-1] - complete[-1][0])) > 1e-3)
    if len(differing):
        row = int(first_rows[differing].min())
        problem = f"{texts[row]} can be read in two ways; set data.day_first to true or false"
        raise InvalidTimesError(str(build_cell_error(table, row, names[0], problem)))
    return _unwrap_midnight(complete[0][codes])


def find_time_column(
    table: Table, candidates: Sequence[str], day_first: bool | None = None
) -> tuple[list[str], Any] | None:
    """Detect the time columns among `candidates` by name and values. Return their names and times, or None."""
    return select_time_column(table, list(filter(is_time_column_name, candidates)), day_first)


def select_time_column(table: Table, candidates: Sequence[str], day_first: bool | None) -> tuple[list[str], Any] | None:
    """Return the columns among `candidates` whose values can order the rows, with their times, or None."""
    dates = [name for name in candidates if "date" in split_words(name)]
    date_clock_pairs = [[date, clock] for date in dates[:1] for clock in candidates if clock not in dates]
    matches, errors = [], []
    for names in (*date_clock_pairs, *([name] for name in candidates)):
        try:
            times = read_times(table, names, day_first)
        except InvalidTimesError as error:
            errors.append(error)
            continue
        except CellfedError:
            continue
        # A duration fluctuates between rows, whereas a timestamp mostly increases or counts from a distant epoch. A
        # time of day counts from midnight, regardless of the column name.
        is_timestamp = times.min(initial=np.inf) > 1e8 or (
            "timestamp" in "".join(split_words(names[0])) and ":" not in table.read_texts(names[0])[0]
        )
        if len(times) and np.ptp(times) > 0 and (is_timestamp or _is_mostly_monotonic(times)):
            matches.append((names, times))
    # If a date and clock pair is invalid, do not fall back to one of its columns.
    if errors and not any(len(names) > 1 or not date_clock_pairs for names, _ in matches):
        raise errors[0]
    return max(matches, key=lambda pair: len(np.unique(pair[1])), default=None)


def _is_mostly_monotonic(times: NDArray[Any]) -> bool:
    steps = np.diff(times)
    return bool(np.mean(steps < 0) < 0.25 or np.mean(steps > 0) < 0.1)


def _build_time_error(table: Table, is_unparsed: NDArray[np.bool_], name: str, problem: str) -> CellfedError:
    error = build_cell_error(table, int(is_unparsed.argmax()), name, problem)
    return InvalidTimesError(str(error)) if is_unparsed.mean() < 0.2 else error


def _are_compact_dates(numbers: NDArray[Any]) -> bool:
    """Return whether `numbers` are dates such as 20191214101630, which are not linear in time."""
    if not len(numbers) or (numbers % 1).any():
        return False
    bounds = [str(int(bound)) for bound in (numbers.min(), numbers.max())]
    has_date_digits = all(len(bound) in (8, 12, 14) and "1970" <= bound < "2100" for bound in bounds)
    return has_date_digits and not np.isnan(parse_timestamps(np.array(bounds), day_first=True)).any()


def _unwrap_midnight(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """For clock times without a date, add a day to `seconds` at each step from the last hour to the first."""
    if not len(seconds) or seconds.max() >= DAY_S or np.mean(np.diff(seconds, prepend=0) < 0) > 0.25:
        return seconds
    return np.asarray(seconds + DAY_S * np.cumsum(np.diff(seconds, prepend=0) < 3600 * 2 - DAY_S))
