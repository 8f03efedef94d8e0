"""FedProx: adds the proximal term mu |w - G|^2.

Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020, whose mu is twice this one.
"""

from typing import ClassVar

import cellfed
from cellfed import Bundles, Local


@cellfed.method
class FedProx(cellfed.Method):
    """FedAvg with a proximal term weighted by `federation.fedprox_mu`."""

    reads = ("federation.fedprox_mu",)
    tuned: ClassVar = {"federation.fedprox_mu": (0.001, 0.01, 0.1)}

    def train(self, local: Local, received: Bundles) -> Bundles:
        model = received["model"]
        return {"model": local.fit(model, anchor=model, mu=local.settings.federation.fedprox_mu)}
