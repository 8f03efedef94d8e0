"""Upgrades summary.json and rounds.csv."""

from collections.abc import Callable, Sequence
from typing import Any


def upgrade_summary(summary: dict[str, Any], compute_untrained_reason: Callable[[], str]) -> dict[str, Any]:
    """Return `summary` with the entries that `Result` reads.

    `compute_untrained_reason` supplies `global_untrained`, which version 1 does not store.
    """
    if int(summary["format_version"]) < 2:
        metric = {"global_mean": None} | summary["metric"]
        return summary | {"global_untrained": compute_untrained_reason(), "metric": metric}
    return summary


def upgrade_round_rows(lines: Sequence[bytes], columns: Sequence[str]) -> list[bytes]:
    """Return the `lines` of rounds.csv with the header `columns`, and empty cells in those that it lacks.

    The file stores no format version. Its header serves as one, since later versions only add columns.
    """
    names = [column.encode() for column in columns]
    rows = (dict(zip(lines[0].split(b","), line.split(b","), strict=False)) for line in lines[1:])
    return [b",".join(names), *(b",".join(row.get(name, b"") for name in names) for row in rows)]
