"""Cell selection and measurement reporting: event A3 of 3GPP TS 38.331, 5.5.4.4.

Measurements exclude fading, so the layer 3 filter that would average it is omitted, as are cell-specific and
frequency-specific offsets.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.keyed_random import Floats, Ints
from cellfed_core.radio.network import RadioNetwork

MEASUREMENT_PERIOD_S = 0.04


class A3Report(NamedTuple):
    """A subnode's report that the `target` cell is stronger than its `serving` cell."""

    subnode: str
    serving: int
    target: int
    serving_dbm: float
    target_dbm: float


def find_best_cells(
    network: RadioNetwork, ids: Sequence[str], elapsed_s: float, excluded_cells: Collection[int] = ()
) -> list[int]:
    """Return the strongest cell for each of `ids` at `elapsed_s`, ignoring `excluded_cells`.

    With a rate table, this is the subnode's current cell or else the nearest one to it.
    """
    if network.rate_table:
        sites = network.layout.sites
        levels = -np.abs(sites[network.get_serving_cells(ids)][:, None] - sites).round(6)
    else:
        levels = network.compute_received_dbm(ids, elapsed_s)
    levels[:, list(excluded_cells)] = -np.inf
    return [int(cell) for cell in levels.argmax(axis=1)]


def collect_a3_reports(
    network: RadioNetwork, serving: Mapping[str, int], elapsed_s: float, excluded_cells: Collection[int] = ()
) -> list[A3Report]:
    """Return the A3 reports of the subnodes in `serving` at `elapsed_s`, in id order, ignoring `excluded_cells`."""
    if network.rate_table or network.settings.cells == 1:
        return []
    ids = sorted(serving)

    def measure_levels(rows: Ints, time_s: float) -> Floats:
        return network.compute_received_dbm([ids[row] for row in rows], time_s)

    cells = np.array([serving[subnode] for subnode in ids], np.int64)
    rows, targets = evaluate_a3_condition(network.settings, measure_levels, cells, elapsed_s, excluded_cells)
    return [
        A3Report(ids[row], int(cells[row]), int(target), float(levels[cells[row]]), float(levels[target]))
        for row, target, levels in zip(rows, targets, measure_levels(rows, elapsed_s), strict=True)
    ]


def evaluate_a3_condition(
    settings: Radio,
    measure_levels: Callable[[Ints, float], Floats],
    serving: Ints,
    now_s: float,
    excluded_cells: Collection[int] = (),
) -> tuple[Ints, Ints]:
    """Return the indices into `serving` of the subnodes that trigger event A3 at `now_s`, and their best target cells.

    A neighbour must satisfy the entering condition throughout `settings.time_to_trigger_s`:

        neighbour - hysteresis > serving + offset

    `measure_levels(rows, time_s)` returns levels in dBm, with one column per cell.
    """
    rows = np.arange(len(serving) if now_s >= settings.time_to_trigger_s else 0)
    latest_dbm = measure_levels(rows, now_s)
    is_satisfied = np.ones(latest_dbm.shape, bool)
    is_satisfied[:, list(excluded_cells)] = is_satisfied[rows, serving[rows]] = False
    period_count = int(np.ceil(round(settings.time_to_trigger_s / MEASUREMENT_PERIOD_S, 6)))
    for offset_s in np.linspace(0, settings.time_to_trigger_s, period_count + 1):
        levels = measure_levels(rows, now_s - offset_s) if offset_s else latest_dbm
        serving_dbm = np.take_along_axis(levels, serving[rows, None], axis=1)
        is_satisfied &= levels - settings.hysteresis_db > serving_dbm + settings.a3_offset_db
        is_candidate = is_satisfied.any(axis=1)
        rows, is_satisfied, latest_dbm = rows[is_candidate], is_satisfied[is_candidate], latest_dbm[is_candidate]
        if not len(rows):
            break
    return rows, np.where(is_satisfied, latest_dbm, -np.inf).argmax(axis=1)
