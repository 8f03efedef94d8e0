"""The input and result types of a selection policy, and the policy registry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cellfed_core.common.registry import Registry
from cellfed_core.config.schema.radio import Selection
from cellfed_core.errors import CellfedError
from central_node.selection.forecast import Channel, Forecast

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


def _make_empty_array() -> Floats:
    return np.empty(0)


@dataclass(frozen=True)
class Candidates:
    """The subnodes that could train in a round. Every array is in the order of `ids`, which is sorted."""

    ids: Sequence[str]
    age_s: Floats
    time_s: Floats
    """The expected time to download, train and upload, on its median block; always positive."""
    weight: Floats
    samples: Floats
    last_round: NDArray[np.int64]
    """The round in which each subnode was last selected; 0 if it never was."""
    blocks: int | None
    """The number of free resource blocks; None if unlimited."""
    round: int
    settings: Selection
    rng: np.random.Generator
    loss: Floats = field(default_factory=_make_empty_array)
    """The validation loss reported with each subnode's last upload; NaN before its first upload."""
    update_norm: Floats = field(default_factory=_make_empty_array)
    """The norm of each subnode's last aggregated update; NaN before its first one."""
    energy_spent_j: Floats = field(default_factory=_make_empty_array)
    energy_left_j: Floats = field(default_factory=_make_empty_array)
    """The remaining battery energy; infinite without a battery."""
    served_bps: Floats = field(default_factory=_make_empty_array)
    """The moving average of each subnode's uplink rate. A round without an upload counts as zero."""
    cell: NDArray[np.int64] | None = None
    forecast: Forecast | None = None
    lost_rounds: int = 0
    """The number of rounds repeated so far because their uploads were lost. A repeat does not advance `round`."""

    @property
    def limit(self) -> int:
        """The maximum number of subnodes that a policy may select."""
        return min(self.blocks or len(self.ids), len(self.ids))

    @cached_property
    def channel(self) -> Channel:
        """The channel at the default transmit powers, with a row for each subnode and a column for each free block."""
        return self._broadcast_to_blocks(self.require_forecast().default_channel)

    def channel_at(self, power_dbm: ArrayLike) -> Channel:
        """Return `channel` at the transmit power `power_dbm`: a scalar, or one value per subnode."""
        return self._broadcast_to_blocks(self.require_forecast().compute_channel(power_dbm))

    @cached_property
    def arrival(self) -> Floats:
        """The probability that each subnode's upload arrives, on its median block."""
        return np.median(self.forecast.default_channel.arrival, axis=1) if self.forecast else np.ones(len(self.ids))

    def require_forecast(self) -> Forecast:
        """Return `forecast`, or raise `CellfedError` if the scenario has no `[radio]`."""
        if self.forecast is None:
            raise CellfedError(f"selection policy {self.settings.policy!r} uses channel state, so it needs a [radio]")
        return self.forecast

    def _broadcast_to_blocks(self, channel: Channel) -> Channel:
        return Channel(*(np.broadcast_to(matrix, (len(self.ids), self.blocks or len(self.ids))) for matrix in channel))


class Allocation(NamedTuple):
    """A policy result that specifies resource blocks or transmit powers in addition to the subnodes."""

    subnodes: Sequence[int] | Indices
    blocks: Sequence[int] | Indices | None = None
    """A column index of `Candidates.channel` for each of `subnodes`. It must be unique within a cell."""
    power_dbm: ArrayLike | None = None
    """A scalar, or one value for each of `subnodes`; at most `radio.subnode_power_dbm`."""


Policy = Callable[[Candidates], Sequence[int] | Indices | Allocation]
policies: Registry[Policy] = Registry("selection policy")


def compute_selection_size(candidates: Candidates) -> int:
    """Return the number of `candidates` to select according to `selection.fraction`."""
    fraction = candidates.settings.fraction or (1.0 if candidates.blocks else 0.5)
    return min(max(round(fraction * len(candidates.ids)), 1), candidates.limit)


def find_top_indices(values: Floats, eligible: Indices, count: int) -> Indices:
    """Return the `count` indices of `eligible` (ascending) with the largest `values`.

    Runs in linear time. Ties are broken in favour of the lowest index.
    """
    if not 0 < count < len(eligible):
        return eligible[:count]
    eligible_values = values[eligible]
    threshold = np.partition(eligible_values, -count)[-count]
    return np.concatenate([eligible[eligible_values > threshold], eligible[eligible_values == threshold]])[:count]
