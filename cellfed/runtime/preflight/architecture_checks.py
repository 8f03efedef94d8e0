"""Resolves `model.architectures` from the model factory, which the central node of a live run does not have."""

from collections.abc import Sequence

from cellfed_core.config import Scenario
from cellfed_core.errors import CellfedError
from cellfed_core.models import is_built_in_structure, models
from cellfed_core.models.per_subnode import SubnodeFactories, is_per_subnode


def resolve_architectures(scenario: Scenario) -> Scenario:
    """Return `scenario` with `model.architectures` set if its model has a module for each subnode, and else unset."""
    structure, architectures = scenario.model.structure, None
    if not is_built_in_structure(structure) and is_per_subnode(factory := models[structure]):
        architectures = factory.architectures if isinstance(factory, SubnodeFactories) else {}
        if scenario.model.start_from:
            raise CellfedError("model.start_from needs one module; pass each subnode's result.model(id) in `model`")
    if architectures == scenario.model.architectures:
        return scenario
    return scenario.model_copy(update={"model": scenario.model.model_copy(update={"architectures": architectures})})


def require_modules(scenario: Scenario, subnode_ids: Sequence[str]) -> None:
    """Raise CellfedError if the model of `scenario` is a dict that lacks one of `subnode_ids`."""
    if architectures := scenario.model.architectures:
        for subnode_id in subnode_ids:
            if subnode_id not in architectures:
                listed_ids = ", ".join(list(architectures)[:12])
                raise CellfedError(f"model has no module for subnode {subnode_id!r}, only for {listed_ids}")
