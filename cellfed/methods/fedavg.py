"""FedAvg, and FedAvg with server momentum.

McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", AISTATS 2017.
Hsu, Qi and Brown, "Measuring the Effects of Non-Identical Data Distribution for Federated Visual Classification", 2019.
"""

from typing import ClassVar

import cellfed


@cellfed.method
class FedAvg(cellfed.Method):
    """G <- sum_k alpha_k M_k, with alpha_k = n_k / sum n."""

    tuned: ClassVar = {"federation.server_momentum": (0.0,)}


@cellfed.method
class FedAvgM(cellfed.Method):
    """FedAvg with server momentum."""

    server_momentum = 0.7
