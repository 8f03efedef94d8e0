"""Validates `[attack]`, and draws the attackers."""

import inspect
from collections.abc import Sequence

from cellfed_core.attacks.kinds import attacks
from cellfed_core.common.seeds import derive_seed
from cellfed_core.config import Scenario
from cellfed_core.errors import CellfedError, suggest_choice

DEFAULT_ATTACKER_FRACTION = 0.25


def check_attack(scenario: Scenario, live: bool) -> None:
    """Raise CellfedError unless the attack of `scenario` can run. `live` is False for a simulation."""
    if (kind := scenario.attack.kind) == "none":
        return
    signature = inspect.signature(attacks[kind])
    if live:
        raise CellfedError(f"attack.kind = {kind!r} is only for `simulate`, `compare` and `sweep`")
    if kind == "label_flip" and scenario.data.task in ("echo", "reinforcement"):
        raise CellfedError(f"attack.kind = 'label_flip' needs labels, and the task {scenario.data.task!r} has none")
    if scenario.attack.scale is not None and "scale" not in signature.parameters:
        raise CellfedError(f"attack.scale is set, but attack {kind!r} has no parameter `scale`")
    try:
        signature.bind(None, None, None, **({} if scenario.attack.scale is None else {"scale": 1}))
    except TypeError as error:
        raise CellfedError(f"attack {kind!r} must take (update, honest_updates, rng): {error}") from None


def derive_attack_settings(scenario: Scenario, subnode_ids: Sequence[str]) -> dict[str, list[str]]:
    """Return the override of `attack.subnodes`, drawn from `subnode_ids`. A larger fraction only adds attackers."""
    attack = scenario.attack
    if attack.kind == "none":
        return {}
    fraction = DEFAULT_ATTACKER_FRACTION if attack.fraction is None else attack.fraction
    count = min(int(fraction * len(subnode_ids) + 0.5), len(subnode_ids) - 1)
    if not attack.subnodes:
        if fraction and not count:
            raise CellfedError(f"attack.fraction = {fraction:g} of {len(subnode_ids)} subnodes is no attacker")
        # The first subnode trains on all rows under `pooled`, which is a clean reference.
        ranked_ids = sorted(subnode_ids[1:], key=lambda subnode_id: derive_seed(scenario.seed, "attacker", subnode_id))
        return {"attack.subnodes": sorted(ranked_ids[:count])}
    for subnode_id in sorted(set(attack.subnodes) - set(subnode_ids)):
        hint = suggest_choice(subnode_id, subnode_ids)
        raise CellfedError(f"attack.subnodes names {subnode_id!r}, which does not take part; {hint}")
    if set(attack.subnodes) == set(subnode_ids):
        raise CellfedError("attack.subnodes names every subnode, so no result would count")
    if attack.fraction is not None and count != len(attack.subnodes):
        raise CellfedError(
            f"attack.fraction = {fraction:g} is {count} subnodes, but attack.subnodes lists {len(attack.subnodes)}"
        )
    return {}
