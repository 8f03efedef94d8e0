"""Applies `[attack]` to a round's decoded uploads. Here an attack can read every honest update, wherever it trained."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ai_mgmt_node.aggregation.outliers import DecodedUpload
from cellfed_core.attacks.corruption import corrupt_bundles
from cellfed_core.config import Scenario
from cellfed_core.methods.weights import Weights


def apply_attack(scenario: Scenario, round_number: int, uploads: dict[str, DecodedUpload]) -> dict[str, str]:
    """Replace the attackers' entries in `uploads`, and return the rejection reason of those that are not finite.

    If only the sum of the uploads is available, the attackers have corrupted their updates before uploading.
    """
    if scenario.attack.kind == "none" or scenario.sum_only_setting:
        return {}
    bundles_by_id = {subnode_id: (upload.bundles, upload.base_weights) for subnode_id, upload in uploads.items()}
    rejected = {}
    for subnode_id, bundles in corrupt_bundles(scenario, round_number, bundles_by_id).items():
        upload, bases = uploads[subnode_id], uploads[subnode_id].base_weights
        models = {name: bundle for name, bundle in bundles.items() if isinstance(bundle, Weights)}
        update_norm = math.hypot(*((models[name] - bases.get(name, 0)).norm() for name in bases or models))
        if math.isfinite(update_norm) and _is_finite(bundles):
            uploads[subnode_id] = replace(upload, bundles=bundles, update_norm=update_norm)
        else:
            rejected[subnode_id] = "non-finite values"
            del uploads[subnode_id]
    return rejected


def _is_finite(value: object) -> bool:
    return all(map(_is_finite, value.values())) if isinstance(value, Mapping) else bool(np.isfinite(value).all())  # type: ignore[call-overload]
