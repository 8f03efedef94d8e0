"""SQL expressions that parse locale-formatted numbers."""

SPACE_CHARACTERS = " \t\u00a0\u202f"
THOUSANDS_SEPARATOR_BY_MARK = {".": ",", ",": "."}


def _build_grouped_pattern(separators: str, mark: str) -> str:
    return f"[-+\u2212]?[1-9][0-9]{{0,2}}([{separators}][0-9]{{3}})+([{mark}][0-9]*)?"


def build_parse_number_sql(cell: str, text: str, mark: str) -> str:
    """Return SQL that parses `cell` with the decimal `mark`, thousands separators and a typographic minus.

    `text` is the trimmed `cell`. A direct cast is tried first, since the regular expressions are slow.
    """
    text, thousands_separator = f"replace({text}, '\u2212', '-')", THOUSANDS_SEPARATOR_BY_MARK[mark]
    separators = f"{thousands_separator}{SPACE_CHARACTERS}''\u2019"
    direct_cast = (
        f"CASE WHEN NOT contains({cell}, '{thousands_separator}') THEN try_cast(replace({cell}, "
        f"'{mark}', '.') AS DOUBLE) END"
    )
    grouped_pattern = _build_grouped_pattern(separators, mark)
    return f"""CASE WHEN {direct_cast} IS NOT NULL THEN {direct_cast} ELSE try_cast(replace(CASE
        WHEN regexp_full_match({text}, '{grouped_pattern}') THEN translate({text}, '{separators}', '')
        WHEN lower({text}) = 'true' THEN '1' WHEN lower({text}) = 'false' THEN '0'
        WHEN NOT contains({text}, '{thousands_separator}') THEN {text} END, '{mark}', '.') AS DOUBLE) END"""


def build_mark_count_sql(text: str, mark: str) -> str:
    """Return SQL that counts the values of `text` in which `mark` cannot be a thousands separator."""
    fraction = f"[-+\u2212]?[0-9{THOUSANDS_SEPARATOR_BY_MARK[mark]}{SPACE_CHARACTERS}]*[{mark}][0-9]+([eE][-+]?[0-9]+)?"
    grouped = _build_grouped_pattern(mark, THOUSANDS_SEPARATOR_BY_MARK[mark])
    return f"count_if(regexp_full_match({text}, '{fraction}') AND NOT regexp_full_match({text}, '{grouped}'))"


def build_is_numeric_sql(text: str) -> str:
    """Return SQL that is true for every `text` that `build_parse_number_sql` can parse with either mark."""
    return (
        f"regexp_full_match({text}, "
        f"'(?i)[-+\u2212]?[0-9.,{SPACE_CHARACTERS}''\u2019]+(e[-+\u2212]?[0-9]+)?|true|false')"
    )
