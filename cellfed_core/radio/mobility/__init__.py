"""Mobility models. A subnode's position depends only on its key and the emulated time."""

from collections.abc import Callable
from typing import Protocol

from cellfed_core.radio.geometry import Points, SiteLayout
from cellfed_core.radio.keyed_random import Floats, Ints, Keys
from cellfed_core.radio.mobility.linear import StraightMobility, WithinCellMobility
from cellfed_core.radio.mobility.waypoints import RandomWaypoints


class Mobility(Protocol):
    """The interface of a mobility model."""

    layout: SiteLayout

    def compute_home_cells(self, keys: Keys) -> Ints:
        """Return the initial cell for each of `keys`."""

    def compute_positions(self, keys: Keys, elapsed_s: float) -> Points: ...

    def compute_travelled_m(self, keys: Keys, elapsed_s: float) -> Floats:
        """Return the distance in metres that each of `keys` has moved by `elapsed_s`, or one value for all.

        Shadowing is a function of this distance.
        """


MOBILITY_MODELS: dict[str, Callable[[SiteLayout, float], Mobility]] = {
    "within_cell": WithinCellMobility,
    "straight": StraightMobility,
    "waypoints": RandomWaypoints,
}
