"""HeteroFL: a subnode trains the leading units of each hidden layer, as many as its capability allows.

Each width is a model variant, so the server averages every weight over the subnodes that have it, and a subnode
receives, trains and uploads only its slice. The paper's Scaler and static BatchNorm belong to its modules.

Diao et al., "HeteroFL: Computation and Communication Efficient Federated Learning for Heterogeneous Clients",
ICLR 2021.
"""

import bisect
import logging
import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PositiveFloat

import cellfed
from cellfed_core.common.seeds import derive_seed
from cellfed_core.config.schema.radio import REFERENCE_FLOPS_PER_SAMPLE, Radio

log = logging.getLogger("cellfed")

# The other built-in structures have no hidden layers, or concatenate gates or heads along a layer's width.
UNSLICEABLE_STRUCTURES = ("rnn", "transformer", "svm", "forest", "echo")


@cellfed.method
class HeteroFL(cellfed.Method):
    """FedAvg over nested slices of the global model."""

    widths: list[Annotated[float, Field(gt=0, le=1)]] = Field(default=[0.25, 0.5, 1.0], min_length=1)
    """The fraction of each layer's width for each capability group, slowest first."""
    bounds: list[PositiveFloat] = Field(default=[0.6, 1.6])
    """The capabilities between the groups, as multiples of the radio's median speed. The default gives thirds."""

    def check(self, scenario: cellfed.Scenario) -> None:
        if len(self.widths) != len(self.bounds) + 1:
            raise cellfed.CellfedError("methods.heterofl.widths needs one value more than methods.heterofl.bounds")
        if (structure := scenario.model.structure) in UNSLICEABLE_STRUCTURES:
            log.warning("heterofl cannot slice the structure %r, so every subnode trains all of it", structure)

    def choose_sizes(
        self, scenario: cellfed.Scenario, sizes: Any, subnode_id: str, capability: float
    ) -> Mapping[str, Any]:
        if scenario.model.structure in UNSLICEABLE_STRUCTURES:
            return {}
        if capability:
            radio = scenario.radio or Radio()
            median_speed = radio.samples_per_s or radio.flops_per_s / REFERENCE_FLOPS_PER_SAMPLE
            group = bisect.bisect_right(sorted(self.bounds), capability / median_speed)
        else:  # unknown, as in a simulation without a radio
            group = derive_seed(scenario.seed, "width", subnode_id) % len(self.widths)
        fraction = self.widths[group]
        return {
            name: [math.ceil(fraction * width) for width in getattr(sizes, name)] for name in ("hidden", "channels")
        }
