"""Detects rows that a sliding window extracted from one series."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.data.shard import Rows

SNIPPET_ROW_COUNT = 12
MAX_COLUMNS = 4096
MAX_HOP = 64
MIN_MATCHED_VALUES = 5


def has_sliding_windows(rows: Rows) -> bool:
    """Return whether a column of `rows` repeats another with a lag of one row, in most sampled snippets."""
    if len(rows) <= SNIPPET_ROW_COUNT:
        return False
    values = rows.features.reshape(len(rows), -1)[:, :MAX_COLUMNS]
    matches = []
    for start in np.linspace(0, len(rows) - SNIPPET_ROW_COUNT - 1, 7).astype(int):
        snippet = values[start : start + SNIPPET_ROW_COUNT + 1]
        if rows.targets.dtype.kind == "f":
            snippet_targets = rows.targets[start : start + len(snippet)].reshape(len(snippet), -1)[:, :MAX_COLUMNS]
            snippet = np.c_[snippet, snippet_targets]
        columns = snippet.astype(np.float32).T
        previous_columns = {column[:-1].tobytes() for column in columns[_are_distinctive(columns[:, :-1])]}
        if previous_columns:
            matches.append(any(column[1:].tobytes() in previous_columns for column in columns))
    return 2 * sum(matches) > len(matches)


def find_last_targets(rows: Rows) -> NDArray[Any] | None:
    """Return each target's latest past value from the features of `rows`, or None if a target has no such feature."""
    if rows.targets.dtype.kind != "f" or rows.targets.ndim != 2 or len(rows) < 3 * SNIPPET_ROW_COUNT:
        return None
    values = rows.features.reshape(len(rows), -1)
    columns = [_find_lagged_column(target, values) for target in rows.targets.astype(np.float32).T]
    return None if -1 in columns else values[:, columns].astype(float)


def are_shuffled_windows(features: NDArray[Any]) -> bool:
    """Return whether the suffix of most rows of `features` is the prefix of another row."""
    values = features.reshape(len(features), -1)
    step = int(np.prod(features.shape[2:]))
    probes = values[np.linspace(0, len(values) - 1, 24).astype(int)]
    probes = probes[_are_distinctive(probes)]
    if len(probes) < 8:
        return False
    order = np.argsort(values[:, 0], kind="stable")
    first_values = values[order, 0]

    def has_continuation(probe: NDArray[Any], hop: int) -> bool:
        low = np.searchsorted(first_values, probe[hop], "left")
        high = np.searchsorted(first_values, probe[hop], "right")
        candidates = order[low:high]
        for offset in range(1, min(len(probe) - hop, 32)):
            if not len(candidates := candidates[values[candidates, offset] == probe[hop + offset]]):
                return False
        return bool(_are_distinctive(probe[None, hop : hop + 32])[0])

    hops = range(step, min(values.shape[1] - MIN_MATCHED_VALUES, MAX_HOP * step) + 1, step)
    return any(
        any(has_continuation(probe, hop) for probe in probes[:4])
        and np.mean([has_continuation(p, hop) for p in probes]) > 0.6
        for hop in hops
    )


def _are_distinctive(snippets: NDArray[Any]) -> NDArray[np.bool_]:
    """Mask out the `snippets` that could match by chance: those with few distinct values or a constant step."""
    if snippets.shape[1] < MIN_MATCHED_VALUES:
        return np.zeros(len(snippets), bool)
    snippets = snippets.astype(float)
    distinct_counts = (np.diff(np.sort(snippets, axis=1), axis=1) > 0).sum(axis=1) + 1
    steps = np.diff(snippets, axis=1)
    is_counter = np.isclose(steps, np.median(steps, axis=1, keepdims=True), rtol=1e-3, atol=0).mean(axis=1) > 0.7
    return np.asarray((distinct_counts >= 4) & ~is_counter)


def _find_lagged_column(target: NDArray[Any], values: NDArray[Any]) -> int:
    """Return the column of `values` that repeats `target` with the shortest delay, or -1."""
    sample = np.linspace(0, len(target) // 2, 32).astype(int)
    for delay in range(1, min(MAX_HOP, len(target) // 2 - 1)):
        match_fractions = (values[sample + delay].astype(np.float32) == target[sample, None]).mean(axis=0)
        if match_fractions.max() > 0.85:
            return int(match_fractions.argmax())
    return -1
