"""Joint selection of subnodes, blocks and powers that maximizes the received samples under time and energy limits.

Each pair of subnode and block gets the highest power within its energy budget, which minimizes its error rate. The
pairs that then meet the deadline are matched by the Hungarian algorithm.

Chen et al., "A Joint Learning and Communications Framework for Federated Learning over Wireless Networks", arXiv
1909.07972. The paper's objective corresponds to `age_weighted = false`.
"""

import numpy as np

from central_node.selection.assignment import TIE_BREAK_FRACTION, select_best_pairs
from central_node.selection.candidates import Allocation, Candidates, Floats, policies
from central_node.selection.efficiency import compute_utility
from central_node.selection.forecast import MIN_POWER_DBM, Channel, Forecast

POWER_STEP_DB = 1.0


@policies
def joint(candidates: Candidates) -> Allocation:
    """Select subnodes, blocks and powers for `candidates` under `selection.deadline_s` and `selection.energy_j`."""
    forecast, settings = candidates.require_forecast(), candidates.settings
    budget_j = np.minimum(candidates.energy_left_j, settings.energy_j or np.inf)[:, None]
    channel = _limit_power_to_budget(forecast, budget_j)
    limit_ratio = np.maximum(channel.energy_j / budget_j, channel.time_s / (settings.deadline_s or np.inf))
    is_feasible = limit_ratio <= max(1.0, limit_ratio.min())  # if no pair is feasible, relax the limits until one is

    expected_utility = compute_utility(candidates)[:, None] * channel.arrival
    tie_break = TIE_BREAK_FRACTION * (2 - channel.time_s / channel.time_s.max())
    value = expected_utility / (expected_utility.max() or 1.0) + tie_break
    subnodes, blocks, _ = select_best_pairs(candidates, np.where(is_feasible, value, 0.0), candidates.limit)
    rows = np.asarray(subnodes)
    columns = np.zeros_like(rows) if blocks is None else np.asarray(blocks)
    rows, columns = rows[is_retained := is_feasible[rows, columns]], columns[is_retained]
    power_dbm = channel.power_dbm[rows, columns] if forecast.depends_on_power else None
    return Allocation(rows, None if blocks is None else columns, power_dbm)


def _limit_power_to_budget(forecast: Forecast, budget_j: Floats) -> Channel:
    """Return the channel with each pair at the highest power within `budget_j`, or else at the maximum power.

    Powers are searched in steps, since the rate cap and retransmissions make the energy non-monotonic in the power.
    """
    channel = forecast.compute_channel(power_dbm := forecast.max_power_dbm)
    can_meet_budget = forecast.before_upload_j[:, None] < budget_j
    while forecast.depends_on_power and (power_dbm := power_dbm - POWER_STEP_DB) >= MIN_POWER_DBM:
        if not (is_over_budget := can_meet_budget & (channel.energy_j > budget_j)).any():
            break
        lower_power_channel = forecast.compute_channel(power_dbm)
        is_better = is_over_budget & (lower_power_channel.energy_j <= budget_j)
        channel = Channel(
            *(np.where(is_better, new, old) for new, old in zip(lower_power_channel, channel, strict=True))
        )
    return channel
