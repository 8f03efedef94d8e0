"""Parses dates and clock times with DuckDB's strptime."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# A sign starts a UTC offset only after a clock time, since a hyphen also separates fields.
OFFSET_PATTERN = r"(?::\d\d|[T _]\d\d\.?\d\d)[^-+]*([-+]\d\d(?::?\d\d)?)$"
IGNORED_TOKENS = ["t", "z", "utc", "gmt", "h", "m", "s", "mon", "tue", "wed", "thu", "fri", "sat", "sun"]
CLOCK_FORMATS = ["%H %M %S", "%H %M", "%H %M %S %n", "%I %M %S %p", "%I %M %p", "%I %M %S %n %p"]
CLOCK_FORMATS += ["%H%M%S", "%H%M", "%H%M%S %n"]
# The text is split into numbers and words, so the formats need not list every separator. Three tokens are the date.
PARSE_QUERY = r"""
WITH tokenized AS (
    SELECT regexp_extract(text, $offset_pattern, 1) AS utc_offset, '.' IN text[2:3] AS is_dotted,
        if(':' IN text[2:3], '1970-01-01 ', '') || lower(text[:len(text) - len(utc_offset)]) AS local_text,
        regexp_extract_all(regexp_replace(local_text, '^\W?(\d{4})(\d\d)(\d\d)', '\1 \2 \3 '), '\d+|\pL+') AS words,
        [if(word >= 'a', word[:3], word) FOR word IN words IF word[:3] NOT IN $ignored] AS tokens
    FROM texts
), fields AS (
    SELECT *, array_to_string(tokens[:3], ' ') AS date_text,
        regexp_replace(array_to_string(tokens[4:], ' '), '^(\d{3}|\d{5})\b', '0\1') AS clock_text
    FROM tokenized
), parsed AS (
    SELECT *, if(is_dotted, try_strptime(date_text, $dotted_dates), try_strptime(date_text, $dates)) AS date,
        if(clock_text = '', 0, epoch(try_strptime(clock_text, $clocks)::TIME)) AS clock_s,
        if(utc_offset = '', 0, epoch(try_strptime('1970 ' || utc_offset, '%Y %z'))) AS shift_s
    FROM fields
)
SELECT shift_s + coalesce(
    if(year(date) >= 1000, epoch(date) + clock_s, NULL),
    epoch(try_strptime(date_text || ' ' || clock_text, '%b %d %H %M %S %Y'))
) AS seconds FROM parsed"""


def parse_timestamps(texts: NDArray[Any], day_first: bool) -> NDArray[np.float64]:
    """Return `texts` as Unix seconds, or NaN if invalid. `day_first` does not apply to dates such as 1.2.2024."""
    from cellfed_core.data.readers.sql_table import open_database  # DuckDB is not needed at start-up

    parameters = {
        "offset_pattern": OFFSET_PATTERN,
        "ignored": IGNORED_TOKENS,
        "dates": _list_date_formats("%d %m" if day_first else "%m %d"),
        "dotted_dates": _list_date_formats("%d %m"),
        "clocks": CLOCK_FORMATS,
    }
    with open_database("the time column") as database:
        database.register("texts", {"text": texts.astype(object)})
        return np.asarray(np.ma.filled(database.execute(PARSE_QUERY, parameters).fetchnumpy()["seconds"], np.nan))


def _list_date_formats(numeric_order: str) -> list[str]:
    """List the strptime date formats for `numeric_order`. %Y also matches two digits, so it follows %y."""
    return [*(f"{day} {year}" for day in (numeric_order, "%d %b", "%b %d") for year in ("%y", "%Y")), "%Y %m %d"]
