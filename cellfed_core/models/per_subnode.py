"""Model factories that build another module for each subnode."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from cellfed_core.errors import CellfedError
from cellfed_core.models import Shape

if TYPE_CHECKING:
    from torch import nn

SUBNODE_PARAMETER_NAMES = ("subnode", "subnode_id", "id")


def list_required_parameters(factory: Callable[..., Any]) -> list[str]:
    """Return the names of the parameters of `factory` that have no default."""
    return [
        parameter.name
        for parameter in inspect.signature(factory).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def is_per_subnode(factory: Callable[..., Any]) -> bool:
    """Return whether `factory` takes a subnode's id, so that each subnode may have another architecture."""
    names = list_required_parameters(factory)
    return len(names) > 1 or any(name in SUBNODE_PARAMETER_NAMES for name in names)


def call_factory(factory: Callable[..., Any], shape: Shape, subnode_id: str, capability: float) -> Any:
    """Call `factory`, which takes (), (shape), (subnode_id), (subnode_id, capability) or all three."""
    names = list_required_parameters(factory)
    if len(names) > 3:
        raise CellfedError(f"a model function takes at most (shape, subnode_id, capability), not ({', '.join(names)})")
    takes_shape = len(names) == 3 or names[:1] == ["shape"] or not is_per_subnode(factory)
    return factory(*(shape, subnode_id, capability)[0 if takes_shape else 1 :][: len(names)])


class SubnodeFactories:
    """A picklable factory for `model={id: module}`. Subnodes with the same object share one model variant."""

    def __init__(self, models: Mapping[Any, Any], to_factory: Callable[[Any], Callable[..., "nn.Module"]]) -> None:
        """`to_factory` converts one value of `models`, such as a module, to a factory."""
        if not models:
            raise CellfedError("model is an empty dict; it needs a module for each subnode id")
        first_ids: dict[int, str] = {}
        self.architectures = {str(key): first_ids.setdefault(id(model), str(key)) for key, model in models.items()}
        """For each subnode id, the first id that has the same module."""
        self.factories = {
            str(key): to_factory(model) for key, model in models.items() if first_ids[id(model)] == str(key)
        }

    def __call__(self, shape: Shape, subnode_id: str, capability: float) -> Any:
        if subnode_id not in self.architectures:
            raise CellfedError(f"model has no module for subnode {subnode_id!r}")
        return call_factory(self.factories[self.architectures[subnode_id]], shape, subnode_id, capability)
