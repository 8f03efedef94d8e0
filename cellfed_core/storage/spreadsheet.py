"""Escaping of CSV cells against formula injection."""

import re


def escape_csv_cell(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula. Numbers are unchanged."""
    is_formula = re.match(r"[\t\r]|\s*[=+@-]", cell) and not re.fullmatch(r"[+-]\d+(\.\d+)?", cell)
    return f"'{cell}" if is_formula else cell
