"""Robust mixing, which applies under any `federation.aggregator` other than `mean`.

Clipping: a neighbour's offset counts with at most twice the larger of the subnode's and the median offset norm.

Trust: an individualized subnode tests one neighbour's model per round on its validation rows. That neighbour's weight
is then multiplied by min(1, reference loss / its loss) ^ 4, where the reference is the worse of the global model and
the subnode's personalized model. The record stores `trust`: by neighbour key, the factor and the round of its test.
"""

import math
import statistics
import zlib
from collections.abc import Mapping, Sequence

from cellfed import Bundles, Local, Server, Subnode, Upload, Weights

MAX_NORM_RATIO = 2.0
TRUST_EXPONENT = 4
MIN_TRUST = 1e-6
# A neighbour is tested if it has this weight in the mixture and no test within that many rounds.
MIN_TESTED_WEIGHT, RETEST_ROUNDS = 0.02, 20


def is_mixing_robust(server: Server) -> bool:
    """Return whether the run of `server` clips and tests neighbours."""
    return server.settings.federation.aggregator != "mean"


def compute_median_norm(offsets: Sequence[Weights]) -> float:
    """Return the median norm of `offsets`."""
    return statistics.median_low(offset.norm() for offset in offsets)


def clip_offset(offset: Weights, reference_norm: float) -> Weights:
    """Return `offset`, scaled down to at most MAX_NORM_RATIO times `reference_norm`."""
    max_norm, norm = MAX_NORM_RATIO * reference_norm, offset.norm()
    return offset if norm <= max_norm else offset * (max_norm / norm)


def apply_trust(subnode: Subnode, neighbour_weights: Mapping[str, float]) -> dict[str, float]:
    """Return `neighbour_weights` multiplied by the trust of `subnode`, and normalized to sum to 1."""
    weights = {name: weight * _get_test(subnode, name)[0] for name, weight in neighbour_weights.items()}
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


def choose_tested_neighbour(server: Server, subnode: Subnode, neighbour_weights: Mapping[str, float]) -> str | None:
    """Return the id with the largest of `neighbour_weights` among those that are due for a test, or None."""
    due_ids = [
        name
        for name, weight in neighbour_weights.items()
        if weight >= MIN_TESTED_WEIGHT and server.round - _get_test(subnode, name)[1] >= RETEST_ROUNDS
    ]
    return max(due_ids, key=neighbour_weights.__getitem__, default=None)


def compute_neighbour_key(neighbour_id: str) -> int:
    """Return the number under which a subnode reports its test of `neighbour_id`."""
    return zlib.crc32(neighbour_id.encode())


def measure_trust(local: Local, received: Bundles) -> Bundles:
    """Test the neighbour's model in `received`, and return the bundles that report the result; none without a test."""
    if "neighbour" not in received or "own" not in received:
        return {}
    model: Weights = received["model"]
    models = [model | received["neighbour"], model | received["own"]]
    if model.individualized_layers:  # Only `global_takes = "steps"` delivers the whole global model.
        models.append(model)
    loss, *reference_losses = (local.validation_loss(weights) for weights in models)
    trust = 1.0
    if loss is not None:
        reference_loss = max(value or 0.0 for value in reference_losses)
        relative_excess = (loss - reference_loss) / max(abs(reference_loss), 1e-12)  # a policy's loss may be negative
        trust = (1 + max(relative_excess, 0)) ** -TRUST_EXPONENT
    return {"trust": trust if math.isfinite(trust) else 0.0, "neighbour_key": received["neighbour_key"]}


def merge_trust(server: Server, upload: Upload) -> dict[str, list[float]]:
    """Return the `trust` of the subnode of `upload`, with the test that it reports and without the oldest."""
    tests = dict(upload.subnode.state.get("trust", {}))
    if "trust" in upload:
        trust, key = upload["trust"], upload["neighbour_key"]
        if not (isinstance(trust, float) and isinstance(key, int)):
            upload.reject("a trust report that is not a pair of numbers")
        tests.pop(str(key), None)
        tests[str(key)] = [min(max(trust, MIN_TRUST), 1.0), server.round]
    return dict(list(tests.items())[-4 * server.settings.personalization.neighbours :])


def _get_test(subnode: Subnode, neighbour_id: str) -> Sequence[float]:
    """Return the trust factor and the round of the last test of `neighbour_id`. An untested neighbour has trust 1."""
    test: Sequence[float] = subnode.state.get("trust", {}).get(str(compute_neighbour_key(neighbour_id)), (1, -math.inf))
    return test
