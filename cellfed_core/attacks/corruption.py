"""Replaces the updates in the attackers' bundles with the results of `attack.kind`, for any method.

An update is the change of a trainable vector from the bundle that was delivered under the same name or, without one,
the vector itself. Float arrays such as prototypes are attacked too; numbers, integer arrays and buffers are not.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from cellfed_core.attacks.kinds import attacks
from cellfed_core.common.seeds import create_generator
from cellfed_core.config import SubnodeSettings
from cellfed_core.errors import CellfedError
from cellfed_core.methods.bundles import Bundles
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol.layout import Vector

UpdateKey = tuple[str, int | str, int]
"""The bundle name, the part or array name within the bundle, and the update's length."""


def corrupt_bundles(
    settings: SubnodeSettings, round_number: int, uploads: Mapping[str, tuple[Bundles, Bundles]]
) -> dict[str, Bundles]:
    """Return the corrupted bundles of each attacker in `uploads`, the uploaded and delivered bundles by subnode id.

    If no honest subnode uploaded a bundle, the attacker's update substitutes for the honest ones.
    """
    attack, corrupted = settings.attack, {}
    updates = {subnode_id: dict(_iter_updates(*upload)) for subnode_id, upload in uploads.items()}
    attacker_ids = list(filter(attack.is_attacker, uploads))
    honest_updates: dict[UpdateKey, list[Vector]] = defaultdict(list)
    for subnode_id in sorted(uploads.keys() - set(attacker_ids)):
        for key, update in updates[subnode_id].items():
            honest_updates[key].append(update)

    @cache
    def stack_honest_updates(key: UpdateKey) -> Vector:
        matrix = np.stack(honest_updates[key])
        matrix.flags.writeable = False
        return matrix

    options = {} if attack.scale is None else {"scale": attack.scale}
    for subnode_id in attacker_ids:
        rng = create_generator(settings.seed, "attack", subnode_id, round_number)
        bundles, delivered = dict(uploads[subnode_id][0]), uploads[subnode_id][1]
        for key, update in updates[subnode_id].items():
            honest_matrix = stack_honest_updates(key) if key in honest_updates else update[None]
            forged = np.asarray(attacks[attack.kind](update.copy(), honest_matrix, rng, **options))
            if forged.dtype.kind not in "iuf":
                found = repr(forged.item()) if forged.size == 1 else f"{forged.dtype} values"
                raise CellfedError(f"attack {attack.kind!r} must return an array of real numbers, not {found:.40}")
            if forged.size != update.size:
                raise CellfedError(f"attack {attack.kind!r} must return {update.size} values, not {forged.size}")
            if not np.array_equal(forged := forged.reshape(-1), update):  # adding the base again would round
                bundles[key[0]] = _replace_update(bundles[key[0]], delivered.get(key[0]), key[1], forged)
        corrupted[subnode_id] = bundles
    return corrupted


def _iter_updates(bundles: Bundles, delivered: Bundles) -> Iterator[tuple[UpdateKey, Vector]]:
    for name, bundle in bundles.items():
        if isinstance(bundle, Weights):
            for part, vector in sorted(bundle.vectors.items()):
                size = bundle.layout[part].trainable_size
                yield (name, part, size), vector[:size] - _get_base(delivered.get(name), part, size)
            continue
        for array_name, array in (bundle if isinstance(bundle, dict) else {"": bundle}).items():
            if np.ndim(array) and array.dtype.kind == "f":
                yield (name, array_name, array.size), array.reshape(-1)


def _get_base(delivered: object, part: Any, size: int) -> Vector | float:
    return delivered.vectors[part][:size] if isinstance(delivered, Weights) and part in delivered.vectors else 0.0


@np.errstate(over="ignore")  # the upload validation reports non-finite values
def _replace_update(bundle: Any, delivered: object, part: Any, update: Vector) -> Any:
    if isinstance(bundle, Weights):
        vector = bundle.vectors[part].copy()
        vector[: len(update)] = _get_base(delivered, part, len(update)) + update
        return bundle | Weights(bundle.layout, {part: vector})
    if isinstance(bundle, dict):
        return bundle | {part: _replace_update(bundle[part], None, part, update)}
    return update.reshape(bundle.shape).astype(bundle.dtype)
