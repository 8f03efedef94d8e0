"""Validation of a selection policy's return value."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from cellfed_core.errors import CellfedError
from central_node.selection.candidates import Allocation, Candidates, Indices
from central_node.selection.forecast import MIN_POWER_DBM

# The maximum rounding error of a conversion from decibels to watts and back.
ROUNDING_TOLERANCE_DB = 1e-9


class SelectionResult(NamedTuple):
    """The selected indices in id order, with the blocks and powers that the policy assigned, keyed by index."""

    subnodes: list[int]
    blocks: dict[int, int]
    power_dbm: dict[int, float]


class _PolicyResultError(Exception):
    pass


def validate_policy_result(result: object, candidates: Candidates) -> SelectionResult:
    """Convert a policy's `result` to a `SelectionResult`. Raise `CellfedError` if it is invalid for `candidates`."""
    subnodes, blocks, power_dbm = result if isinstance(result, Allocation) else (result, None, None)
    try:
        selected = _validate_subnodes(subnodes, candidates).tolist()
        return SelectionResult(
            sorted(selected),
            {} if blocks is None else dict(zip(selected, _validate_blocks(blocks, selected, candidates), strict=True)),
            {}
            if power_dbm is None
            else dict(zip(selected, _validate_powers(power_dbm, len(selected), candidates), strict=True)),
        )
    except _PolicyResultError as error:
        raise CellfedError(f"selection policy {candidates.settings.policy!r} {error}") from None


def _parse_indices(value: object, description: str) -> Indices:
    try:
        indices = np.asarray(value)
    except ValueError:
        indices = np.asarray(value, object)
    if indices.size and (indices.ndim != 1 or indices.dtype.kind not in "iu"):
        hint = "; blocks and powers go in a cellfed.Allocation" * isinstance(value, tuple)
        raise _PolicyResultError(f"must return {description}, but returned {indices.tolist()!r:.60}{hint}")
    return indices.astype(np.intp)


def _validate_subnodes(value: object, candidates: Candidates) -> Indices:
    selected, count = _parse_indices(value, "a list or array of integer indices"), len(candidates.ids)
    if not selected.size:
        raise _PolicyResultError("selected no subnode")
    if (ordered := np.sort(selected))[0] < 0 or ordered[-1] >= count:
        raise _PolicyResultError(
            f"returned index {ordered[0] if ordered[0] < 0 else ordered[-1]}, outside 0 to {count - 1}"
        )
    if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        raise _PolicyResultError(f"selected {candidates.ids[repeated[0]]!r} twice")
    if len(selected) > candidates.limit:
        raise _PolicyResultError(
            f"selected {len(selected)} subnodes, but radio.resource_blocks is {candidates.blocks}, less any in use; "
            "select at most candidates.limit"
        )
    return selected


def _validate_blocks(value: object, selected: list[int], candidates: Candidates) -> list[int]:
    candidates.require_forecast()
    blocks, count = _parse_indices(value, "its blocks as integers"), candidates.blocks or len(candidates.ids)
    if len(blocks) != len(selected):
        raise _PolicyResultError(f"returned {len(blocks)} blocks for {len(selected)} subnodes")
    if (out_of_range := blocks[(blocks < 0) | (blocks >= count)]).size:
        raise _PolicyResultError(f"returned block {out_of_range[0]}, outside 0 to {count - 1}")
    cells = [0] * len(selected) if candidates.cell is None else candidates.cell[selected].tolist()
    ((_, block), subnode_count), *_ = Counter(zip(cells, blocks.tolist(), strict=True)).most_common(1)
    if subnode_count > 1:
        raise _PolicyResultError(f"gave block {block} to {subnode_count} subnodes of one cell")
    return list(blocks.tolist())


def _validate_powers(value: object, count: int, candidates: Candidates) -> list[float]:
    forecast = candidates.require_forecast()
    if not forecast.depends_on_power:
        raise _PolicyResultError("chose transmit powers, which have no effect with radio.rate_table")
    try:
        power_dbm = np.broadcast_to(np.asarray(value, float), count)
    except (TypeError, ValueError):
        raise _PolicyResultError(
            f"must return one power, or one for each of its {count} subnodes, not {value!r:.60}"
        ) from None
    is_allowed = (power_dbm >= MIN_POWER_DBM - ROUNDING_TOLERANCE_DB) & (
        power_dbm <= forecast.max_power_dbm + ROUNDING_TOLERANCE_DB
    )
    if not is_allowed.all():
        raise _PolicyResultError(
            f"returned a power of {power_dbm[~is_allowed][0]:g} dBm, outside {MIN_POWER_DBM:g} to "
            f"radio.subnode_power_dbm = {forecast.max_power_dbm:g}"
        )
    return list(power_dbm.tolist())
