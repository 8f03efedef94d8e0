"""Large-scale propagation: the coupling loss between a cell and a point, before fading."""

from typing import Protocol

from cellfed_core.radio.geometry import Points
from cellfed_core.radio.keyed_random import Floats, Ints, Keys


class Propagation(Protocol):
    """The interface of a propagation model. `cells` has one row of indices per point, or one row for all."""

    def compute_loss_db(self, keys: Keys, points: Points, cells: Ints) -> Floats:
        """Return the coupling loss between `cells` and the subnodes with `keys` at `points`."""

    def compute_typical_loss_db(self, points: Points, cells: Ints) -> Floats:
        """Return the coupling loss between `cells` and a typical subnode at each of `points`."""
